#include "server/pipeline/respond.h"

#include <inttypes.h>
#include <stdio.h>

#include "config/base/numbers.h"
#include "server/base/limits.h"
#include "server/pipeline/request_log.h"
#include "server/protocols/table.h"

Status respond_reserve(HttpExchange *exchange, size_t bytes, ApiError *error) {
    HttpRoom room = http_reserve(exchange, bytes);
    if (room == HTTP_ROOM) {
        return STATUS_OK;
    }
    bool own = room == HTTP_PAST_SHARE;
    Status status = api_error_set(
        error, own ? 429 : 503, "too_many_replies",
        "large replies that are unfinished or unread fill %s the %d bytes that they may hold",
        own ? "this tenant's share of" : "all of", LIMIT_ALL_REPLIES_BYTES);
    error->param = "reply_memory";
    return status;
}

Status respond_if_room(HttpExchange *exchange, const char *content_type, Bytes *body,
                       ApiError *error) {
    Status status = respond_reserve(exchange, body->length, error);
    if (status == STATUS_OK) {
        http_respond(exchange, 200, content_type, *body);
        *body = (Bytes){0};
    }
    bytes_free(body);
    return status;
}

static void count_refusal(Tenant *tenant, const char *limit) {
    json_int_t count = json_integer_value(json_object_get(tenant->refusals, limit));
    json_object_set_new(tenant->refusals, limit, json_integer(count + 1));
    tenant->counts.refusals++;
}

void respond_with_error(HttpExchange *exchange, const ApiError *error) {
    RequestLog *entry = request_log_of(exchange);
    entry->error = error->code;
    if (error->status == 429 && entry->tenant != NULL) {
        entry->limit = error->param;
        count_refusal(entry->tenant, error->param != NULL ? error->param : "other");
    }
    if (error->status == 401) {
        http_add_header(exchange, "WWW-Authenticate", "Bearer");
    } else if (error->status == 429 || error->status == 503) {
        char seconds[24];
        snprintf(seconds, sizeof seconds, "%" PRId64, MAX(1, error->retry_seconds));
        http_add_header(exchange, "Retry-After", seconds);
    }
    Bytes body = {0};
    protocols_write_error(http_path(exchange), error, &body);
    http_respond(exchange, error->status, RESPOND_JSON, body);
}
