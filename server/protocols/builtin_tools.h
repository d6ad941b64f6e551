// Tools that the client runs, but names only by a type, since the API's own models have been taught
// their arguments. Any other model must be told of them.
#pragma once

#include <jansson.h>
#include <stdbool.h>

bool builtin_tool_exists(const json_t *type);
// As translation_tool, for a type that exists.
json_t *builtin_tool_translate(const json_t *type, json_t *name, json_t *strict);
