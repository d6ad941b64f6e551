// The page at `/` and its files under `/page/`, which are built into the program.
#pragma once

#include "server/http/http.h"

bool page_has(const char *path);
// The exchange's path must be one that it has.
void page_respond(HttpExchange *exchange);
