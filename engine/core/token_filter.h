// Follows a generation's output, and narrows each of its masks to its TokenRules.
#pragma once

#include "engine/engine.h"

typedef struct TokenFilter TokenFilter;

// Copies the rules. NULL if they rule nothing out of a reply of `max_tokens`.
TokenFilter *token_filter_create(const TokenRules *rules, const EngineInfo *info,
                                 int32_t max_tokens);
// Does nothing for NULL.
TokenFilter *token_filter_copy(const TokenFilter *filter);
void token_filter_free(TokenFilter *filter);

// Takes from `mask` the tokens that may not come next, which may be all of them.
void token_filter_apply(const TokenFilter *filter, uint32_t *mask);
void token_filter_advance(TokenFilter *filter, int32_t token);
