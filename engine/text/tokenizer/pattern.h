// Regular expressions as tokenizers write them, in Oniguruma's syntax, run by PCRE2. A pattern
// never changes once compiled, so any thread may use it.
#pragma once

#include "config/base/status.h"
#include "engine/text/tokenizer/slices.h"

typedef struct Pattern Pattern;

// Refuses syntax to which the two libraries give different meanings, unless it can be translated.
// The result must be freed even on failure.
Status pattern_compile(const char *source, Pattern **pattern, Error *error);
void pattern_free(Pattern *pattern);

// Cuts each of `words`, which are valid UTF-8, at the edges of every match, and appends the pieces.
Status pattern_split(const Pattern *pattern, const SliceList *words, bool keep_gaps,
                     SliceList *pieces, Error *error);
