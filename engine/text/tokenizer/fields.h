// Typed members of a JSON object. A null member counts as absent, and a message names the key.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "config/base/bytes.h"
#include "config/base/status.h"

// The member, or NULL if it is absent.
json_t *field_find(const json_t *object, const char *key);
// A member that must be there, and be an object, an array or a string.
Status field_require(const json_t *object, const char *key, json_type type, json_t **value,
                     Error *error);
// These leave `*value` as it is if the member is absent.
Status field_flag(const json_t *object, const char *key, bool *value, Error *error);
Status field_text(const json_t *object, const char *key, const char **value, Error *error);
// Refuses, as unsupported, a member that is not the string `expected`.
Status field_expect(const json_t *object, const char *key, const char *expected, Error *error);

// A string's bytes, or none for another kind of value.
Slice field_slice(const json_t *string);
// Reads a token's id. The message names no key.
Status field_id(const json_t *number, int32_t *id, Error *error);
