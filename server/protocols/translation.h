// The pieces of OpenAI's chat form, for the protocols that translate their bodies to it. Each
// result is new, and holds its own references to the values given.
#pragma once

#include <jansson.h>

#include "server/base/api_error.h"

// The first part of the result of a call that failed.
#define TRANSLATION_FAILURE "Error:"

json_t *translation_text_part(json_t *text);
json_t *translation_image_part(json_t *url);
// An item of `tool_calls`. `id` and `arguments` may be NULL.
json_t *translation_call(json_t *id, json_t *name, json_t *arguments);
// An item of `tools`. All but `name` may be NULL.
json_t *translation_tool(json_t *name, json_t *description, json_t *parameters, json_t *strict);

// If `error` blames the chat form's field `from`, it blames the client's own field `to` instead.
void translation_reblame(ApiError *error, const char *from, const char *to);
