#include "server/pipeline/admin_request.h"

#include <string.h>

#include "config/base/field.h"
#include "server/base/body.h"
#include "server/tenants/listing.h"
#include "server/tenants/tenants_store.h"

typedef enum {
    SUBJECT_TENANTS,
    SUBJECT_TENANT,
    SUBJECT_KEYS,
    SUBJECT_KEY,
    SUBJECT_PRICES,
    SUBJECT_PRICE,
    SUBJECT_CHANGES,
    SUBJECT_NONE,
} AdminSubject;

typedef struct {
    const AdminRequest *request;
    const Tenancy *tenancy;
    TenantsFile file; // After the edit, if there is one.
    json_t *answer;
} AdminWork;

struct AdminRoute {
    AdminSubject subject;
    const char *method;
    Status (*show)(AdminWork *work, Error *error);
    TenantsEditKind kind; // Unless it is a GET.
};

// Answers.

// A change has been made by now, so its answer does without what the ledger cannot give.
static Status read_uses(const AdminWork *work, json_t *uses, Error *error) {
    const char *ledger = work->tenancy->settings->usage_db;
    key_uses_recall(work->tenancy->key_uses, uses);
    Status status = ledger != NULL ? key_uses_read(ledger, uses, error) : STATUS_OK;
    return admin_request_is_edit(work->request) ? STATUS_OK : status;
}

static Status show_tenants(AdminWork *work, Error *error) {
    json_auto_t *uses = json_object();
    TRY(read_uses(work, uses, error));
    work->answer = json_pack("{so}", "data", listing_of_tenants(&work->file, uses));
    return STATUS_OK;
}

// It leaves no answer if there is no such tenant.
static Status show_tenant(AdminWork *work, Error *error) {
    const TenantEntry *tenant = tenants_find(&work->file, work->request->edit.tenant);
    json_auto_t *uses = json_object();
    TRY(read_uses(work, uses, error));
    work->answer = tenant != NULL ? listing_of_tenant(&work->file, tenant, uses) : NULL;
    return STATUS_OK;
}

static Status show_key(AdminWork *work, Error *error) {
    const TenantsEdit *edit = &work->request->edit;
    TRY(show_tenant(work, error));
    json_auto_t *tenant = work->answer;
    work->answer = NULL;
    const json_t *keys = json_object_get(tenant, "keys");
    for (size_t i = 0; i < json_array_size(keys); i++) {
        json_t *key = json_array_get(keys, i);
        if (field_is_text(json_object_get(key, "id"), edit->key_id)) {
            work->answer = json_incref(key);
        }
    }
    if (edit->secret[0] != '\0') {
        json_object_set_new(work->answer, "key", json_string(edit->secret));
    }
    return STATUS_OK;
}

static Status show_prices(AdminWork *work, Error *error) {
    (void)error;
    work->answer = json_pack("{so}", "data", listing_of_prices(&work->file));
    return STATUS_OK;
}

static Status show_price(AdminWork *work, Error *error) {
    (void)error;
    work->answer = listing_of_price(&work->file, work->request->edit.model);
    return STATUS_OK;
}

static Status show_changes(AdminWork *work, Error *error) {
    json_t *changes = NULL;
    TRY(tenants_store_changes(work->tenancy->settings->tenants, &changes, error));
    work->answer = json_pack("{so}", "data", changes);
    return STATUS_OK;
}

static Status show_deletion(AdminWork *work, Error *error) {
    (void)error;
    work->answer = json_pack("{sb}", "deleted", true);
    return STATUS_OK;
}

static const AdminRoute routes[] = {
    {SUBJECT_TENANTS, "GET", .show = show_tenants},
    {SUBJECT_TENANT, "GET", .show = show_tenant},
    {SUBJECT_TENANT, "PUT", show_tenant, EDIT_SET_TENANT},
    {SUBJECT_TENANT, "PATCH", show_tenant, EDIT_SET_TENANT},
    {SUBJECT_TENANT, "DELETE", show_deletion, EDIT_REMOVE_TENANT},
    {SUBJECT_KEYS, "POST", show_key, EDIT_ADD_KEY},
    {SUBJECT_KEY, "PATCH", show_key, EDIT_SET_KEY},
    {SUBJECT_KEY, "DELETE", show_deletion, EDIT_REVOKE_KEY},
    {SUBJECT_PRICES, "GET", .show = show_prices},
    {SUBJECT_PRICE, "GET", .show = show_price},
    {SUBJECT_PRICE, "PUT", show_price, EDIT_SET_PRICE},
    {SUBJECT_PRICE, "DELETE", show_deletion, EDIT_REMOVE_PRICE},
    {SUBJECT_CHANGES, "GET", .show = show_changes},
};

// On the loop.

// NULL unless the path goes on after `start`.
static const char *after(const char *path, const char *start) {
    size_t length = strlen(start);
    return strncmp(path, start, length) == 0 && path[length] != '\0' ? path + length : NULL;
}

static const char *keep(AdminRequest *request, const char *text, size_t length) {
    return text_pool_keep(&request->strings, memory_format("%.*s", (int)length, text));
}

