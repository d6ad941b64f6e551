#include "server/pipeline/adapter_routes.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/field.h"
#include "server/base/body.h"
#include "server/pipeline/job.h"
#include "server/pipeline/respond.h"

enum {
    MOST_BODY_BYTES = 64 * 1024, // It is parsed on the loop.
};

typedef struct AdapterCall {
    Service *service;
    HttpExchange *exchange;
    Caller caller;
    bool loads;
    Deployment *deployment; // While the call waits for it to load.
    LIST_ENTRY(AdapterCall) link;
} AdapterCall;

// A load goes on without its caller.
static void free_call(void *context) {
    AdapterCall *call = context;
    if (call->deployment != NULL) {
        LIST_REMOVE(call, link);
        deployment_release(call->deployment);
    }
    free(call);
}

static void respond(const AdapterCall *call, const char *name) {
    Bytes text = {0};
    bytes_format(&text, "Success: LoRA adapter '%s' %s successfully.", name,
                 call->loads ? "added" : "removed");
    http_respond(call->exchange, 200, "text/plain; charset=utf-8", text);
}

// Leaves `*text` NULL if the field is absent, and may be.
static Status read_text(const json_t *body, const char *field, bool is_needed, const char **text,
                        ApiError *error) {
    Slice given = {0};
    TRY(body_string(body, field, &given, error));
    if (given.data == NULL ? is_needed : given.length == 0 || strlen(given.data) != given.length) {
        return api_error_invalid(error, field, "must be given, as text with no NUL");
    }
    *text = given.data;
    return STATUS_OK;
}

static Status read_name(const json_t *body, const char *field, bool is_needed, const char **name,
                        ApiError *error) {
    TRY(read_text(body, field, is_needed, name, error));
    Status status = *name != NULL ? tenants_check_name(*name, &error->cause) : STATUS_OK;
    return api_error_blame(error, field, status);
}

static Status load(AdapterCall *call, const json_t *body, ApiError *error) {
    Service *service = call->service;
    AdapterOrder order = {0};
    TRY(read_name(body, "lora_name", true, &order.name, error));
    TRY(read_text(body, "lora_path", true, &order.path, error));
    TRY(read_name(body, "tenant", false, &order.tenant, error));
    TRY(read_text(body, body_either(body, "model", "base_model_name"), false, &order.model, error));
    TRY(body_boolean(body, "load_inplace", &order.may_replace, error));
    TRY(catalog_add_adapter(&service->catalog, &order, &call->deployment, error));
    LIST_INSERT_HEAD(&service->adapter_calls, call, link);
    return STATUS_OK;
}

static Status unload(const AdapterCall *call, const json_t *body, ApiError *error) {
    const char *name = NULL;
    TRY(read_text(body, "lora_name", true, &name, error));
    TRY(catalog_remove_adapter(&call->service->catalog, name, error));
    respond(call, name);
    return STATUS_OK;
}

static Status act(AdapterCall *call, Slice text, ApiError *error) {
    TRY(caller_confirm(call->service, &call->caller, error));
    if (text.length > MOST_BODY_BYTES) {
        return api_error_set(error, 413, NULL, "this route's body is at most %d bytes",
                             MOST_BODY_BYTES);
    }
    json_auto_t *body = NULL;
    TRY(body_parse(text, &call->service->settings->limits.json, &body, error));
    return call->loads ? load(call, body, error) : unload(call, body, error);
}

static void on_body(void *context, Bytes body) {
    AdapterCall *call = context;
    ApiError error;
    if (act(call, bytes_slice(&body), &error) != STATUS_OK) {
        respond_with_error(call->exchange, &error);
    }
    if (call->deployment == NULL) {
        free_call(call);
    }
    bytes_free(&body);
}

static Status begin(AdapterCall call, ApiError *error) {
    const Settings *settings = call.service->settings;
    if (settings->tenants != NULL && call.caller.key.role != ROLE_ADMIN) {
        return api_error_set(error, 403, "permission_denied",
                             "only an admin's key may load or unload an adapter");
    }
    if (settings->tenants == NULL && !settings->allow_lora_updating) {
        return api_error_set(error, 404, NULL,
                             "%s needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, or a tenants file",
                             http_path(call.exchange));
    }
    http_set_owner(call.exchange,
                   (HttpOwner){memory_copy(&call, 1, sizeof call), on_body, free_call});
    return STATUS_OK;
}

Status adapter_routes_load(Service *service, HttpExchange *exchange, const Caller *caller,
                           ApiError *error) {
    return begin((AdapterCall){service, exchange, *caller, .loads = true}, error);
}

Status adapter_routes_unload(Service *service, HttpExchange *exchange, const Caller *caller,
                             ApiError *error) {
    return begin((AdapterCall){service, exchange, *caller, .loads = false}, error);
}

static Status judge(const AdapterCall *call, ApiError *error) {
    const Deployment *deployment = call->deployment;
    if (!deployment_is_settled(deployment)) {
        return jobs_describe_stop(call->service, error);
    }
    if (deployment->status == STATUS_OK) {
        return STATUS_OK;
    }
    int status = deployment->status == STATUS_NOT_FOUND ? 404
                 : deployment->status == STATUS_SYSTEM  ? 500
                                                        : 400;
    api_error_set(error, status, "adapter_not_loaded", "%s", deployment->error.message);
    error->param = "lora_path";
    return deployment->status;
}

void adapter_routes_resume(Service *service) {
    for (AdapterCall *call = LIST_FIRST(&service->adapter_calls), *next; call != NULL;
         call = next) {
        next = LIST_NEXT(call, link);
        if (!deployment_is_settled(call->deployment) && service->phase != PHASE_STOPPING) {
            continue;
        }
        ApiError error;
        if (judge(call, &error) == STATUS_OK) {
            respond(call, call->deployment->name);
        } else {
            respond_with_error(call->exchange, &error);
        }
        free_call(call);
    }
}
