// A tiktoken file has a line for each token: its bytes in base64, a space, and its id, which is
// also its rank in merging.
#pragma once

#include <jansson.h>

#include "config/base/status.h"

// Adds each token to the object `vocabulary`, spelt as a byte-level tokenizer.json would have it.
Status tiktoken_read(const char *path, json_t *vocabulary, Error *error);
