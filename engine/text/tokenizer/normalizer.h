// Rewrites text before it is cut into words.
#pragma once

#include "engine/text/tokenizer/charsmap.h"
#include "engine/text/tokenizer/description.h"

typedef struct {
    Normalizer steps[TOKENIZER_MAX_STEPS];
    size_t step_count;
    Charsmap charsmap;
} Normalization;

// Fills the zeroed `normalization`, which must be freed even on failure.
Status normalization_build(const TokenizerDescription *description, Normalization *normalization,
                           Error *error);
void normalization_free(Normalization *normalization);

// Runs the steps in turn on `text`, which is valid UTF-8. They may leave nothing. Whatever is made
// from an untrusted byte is untrusted.
void normalization_run(const Normalization *normalization, MarkedText *text);
