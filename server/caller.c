#include "server/caller.h"

#include <gnutls/crypto.h>
#include <string.h>

// Compares hashes, so that the time taken tells nothing of the key, not even its length.
static bool keys_equal(const char *left, const char *right) {
    uint8_t hashes[2][32];
    INVARIANT(gnutls_hash_fast(GNUTLS_DIG_SHA256, left, strlen(left), hashes[0]) == 0);
    INVARIANT(gnutls_hash_fast(GNUTLS_DIG_SHA256, right, strlen(right), hashes[1]) == 0);
    return gnutls_memcmp(hashes[0], hashes[1], sizeof hashes[0]) == 0;
}

// NULL if there is none.
static const char *bearer_token(const HttpExchange *exchange) {
    static const char scheme[] = "Bearer ";
    const char *header = http_header(exchange, "Authorization");
    if (header == NULL || strncasecmp(header, scheme, strlen(scheme)) != 0) {
        return NULL;
    }
    const char *token = header + strlen(scheme);
    return token + strspn(token, " ");
}

Status caller_identify(const Service *service, const HttpExchange *exchange, Caller *caller,
                       ApiError *error) {
    const char *key = service->settings->api_key;
    const char *token = bearer_token(exchange);
    if (key != NULL && token == NULL) {
        return api_error_set(error, 401, "invalid_api_key",
                             "send an API key, in the header \"Authorization: Bearer KEY\"");
    }
    if (key != NULL && !keys_equal(key, token)) {
        return api_error_set(error, 401, "invalid_api_key", "the API key is not valid");
    }
    *caller = (Caller){.share = {.id = 0, .weight = 1, .max_kv_share = 1}};
    return STATUS_OK;
}
