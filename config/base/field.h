// Typed fields of a JSON object. The caller puts the default in `*value`, which a field that is
// absent or null leaves alone. Every message names the field.
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "config/base/bytes.h"
#include "config/base/status.h"

// NULL if it is absent or null, or if `object` is NULL.
json_t *field_get(const json_t *object, const char *name);
// A string's bytes, or none for another kind of value.
Slice field_slice(const json_t *string);
bool field_is_text(const json_t *value, const char *text);
// Appends any value as compact JSON, with more of jansson's `flags`. False if it is not UTF-8.
bool field_dump(const json_t *value, size_t flags, Bytes *out);

// Loops over an object's members, and declares `name` and `value`. Any other value has none, nor
// has NULL.
#define FOR_EACH_MEMBER(name, value, object)                                                       \
    DECLARE_MEMBER(const char *name, value, object) json_object_foreach(value##_owner, name, value)
// The same, where `name` is a Slice, since it may hold NUL.
#define FOR_EACH_MEMBER_SLICE(name, value, object)                                                 \
    DECLARE_MEMBER(Slice name, value, object)                                                      \
    json_object_keylen_foreach(value##_owner, name.data, name.length, value)
// These loops run once at most, and only give their variables a scope.
#define DECLARE_MEMBER(declaration, value, object)                                                 \
    for (json_t * value, *value##_owner = (json_t *)(object); value##_owner != NULL;)              \
        for (declaration; value##_owner != NULL; value##_owner = NULL)

Status field_integer(const json_t *object, const char *name, int32_t least, int32_t most,
                     int32_t *value, Error *error);
// A positive number, far enough from float32's limits that it can be multiplied and inverted.
Status field_positive(const json_t *object, const char *name, double *value, Error *error);
Status field_boolean(const json_t *object, const char *name, bool *value, Error *error);
// `object` owns the string.
Status field_string(const json_t *object, const char *name, const char **value, Error *error);
