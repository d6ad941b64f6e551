// The kinds of field that a tokenizer's files have beyond those of a model's configuration.
#pragma once

#include "config/base/field.h"
#include "engine/text/tokenizer/description.h"

// A field that must be there, and be an object, an array or a string.
Status field_require(const json_t *object, const char *key, json_type type, json_t **value,
                     Error *error);
// Refuses, as unsupported, a field that is not the string `expected`.
Status field_expect(const json_t *object, const char *key, const char *expected, Error *error);

// Reads a token's id. The message names no field.
Status field_id(const json_t *number, int32_t *id, Error *error);
// Reads a list of merges, which borrow from `object`. The caller frees `*merges`, even on failure.
Status field_merges(const json_t *object, const char *key, Merge **merges, size_t *count,
                    Error *error);
