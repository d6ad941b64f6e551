// Cuts normalized text into the words that merges stay within.
#pragma once

#include "engine/text/tokenizer/description.h"
#include "engine/text/tokenizer/pattern.h"

typedef struct {
    struct {
        PreTokenizerKind kind;
        Pattern *pattern;
        Bytes prefix;
    } steps[TOKENIZER_MAX_STEPS];
    size_t step_count;
} PreTokenizer;

// Fills the zeroed `pre_tokenizer`, which must be freed even on failure.
Status pre_tokenizer_build(const TokenizerDescription *description, PreTokenizer *pre_tokenizer,
                           Error *error);
void pre_tokenizer_free(PreTokenizer *pre_tokenizer);

// Replaces `words` with those of `text`, which is valid UTF-8 and not empty. `spare` is room to
// work in.
Status pre_tokenizer_run(const PreTokenizer *pre_tokenizer, Slice text, bool starts_prompt,
                         SliceList *words, SliceList *spare, Error *error);
