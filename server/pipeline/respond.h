// The two kinds of whole response that the routes give, and the room for a large one.
#pragma once

#include "server/base/api_error.h"
#include "server/http/http.h"

#define RESPOND_JSON "application/json"

// Makes room for `bytes` of a reply that is being built or is about to be sent, in place of what
// was reserved before. Fails with a 429 past the tenant's share of that room, or a 503 past all of
// it.
Status respond_reserve(HttpExchange *exchange, size_t bytes, ApiError *error);

// Sends a 200, or fails as respond_reserve does. Either way it takes `*body`, and leaves it empty.
Status respond_if_room(HttpExchange *exchange, const char *content_type, Bytes *body,
                       ApiError *error);
void respond_with_error(HttpExchange *exchange, const ApiError *error);
