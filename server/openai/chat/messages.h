// Puts a request's `messages` in the one form that templates expect, whichever client sent them.
#pragma once

#include <jansson.h>

#include "server/openai/chat/dialect.h"

// Appends to the list `normal`. Each message there has a `role`, `content` as content.h describes
// it, and an object for each call's `arguments`. Adds the number of calls to `*call_count`.
Status messages_normalise(const json_t *messages, const Dialect *dialect, json_t *normal,
                          size_t *call_count, Error *error);
