#include "server/pipeline/caller.h"

#include <string.h>

#include "config/base/calendar.h"
#include "config/base/date.h"

static const char tenant_header[] = "X-Pagoda-Tenant";
static const char key_header[] = "X-Api-Key"; // Anthropic's.

// Empty if there is none. A bearer's token comes first.
static Slice given_key(const HttpExchange *exchange) {
    static const char scheme[] = "Bearer ";
    const char *header = http_header(exchange, "Authorization");
    bool is_bearer = header != NULL && strncasecmp(header, scheme, strlen(scheme)) == 0;
    const char *start = is_bearer ? header + strlen(scheme) : http_header(exchange, key_header);
    if (start == NULL) {
        return (Slice){0};
    }
    Slice token = slice_of(start + strspn(start, " "));
    // Space at the end is no part of a header's value, but libmicrohttpd before 1.0 leaves it in.
    while (token.length > 0 && strchr(" \t", token.data[token.length - 1]) != NULL) {
        token.length--;
    }
    return token;
}

// Of several, the library would give any one.
static Status check_sent_once(const HttpExchange *exchange, const char *header, ApiError *error) {
    return http_header_count(exchange, header) <= 1
               ? STATUS_OK
               : api_error_set(error, 400, NULL, "%s is sent more than once", header);
}

static Status find_key(const Service *service, const HttpExchange *exchange, Key *key,
                       ApiError *error) {
    const Directory *directory = service->tenancy.directory;
    if (!settings_have_keys(service->settings)) {
        *key = (Key){.tenant = directory_find_tenant(directory, TENANCY_DEFAULT_TENANT)};
        return STATUS_OK;
    }
    TRY(check_sent_once(exchange, "Authorization", error));
    TRY(check_sent_once(exchange, key_header, error));
    Slice token = given_key(exchange);
    if (token.length == 0) {
        return api_error_set(error, 401, "invalid_api_key",
                             "send an API key, in the header \"Authorization: Bearer KEY\"");
    }
    KeyDigest digest = tenants_digest(token);
    const Key *found = directory_find_key(directory, &digest);
    if (found == NULL) {
        return api_error_set(error, 401, "invalid_api_key", "the API key is not valid");
    }
    double now = calendar_seconds();
    if (now >= found->expires) {
        return api_error_set(error, 401, "invalid_api_key", "the API key expired at %s",
                             date_format_time(found->expires).text);
    }
    key_uses_note(service->tenancy.key_uses, found->state->name.text, now);
    *key = *found;
    return STATUS_OK;
}

static Status find_tenant(const Service *service, const HttpExchange *exchange, const Key *key,
                          Tenant **tenant, ApiError *error) {
    const char *name = http_header(exchange, tenant_header);
    if (name == NULL) {
        *tenant = key->tenant;
        return STATUS_OK;
    }
    if (key->role != ROLE_GATEWAY) {
        return api_error_set(error, 403, "permission_denied", "only a gateway key may send %s",
                             tenant_header);
    }
    // A gateway that adds its header to a client's own must not have the client's believed.
    TRY(check_sent_once(exchange, tenant_header, error));
    *tenant = directory_find_tenant(service->tenancy.directory, name);
    if (*tenant == NULL) {
        return api_error_set(error, 403, "unknown_tenant", "%s: there is no tenant '%s'",
                             tenant_header, name);
    }
    return STATUS_OK;
}

Status caller_identify(const Service *service, const HttpExchange *exchange, Caller *caller,
                       ApiError *error) {
    Key key = {0};
    Tenant *tenant = NULL;
    TRY(find_key(service, exchange, &key, error));
    TRY(find_tenant(service, exchange, &key, &tenant, error));
    *caller = (Caller){key, tenant, {{tenant_account(tenant)}}};
    if (key.state != NULL) {
        caller->payer.accounts[1] = key_account(key.state);
    }
    return STATUS_OK;
}

Viewer caller_viewer(const Caller *caller) {
    const Tenant *tenant = caller->tenant;
    return tenant != NULL ? (Viewer){tenant->name, tenant->models} : (Viewer){0};
}

Status caller_confirm(const Service *service, const Caller *caller, ApiError *error) {
    if (!settings_have_keys(service->settings)) {
        return STATUS_OK;
    }
    const Key *key = directory_find_key(service->tenancy.directory, &caller->key.digest);
    if (key != NULL &&
        (key->tenant == caller->tenant || (key->role == ROLE_GATEWAY && caller->tenant->listed))) {
        return STATUS_OK;
    }
    return api_error_set(error, 401, "invalid_api_key", "the API key has been revoked");
}