// A name may have slashes. It ends at the first segment after it that is `keys`.
static AdminSubject read_tenant_path(const char *name, AdminRequest *request) {
    static const char keys[] = "/keys";
    const char *end = name;
    while ((end = strstr(end, keys)) != NULL && strchr("/", end[strlen(keys)]) == NULL) {
        end++;
    }
    request->edit.tenant = keep(request, name, end != NULL ? (size_t)(end - name) : strlen(name));
    if (end == NULL) {
        return SUBJECT_TENANT;
    }
    const char *id = after(end, "/keys/");
    request->edit.key = id != NULL ? keep(request, id, strlen(id)) : NULL;
    return id != NULL ? SUBJECT_KEY : SUBJECT_KEYS;
}

static AdminSubject read_path(const char *path, AdminRequest *request) {
    const char *name = after(path, "/admin/tenants/");
    if (name != NULL) {
        return read_tenant_path(name, request);
    }
    name = after(path, "/admin/prices/");
    if (name != NULL) {
        request->edit.model = keep(request, name, strlen(name));
        return SUBJECT_PRICE;
    }
    return strcmp(path, "/admin/tenants") == 0   ? SUBJECT_TENANTS
           : strcmp(path, "/admin/prices") == 0  ? SUBJECT_PRICES
           : strcmp(path, "/admin/changes") == 0 ? SUBJECT_CHANGES
                                                 : SUBJECT_NONE;
}

Status admin_request_read(HttpExchange *exchange, const Caller *caller, AdminRequest *request,
                          ApiError *error) {
    const char *path = http_path(exchange);
    const char *method = strcmp(http_method(exchange), "HEAD") == 0 ? "GET" : http_method(exchange);
    AdminSubject subject = read_path(path, request);
    if (subject == SUBJECT_NONE) {
        return api_error_set(error, 404, NULL, "there is no route %s", path);
    }
    AUTO_FREE Bytes allowed = {0};
    for (const AdminRoute *route = routes; route < routes + COUNT_OF(routes); route++) {
        if (route->subject == subject) {
            bytes_format(&allowed, "%s%s", allowed.length > 0 ? ", " : "", route->method);
            request->route = strcmp(route->method, method) == 0 ? route : request->route;
        }
    }
    if (request->route == NULL) {
        http_add_header(exchange, "Allow", allowed.data);
        return api_error_set(error, 405, NULL, "%s takes only %s", path, allowed.data);
    }
    AccountName by = account_describe(caller->key.state->name.text);
    request->edit.by = keep(request, by.text, strlen(by.text));
    request->edit.kind = request->route->kind;
    request->edit.merges = strcmp(method, "PATCH") == 0;
    request->edit.makes_tenant = strcmp(method, "PUT") == 0;
    return STATUS_OK;
}

bool admin_request_is_edit(const AdminRequest *request) {
    return strcmp(request->route->method, "GET") != 0;
}

void admin_request_free(AdminRequest *request) {
    tenants_edit_free(&request->edit);
    text_pool_free(&request->strings);
}

// Off the loop.

// By the rules of the tenants file, which the fields go into. They may be as a GET showed them.
static Status read_fields(Slice body, TenantsEdit *edit, ApiError *error) {
    if (body.length == 0 && edit->kind == EDIT_ADD_KEY) {
        return STATUS_OK;
    }
    TRY(api_error_blame(error, NULL, body_count(body, &(BodyCounts){0}, &error->cause)));
    json_error_t cause;
    edit->fields = json_loadb(body.data, body.length, JSON_REJECT_DUPLICATES, &cause);
    if (!json_is_object(edit->fields)) {
        return api_error_set(error, 400, NULL, "the body must be a JSON object%s%s",
                             edit->fields == NULL ? ": " : "", cause.text);
    }
    listing_forget(edit->fields, edit->model);
    return STATUS_OK;
}

static Status explain(const AdminWork *work, Status status, const Error *cause, ApiError *error) {
    if (work->request->edit.is_refused) {
        return api_error_set(error, status == STATUS_NOT_FOUND ? 404 : 400, NULL, "%s",
                             cause->message);
    }
    if (status == STATUS_SYSTEM || status == STATUS_BUSY) {
        return api_error_set(error, 503, "tenants_unavailable", "%s", cause->message);
    }
    return api_error_set(error, 409,
                         status == STATUS_UNSUPPORTED ? "tenants_read_only" : "tenants_broken",
                         "%s", cause->message);
}

Status admin_request_answer(AdminRequest *request, const Tenancy *tenancy, Slice body,
                            Bytes *answer, ApiError *error) {
    const char *location = tenancy->settings->tenants;
    TenantsEdit *edit = &request->edit;
    bool is_edit = admin_request_is_edit(request);
    if (is_edit && request->route->show != show_deletion) {
        TRY(read_fields(body, edit, error));
    }
    AdminWork work = {.request = request, .tenancy = tenancy};
    Error cause;
    Status status = is_edit ? tenants_store_edit(location, edit, &work.file, &cause)
                            : tenants_store_read(location, &work.file, &cause);
    if (status == STATUS_OK && is_edit) {
        tenancy_expect_change(tenancy);
    }
    if (status == STATUS_OK) {
        status = request->route->show(&work, &cause);
    }
    tenants_free(&work.file);
    json_auto_t *shown = work.answer;
    if (status != STATUS_OK) {
        return explain(&work, status, &cause, error);
    }
    if (shown == NULL) {
        return edit->model != NULL
                   ? api_error_set(error, 404, NULL, "'%s' has no price", edit->model)
                   : api_error_set(error, 404, NULL, "there is no tenant '%s'", edit->tenant);
    }
    field_dump(shown, JSON_REAL_PRECISION(15), answer);
    return STATUS_OK;
}
