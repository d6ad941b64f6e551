// Reads a request's JSON. A field that is null is as if absent, and an absent field leaves its
// destination alone, so the caller puts the default there first.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "config/base/field.h"
#include "config/settings.h"
#include "engine/text/text.h"
#include "server/base/api_error.h"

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

// The name under which `object` has a field that other servers call `alias`.
const char *body_either(const json_t *object, const char *name, const char *alias);

bool body_is_within(const json_t *field, double least, double most);

Status body_boolean(const json_t *object, const char *name, bool *value, ApiError *error);
Status body_string(const json_t *object, const char *name, Slice *value, ApiError *error);
Status body_number(const json_t *object, const char *name, double least, double most, float *value,
                   ApiError *error);
// An integer of any size. Past 64 bits, it gives one that stands for it.
Status body_seed(const json_t *object, const char *name, int64_t *value, ApiError *error);
// An integer of at least `least`. Past 32 bits, it gives the nearest that fits.
Status body_capped_int32(const json_t *object, const char *name, double least, int32_t *value,
                         ApiError *error);
Status body_int32(const json_t *object, const char *name, int32_t least, int32_t most,
                  int32_t *value, ApiError *error);

// Every token id in a request comes through here. `name` is the field that holds `array`.
Status body_token_ids(const json_t *array, const char *name, int32_t vocabulary, TokenList *tokens,
                      ApiError *error);
