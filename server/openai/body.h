// Reads a request's JSON. A field that is null is as if absent, and an absent field leaves its
// destination alone, so the caller puts the default there first.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "config/base/field.h"
#include "config/settings.h"
#include "engine/text/text.h"
#include "server/openai/api_error.h"

typedef struct {
    int32_t containers;
    int32_t values;
} BodyCounts;

// For JSON that a body holds in a string.
extern const JsonLimits body_inner_limits;

// Adds such JSON to `counts`, and fails if they pass a limit. Malformed text is left for a parser.
Status body_count(Slice text, BodyCounts *counts, Error *error);
// The body must be an object. Its limits are checked before any memory is spent on it.
Status body_parse(Slice text, const JsonLimits *limits, json_t **body, ApiError *error);

bool body_is_text(const json_t *value, const char *text);

Status body_boolean(const json_t *object, const char *name, bool *value, ApiError *error);
Status body_string(const json_t *object, const char *name, Slice *value, ApiError *error);
Status body_number(const json_t *object, const char *name, double least, double most, float *value,
                   ApiError *error);
Status body_int64(const json_t *object, const char *name, int64_t *value, ApiError *error);
Status body_int32(const json_t *object, const char *name, int32_t least, int32_t most,
                  int32_t *value, ApiError *error);

// Every token id in a request comes through here. `name` is the field that holds `array`.
Status body_token_ids(const json_t *array, const char *name, int32_t vocabulary, TokenList *tokens,
                      ApiError *error);
