#include "server/protocols/completions/infill.h"

#include "config/base/memory.h"
#include "server/base/body.h"
#include "server/request/prompt.h"

typedef struct {
    const char *before_prefix;
    const char *before_suffix;
    const char *before_middle;
} InfillSyntax;

// A model has the first whose markers are all tokens of its vocabulary.
static const InfillSyntax syntaxes[] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"}, // Qwen, CodeGemma, Granite 4.
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},       // StarCoder, Granite 3.
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"}, // DeepSeek.
};

// A model's files often name only the end of a chat's turn.
static const char *const endings[] = {"<|endoftext|>",     "<|fim_pad|>", "<|file_sep|>",
                                      "<|repo_name|>",     "<fim_pad>",   "<file_sep>",
                                      "<|file_separator|>"};

static int32_t find(const EngineInfo *info, const char *spelling) {
    return tokenizer_find(info->tokenizer, slice_of(spelling));
}

static const InfillSyntax *find_syntax(const EngineInfo *info) {
    for (const InfillSyntax *syntax = syntaxes; syntax < syntaxes + COUNT_OF(syntaxes); syntax++) {
        if (find(info, syntax->before_prefix) >= 0 && find(info, syntax->before_suffix) >= 0 &&
            find(info, syntax->before_middle) >= 0) {
            return syntax;
        }
    }
    return NULL;
}

static void add_endings(const EngineInfo *info, TokenList *stops) {
    for (size_t i = 0; i < COUNT_OF(endings) && stops->count < ENGINE_MAX_STOP_TOKENS; i++) {
        int32_t token = find(info, endings[i]);
        if (token >= 0) {
            token_list_append(stops, token);
        }
    }
}

Status infill_encode(const EngineInfo *info, const json_t *body, const json_t *prefix,
                     Request *request, TokenList *tokens, ApiError *error) {
    const InfillSyntax *syntax = find_syntax(info);
    Slice suffix = {0};
    TRY(body_string(body, "suffix", &suffix, error));
    if (syntax == NULL) {
        return api_error_unsupported(error, "suffix",
                                     "this model has no tokens for filling in the middle");
    }
    if (!json_is_string(prefix) || request->prompt_count > 1 || request->echo ||
        request->truncation.most > 0) {
        return api_error_invalid(
            error, "suffix",
            "needs one prompt of text, and neither echo nor truncate_prompt_tokens");
    }
    json_t *text = json_pack("s+%++%+", syntax->before_prefix, json_string_value(prefix),
                             json_string_length(prefix), syntax->before_suffix, suffix.data,
                             suffix.length, syntax->before_middle);
    Status status = prompt_encode(info, body, text, tokens, error);
    json_decref(text);
    if (!request->ignore_eos) {
        add_endings(info, &request->stop_tokens);
    }
    return status;
}
