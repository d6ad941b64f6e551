// ECMAScript's regular expressions, less those that look behind or refer back.
#pragma once

#include <jansson.h>

#include "config/base/status.h"
#include "engine/text/grammar/characters.h"

// The texts that the pattern matches from end to end are those of `expression` that have at most
// `most` characters, which this may lower. The error's words follow the pattern's name, as in "has
// an unclosed group".
Status regex_compile(Expressions *all, Slice pattern, Spelling spelling, Expression *expression,
                     int32_t *most, Error *error);
// As regex_compile, for the insides of strings in which any of a list of patterns matches
// anywhere. `is_generous` is for texts that are to be avoided. It adds the matches of other
// dialects, in which \d and \w go beyond ASCII, and `$` may stand before a last line feed.
Status regex_compile_search(Expressions *all, const json_t *patterns, Spelling spelling,
                            bool is_generous, Expression *expression, int32_t *most, Error *error);
