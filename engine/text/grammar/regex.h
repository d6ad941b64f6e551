// ECMAScript's regular expressions, less those that look around or refer back.
#pragma once

#include "config/base/status.h"
#include "engine/text/grammar/characters.h"

typedef enum {
    REGEX_WHOLE,  // It must match all of the text.
    REGEX_SEARCH, // It must match somewhere, as a schema's `pattern` must.
} RegexReach;

// The matches are those of `expression` that have at most `most` characters, which this may lower.
// The error's words follow the pattern's name, as in "has an unclosed group".
Status regex_compile(Expressions *all, Slice pattern, RegexReach reach, Spelling spelling,
                     Expression *expression, int32_t *most, Error *error);
