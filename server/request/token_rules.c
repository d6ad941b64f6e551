#include "server/request/token_rules.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "server/base/body.h"
#include "server/base/limits.h"
#include "server/chat/scan.h"

static Status read_allowed(int32_t vocabulary, const json_t *ids, TokenRules *rules,
                           ApiError *error) {
    const char *field = "allowed_token_ids";
    TokenList tokens = {0};
    Status status = body_token_ids(ids, field, vocabulary, &tokens, error);
    rules->allowed = memory_allocate(STEP_MASK_WORDS(vocabulary), sizeof *rules->allowed);
    for (size_t i = 0; i < tokens.count; i++) {
        token_trie_allow(rules->allowed, tokens.ids[i]);
    }
    token_list_free(&tokens);
    TRY(status);
    return json_array_size(ids) > 0 ? STATUS_OK : api_error_invalid(error, field, "is empty");
}

static Status add_phrase(const EngineInfo *info, Slice text, TokenList *phrases, Error *error) {
    size_t first = phrases->count;
    TRY(tokenizer_encode(info->tokenizer, text, false, phrases, error));
    if (phrases->count == first || phrases->ids[phrases->count - 1] >= info->vocabulary) {
        return error_set(error, STATUS_INVALID, "has no tokens that the model could write");
    }
    token_list_append(phrases, ENGINE_PHRASE_END);
    return STATUS_OK;
}

// A word has other tokens after a space than at the start of a line.
static Status add_word(const EngineInfo *info, const json_t *given, TokenList *phrases,
                       Error *error) {
    if (!json_is_string(given) || json_string_length(given) > LIMIT_STOP_STRING_BYTES) {
        return error_set(error, STATUS_INVALID, "must be a string of at most %d bytes",
                         LIMIT_STOP_STRING_BYTES);
    }
    Slice word = field_slice(given);
    scan_take_space(&word);
    TRY(add_phrase(info, word, phrases, error));
    Bytes spaced = {0};
    bytes_append(&spaced, " ", 1);
    bytes_append(&spaced, word.data, word.length);
    Status status = add_phrase(info, bytes_slice(&spaced), phrases, error);
    bytes_free(&spaced);
    return status;
}

static Status read_bad_words(const EngineInfo *info, const json_t *words, TokenList *phrases,
                             Error *error) {
    if (words != NULL && !json_is_array(words)) {
        return error_set(error, STATUS_INVALID, "must be a list of strings");
    }
    for (size_t i = 0; i < json_array_size(words); i++) {
        Status status = add_word(info, json_array_get(words, i), phrases, error);
        TRY(error_wrap(error, status, "item %zu", i));
        if (phrases->count - 2 * (i + 1) > LIMIT_BAD_WORD_TOKENS) {
            return error_set(error, STATUS_INVALID,
                             "has over %d tokens, counting each word with and without a space",
                             LIMIT_BAD_WORD_TOKENS);
        }
    }
    return STATUS_OK;
}

// The lowest that is given, under vLLM's name or one of llama.cpp's. -1 is none.
static Status read_budget(const json_t *body, int32_t *tokens, ApiError *error) {
    static const char *const names[] = {"thinking_token_budget", "thinking_budget_tokens",
                                        "reasoning_budget", "reasoning_budget_tokens"};
    *tokens = INT32_MAX;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        int32_t most = -1;
        TRY(body_capped_int32(body, names[i], -1, &most, error));
        if (most >= 0 && field_get(body, "messages") == NULL) {
            return api_error_unsupported(error, names[i], "is only for a conversation");
        }
        *tokens = most >= 0 && most < *tokens ? most : *tokens;
    }
    return STATUS_OK;
}

Status token_rules_read(const EngineInfo *info, const json_t *body, TokenRules *rules,
                        ApiError *error) {
    const json_t *allowed = field_get(body, "allowed_token_ids");
    if (allowed != NULL) {
        TRY(read_allowed(info->vocabulary, allowed, rules, error));
    }
    Status status =
        read_bad_words(info, field_get(body, "bad_words"), &rules->phrases, &error->cause);
    TRY(api_error_blame(error, "bad_words", status));
    return read_budget(body, &rules->budget.tokens, error);
}

void token_rules_fit_turn(const TurnForm *turn, TokenRules *rules) {
    if (turn->reasoning != NULL) {
        rules->budget.opening = turn->starts_in_reasoning ? NULL : turn->reasoning->opening;
        // In Harmony a message ends it, and the next may be a call rather than the answer.
        rules->budget.closing = turn->is_harmony ? "<|end|>" : turn->reasoning->closing;
    }
}

void token_rules_free(TokenRules *rules) {
    free(rules->allowed);
    token_list_free(&rules->phrases);
}
