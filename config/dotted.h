// Builds a JSON object from vLLM's dotted names, as in `--hf-overrides.rope_scaling.factor 4`.
#pragma once

#include <jansson.h>

#include "config/base/status.h"

// Sets a member of the object under `key` in `objects`. `path` is ".member.member", up to a '=' or
// its end. `text` is JSON if it can be, and else a string; after a final '+' in the path, it is a
// list with commas between.
Status dotted_add(json_t *objects, const char *key, const char *path, const char *text,
                  Error *error);
