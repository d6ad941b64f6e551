// Which pages may call the server through a visitor's browser. Those from --allowed-origins may,
// and other sites' are kept from a server that has no keys.
#pragma once

#include "server/base/api_error.h"
#include "server/http/http.h"

// For every response, so that a page can read refusals too.
void cors_add_headers(const Settings *settings, HttpExchange *exchange);

// Fails with a 403. A server with keys passes every request, since such a page has none of them.
Status cross_site_check(const Settings *settings, const HttpExchange *exchange, ApiError *error);

// Whether a browser is asking what it may send. It does so without the page's key.
bool cors_is_preflight(const HttpExchange *exchange);
Status cors_answer_preflight(const Settings *settings, HttpExchange *exchange, ApiError *error);
