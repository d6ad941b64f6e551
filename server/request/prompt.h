// Between a request's `prompt` and token ids.
#pragma once

#include "engine/engine.h"
#include "server/base/api_error.h"

// `value` is text or a list of ids, from the `prompt` of `body`.
Status prompt_encode(const EngineInfo *info, const json_t *body, const json_t *value,
                     TokenList *tokens, ApiError *error);
// Appends the text of `tokens`, control tokens included.
void prompt_decode(const Tokenizer *tokenizer, const TokenList *tokens, Bytes *text);
// As a JSON list.
void prompt_write_ids(const TokenList *tokens, Bytes *out);
