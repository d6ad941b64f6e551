// Writes JSON straight into a buffer. A reply grows token by token, and building a tree for each
// token would cost the loop several times as much.
#pragma once

#include <jansson.h>

#include "config/base/bytes.h"

enum {
    JSON_TEXT_FLOAT_BYTES = 16 // At most.
};

// Punctuation, keys and the like, as they are.
void json_text_literal(Bytes *out, const char *literal);
// A comma, unless the list is still empty.
void json_text_separate(Bytes *list);
// Without printf, which would take a good part of the time of a streamed token.
void json_text_count(Bytes *out, size_t count);
// With the nine digits that tell any two floats apart. JSON has only finite numbers, so any other
// becomes the largest or the smallest.
void json_text_float(Bytes *out, float number);
// Bytes that are not UTF-8 become U+FFFD.
void json_text_string(Bytes *out, Slice text);
// One byte of a string, as an escape: a quote, a backslash or a control character.
void json_text_escape(Bytes *out, char byte);
// Releases `value`.
void json_text_value(Bytes *out, json_t *value);
