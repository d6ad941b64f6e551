#include "server/usage_route.h"

#include <string.h>

#include "config/base/memory.h"
#include "server/openai/json_text.h"

static const char *parameter(const HttpExchange *exchange, const char *name, TextPool *strings) {
    const char *value = http_parameter(exchange, name);
    return value != NULL ? text_pool_keep(strings, memory_format("%s", value)) : NULL;
}

Status usage_route_read(const Service *service, const HttpExchange *exchange, const Caller *caller,
                        UsageQuery *query, TextPool *strings, ApiError *error) {
    if (service->tenancy.ledger == NULL) {
        return api_error_set(error, 404, "no_ledger", "the server was started without --usage-db");
    }
    query->tenant = parameter(exchange, "tenant", strings);
    query->since = parameter(exchange, "since", strings);
    query->until = parameter(exchange, "until", strings);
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

Status usage_route_answer(const Settings *settings, const UsageQuery *query, Bytes *answer,
                          ApiError *error) {
    const char *field = NULL;
    Status status = usage_check_dates(query, &field, &error->cause);
    TRY(api_error_blame(error, field, status));
    json_t *report = NULL;
    Error cause;
    if (usage_report(settings->usage_db, query, &report, &cause) != STATUS_OK) {
        log_error(&settings->log, "cannot report usage: %s", cause.message);
        return api_error_set(error, 503, "ledger_failed", "the usage ledger cannot be read");
    }
    json_text_value(answer, report);
    return STATUS_OK;
}
