#include "server/http/cors.h"

#include <arpa/inet.h>
#include <fnmatch.h>
#include <string.h>
#include <strings.h>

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

static Status check_origin(const Settings *settings, const char *origin, ApiError *error) {
    if (!origins_include(settings->allowed_origins, origin)) {
        return api_error_set(error, 403, "origin_not_allowed", "%s is not in --allowed-origins",
                             origin);
    }
    return STATUS_OK;
}

Status cors_answer_preflight(const Settings *settings, HttpExchange *exchange, ApiError *error) {
    TRY(check_origin(settings, http_header(exchange, "Origin"), error));
    // They are named back, since "*" would not cover Authorization.
    const char *headers = http_header(exchange, "Access-Control-Request-Headers");
    if (headers != NULL) {
        http_add_header(exchange, "Access-Control-Allow-Headers", headers);
    }
    http_add_header(exchange, "Access-Control-Allow-Methods", "GET, POST, PUT, PATCH, DELETE");
    http_add_header(exchange, "Access-Control-Max-Age", "600");
    http_respond(exchange, 200, "text/plain", (Bytes){0});
    return STATUS_OK;
}

// A server with no keys.

static bool is_address(const HostName *host) {
    struct in6_addr address;
    return inet_pton(AF_INET, host->text, &address) == 1 ||
           inet_pton(AF_INET6, host->text, &address) == 1;
}

// Browsers look up no name under localhost.
static bool is_this_machine(const HostName *host) {
    return origins_is_loopback(host->text) || fnmatch("*.localhost", host->text, 0) == 0;
}

// Whether a stranger could own the name in the DNS, and point it at this machine once a page of
// theirs has loaded. Docker and Podman give containers the last two names for their host.
static bool can_be_rebound(const HostName *host) {
    return strchr(host->text, '.') != NULL && !is_address(host) && !is_this_machine(host) &&
           strcmp(host->text, "host.docker.internal") != 0 &&
           strcmp(host->text, "host.containers.internal") != 0;
}

// Beyond loopback, the server cannot know the names that services and proxies give it.
static Status check_host(const Settings *settings, const HttpExchange *exchange, ApiError *error) {
    const char *header = http_header(exchange, "Host");
    if (header == NULL || !origins_is_loopback(settings->host)) {
        return STATUS_OK;
    }
    HostName host = origins_host(slice_of(header));
    if (!can_be_rebound(&host) || origins_include_host(settings->allowed_origins, &host)) {
        return STATUS_OK;
    }
    return api_error_set(error, 403, "host_not_allowed",
                         "a server with no keys does not answer to the name %s, unless it is that "
                         "of one of --allowed-origins",
                         host.text);
}

static bool names_host(const HttpExchange *exchange, const char *header, const HostName *host) {
    const char *value = http_header(exchange, header);
    return value != NULL && strcmp(origins_host(slice_of(value)).text, host->text) == 0;
}

// Whether the page is this server's or this machine's. A proxy may have changed the port or the
// whole of Host; another site's page can set neither of the other two headers.
static bool is_own_page(const HttpExchange *exchange, const char *origin) {
    if (strncasecmp(origin, "http://", 7) != 0 && strncasecmp(origin, "https://", 8) != 0) {
        return false; // Any site can make itself the origin "null".
    }
    HostName host = origins_host(slice_of(origin));
    const char *site = http_header(exchange, "Sec-Fetch-Site");
    return is_this_machine(&host) || names_host(exchange, "Host", &host) ||
           names_host(exchange, "X-Forwarded-Host", &host) ||
           (site != NULL && strcmp(site, "same-origin") == 0);
}

Status cross_site_check(const Settings *settings, const HttpExchange *exchange, ApiError *error) {
    if (settings_have_keys(settings)) {
        return STATUS_OK;
    }
    TRY(check_host(settings, exchange, error));
    const char *origin = http_header(exchange, "Origin");
    if (origin == NULL || is_own_page(exchange, origin)) {
        return STATUS_OK;
    }
    return check_origin(settings, origin, error);
}
