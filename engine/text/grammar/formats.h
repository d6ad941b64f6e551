// The formats of JSON Schema, OpenAPI and Pydantic. Any other is an annotation.
#pragma once

#include "config/base/status.h"
#include "engine/text/grammar/characters.h"

// The number of a string's format, or -1.
int32_t formats_find(Slice name);
// Whether it is a format of integers, and their range.
bool formats_find_range(Slice name, int64_t *least, int64_t *most);

// The insides of strings that every common validator takes to have the format, or with
// `is_generous` those that any might. `most` is as for regex_compile.
Status formats_compile(Expressions *all, int32_t format, Spelling spelling, bool is_generous,
                       Expression *expression, int32_t *most, Error *error);
