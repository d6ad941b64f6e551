// Between a request's `prompt` or `messages`, and token ids.
#pragma once

#include "engine/engine.h"
#include "server/openai/api_error.h"

// `value` is text or a list of ids, from the `prompt` of `body`.
Status prompt_encode(const EngineInfo *info, const json_t *body, const json_t *value,
                     TokenList *tokens, ApiError *error);
// Renders the `messages` of `body` with the model's template.
Status prompt_encode_chat(const EngineInfo *info, const json_t *body, TokenList *tokens,
                          ApiError *error);
// Appends the text of `tokens`, control tokens included.
void prompt_decode(const Tokenizer *tokenizer, const TokenList *tokens, Bytes *text);
