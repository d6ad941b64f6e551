#include "server/http/cors.h"

#include <string.h>

#include "config/origins.h"

void cors_add_headers(const Settings *settings, HttpExchange *exchange) {
    if (settings->allowed_origins == NULL) {
        return;
    }
    http_add_header(exchange, "Vary", "Origin");
    const char *origin = http_header(exchange, "Origin");
    if (origin != NULL && origins_include(settings->allowed_origins, origin)) {
        http_add_header(exchange, "Access-Control-Allow-Origin", origin);
        http_add_header(exchange, "Access-Control-Expose-Headers", "*");
    }
}

bool cors_is_preflight(const HttpExchange *exchange) {
    return strcmp(http_method(exchange), "OPTIONS") == 0 &&
           http_header(exchange, "Origin") != NULL &&
           http_header(exchange, "Access-Control-Request-Method") != NULL;
}

Status cors_check_origin(const Settings *settings, const char *origin, ApiError *error) {
    if (!origins_include(settings->allowed_origins, origin)) {
        return api_error_set(error, 403, "origin_not_allowed", "%s is not in --allowed-origins",
                             origin);
    }
    return STATUS_OK;
}

Status cors_answer_preflight(const Settings *settings, HttpExchange *exchange, ApiError *error) {
    TRY(cors_check_origin(settings, http_header(exchange, "Origin"), error));
    // They are named back, since "*" would not cover Authorization.
    const char *headers = http_header(exchange, "Access-Control-Request-Headers");
    if (headers != NULL) {
        http_add_header(exchange, "Access-Control-Allow-Headers", headers);
    }
    http_add_header(exchange, "Access-Control-Allow-Methods", "GET, POST, DELETE");
    http_add_header(exchange, "Access-Control-Max-Age", "600");
    http_respond(exchange, 200, "text/plain", (Bytes){0});
    return STATUS_OK;
}
