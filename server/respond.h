// The two kinds of whole response that the routes give.
#pragma once

#include "server/http/http.h"
#include "server/openai/api_error.h"

// Takes `body`.
void respond_with_json(HttpExchange *exchange, Bytes body);
void respond_with_error(HttpExchange *exchange, const ApiError *error);
