// `truncate_prompt_tokens` and `truncation_side`.
#pragma once

#include "engine/engine.h"
#include "server/base/api_error.h"

// Zeroed, it cuts nothing.
typedef struct {
    size_t most; // Tokens that a prompt keeps.
    bool cuts_end;
} Truncation;

// -1 leaves room for a reply of `ceiling` tokens, or of one if that is negative or cannot fit.
Status truncation_read(const json_t *body, int32_t context, int32_t ceiling, Truncation *truncation,
                       ApiError *error);
// Returns whether it cut anything. `framer` is the tokenizer if that has put tokens such as BOS
// around the prompt, which then stay where there is room for them, or else NULL.
bool truncation_apply(Truncation truncation, const Tokenizer *framer, TokenList *tokens);
