#include "server/pipeline/usage_route.h"

#include <ctype.h>
#include <string.h>

#include "config/base/memory.h"
#include "server/pipeline/respond.h"
#include "server/tenants/usage_formats.h"

enum {
    MOST_ROWS = 200000,
};

// A query may hold any bytes, and an error's `param` only UTF-8.
static char *printable_copy(const char *name) {
    char *copy = memory_format("%.64s", name);
    for (char *letter = copy; *letter != '\0'; letter++) {
        *letter = isprint((unsigned char)*letter) ? *letter : '?';
    }
    return copy;
}

// One that was ignored would leave sums that look filtered and are not.
static Status read_parameters(const HttpExchange *exchange, UsageRequest *request,
                              TextPool *strings, ApiError *error) {
    static const char *const known[] = {"tenant", "since", "until", "group_by", "format"};
    UsageQuery *query = &request->query;
    const char **values[] = {&query->tenant, &query->since, &query->until, &query->group_by,
                             &request->format};
    const char *name;
    for (int index = 0; (name = http_parameter_name(exchange, index)) != NULL; index++) {
        if (name[0] == '\0') {
            continue; // A spare '&'.
        }
        size_t which = 0;
        while (which < COUNT_OF(known) && strcmp(name, known[which]) != 0) {
            which++;
        }
        if (which == COUNT_OF(known)) {
            return api_error_invalid(error, text_pool_keep(strings, printable_copy(name)),
                                     "is no parameter of this route, which takes tenant, since, "
                                     "until, group_by and format");
        }
        const char *value = http_parameter(exchange, name);
        if (*values[which] != NULL || value == NULL) {
            return api_error_invalid(error, known[which], "must be given once, with a value");
        }
        *values[which] = text_pool_keep(strings, memory_format("%s", value));
    }
    return STATUS_OK;
}

static bool is_csv(const UsageRequest *request) {
    return request->format != NULL && strcmp(request->format, "csv") == 0;
}

const char *usage_route_content_type(const UsageRequest *request) {
    return is_csv(request) ? "text/csv; charset=utf-8" : RESPOND_JSON;
}

static Status refuse_unreadable(ApiError *error) {
    return api_error_set(error, 503, "ledger_failed", "the usage ledger cannot be read");
}

Status usage_route_read(const Service *service, const HttpExchange *exchange, const Caller *caller,
                        UsageRequest *request, TextPool *strings, ApiError *error) {
    if (service->tenancy.ledger == NULL) {
        return api_error_set(error, 404, "no_ledger", "the server was started without --usage-db");
    }
    // Waiting for it would keep a thread of the work pool from completions.
    if (service->tenancy.replica != NULL && replica_state(service->tenancy.replica).is_failing) {
        return refuse_unreadable(error);
    }
    TRY(read_parameters(exchange, request, strings, error));
    if (request->format != NULL && !is_csv(request) && strcmp(request->format, "json") != 0) {
        return api_error_invalid(error, "format", "must be json or csv");
    }
    UsageQuery *query = &request->query;
    if (caller->key.role == ROLE_ADMIN) {
        return STATUS_OK;
    }
    if (query->tenant != NULL && strcmp(query->tenant, caller->tenant->name) != 0) {
        return api_error_set(error, 403, "permission_denied",
                             "only an admin key may see another tenant's usage");
    }
    query->tenant = caller->tenant->name;
    return STATUS_OK;
}

Status usage_route_answer(const Settings *settings, int32_t tenant, const UsageRequest *request,
                          Bytes *answer, ApiError *error) {
    AUTO(usage_free) UsageReport report = {0};
    const char *field = NULL;
    Status status = usage_begin(&request->query, MOST_ROWS, &report, &field, &error->cause);
    TRY(api_error_blame(error, field, status));
    Error cause;
    status = usage_add_ledger(&report, settings->usage_db, &cause);
    if (status == STATUS_TOO_LARGE) {
        return api_error_invalid(
            error, "group_by", "would give over %d rows: ask for fewer days or groups", MOST_ROWS);
    }
    if (status != STATUS_OK) {
        Log log = log_queue_charge(&settings->log, tenant);
        log_error(&log, "cannot report usage: %s", cause.message);
        return refuse_unreadable(error);
    }
    (is_csv(request) ? usage_write_csv : usage_write_json)(&report, answer);
    return STATUS_OK;
}
