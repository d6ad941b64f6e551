#include "server/request/prompt.h"

#include "server/base/body.h"
#include "server/base/json_text.h"
#include "server/base/utf8.h"

Status prompt_encode(const EngineInfo *info, const json_t *body, const json_t *value,
                     TokenList *tokens, ApiError *error) {
    if (json_is_array(value)) {
        return body_token_ids(value, "prompt", info->vocabulary, tokens, error);
    }
    if (!json_is_string(value)) {
        return api_error_invalid(error, "prompt", "must be text or a list of token ids");
    }
    bool add_special_tokens = true;
    TRY(body_boolean(body, "add_special_tokens", &add_special_tokens, error));
    Status status = tokenizer_encode(info->tokenizer, field_slice(value), add_special_tokens,
                                     tokens, &error->cause);
    return api_error_blame(error, "prompt", status);
}

void prompt_decode(const Tokenizer *tokenizer, const TokenList *tokens, Bytes *text) {
    Utf8Decoder decoder = {0};
    for (size_t i = 0; i < tokens->count; i++) {
        utf8_decode(&decoder, tokenizer_token_bytes(tokenizer, tokens->ids[i], i == 0), text);
    }
    utf8_finish(&decoder, text);
}

void prompt_write_ids(const TokenList *tokens, Bytes *out) {
    json_text_literal(out, "[");
    for (size_t i = 0; i < tokens->count; i++) {
        json_text_literal(out, i > 0 ? "," : "");
        json_text_count(out, (size_t)tokens->ids[i]);
    }
    json_text_literal(out, "]");
}
