#include "server/request/served_model.h"

#include <time.h>
#include <unistd.h>

#include "config/base/numbers.h"
#include "server/base/body.h"
#include "server/base/json_text.h"
#include "server/base/limits.h"
#include "server/base/utf8.h"
#include "server/chat/conversation.h"
#include "server/request/prompt.h"
#include "server/request/sampling_fields.h"
#include "server/request/unsupported.h"

enum {
    TEXT_PIECE_BYTES = 64 * 1024,
};

ModelKind served_model_kind(const ServedModel *model) {
    const Pooler *pooler = model->info->pooler;
    if (pooler == NULL) {
        return MODEL_GENERATOR;
    }
    return pooler->task == POOLER_EMBED ? MODEL_EMBEDDER
           : pooler->width == 1         ? MODEL_RERANKER
                                        : MODEL_CLASSIFIER;
}

// Leaves `model` as it is where they say nothing.
static Status read_overrides(const Settings *settings, ServedModel *model, ApiError *error) {
    TRY(sampling_fields_read(settings->generation_overrides, &model->sampling, error));
    return body_int32(settings->generation_overrides, "max_new_tokens", 1, INT32_MAX,
                      &model->most_tokens, error);
}

Status served_model_check_settings(const Settings *settings, Error *error) {
    ApiError refusal = {0};
    Status status = read_overrides(settings, &(ServedModel){0}, &refusal);
    *error = refusal.cause;
    return error_wrap(error, status, "--override-generation-config");
}

static Sampling default_sampling(const json_t *generation_config, const Settings *settings) {
    Sampling sampling = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    // One at a time, so that a bad value does not cost the model its other defaults.
    FOR_EACH_MEMBER(name, value, generation_config) {
        json_t *field = json_pack("{sO}", name, value);
        ApiError error;
        if (json_object_get(settings->generation_overrides, name) == NULL &&
            sampling_fields_read(field, &sampling, &error) != STATUS_OK) {
            log_warning(&settings->log, "one of the model's defaults is left out: %s",
                        error.cause.message);
        }
        json_decref(field);
    }
    return sampling;
}

ServedModel served_model_describe(const Settings *settings, const EngineInfo *info) {
    const json_t *generation_config = settings->generation_config ? info->generation_config : NULL;
    bool is_path = access(settings->model, F_OK) == 0;
    ServedModel model = {
        .name = settings->served_model_names[0],
        .base_name = settings->served_model_names[0],
        .root = is_path ? settings->served_model_names[0] : settings->model,
        .loaded = time(NULL),
        .info = info,
        .settings = settings,
        .limits = &settings->limits,
        .dialect = dialect_find(info, settings),
        .most_tokens = INT32_MAX,
    };
    if (info->pooler != NULL) {
        return model;
    }
    model.sampling = default_sampling(generation_config, settings);
    INVARIANT(read_overrides(settings, &model, &(ApiError){0}) == STATUS_OK);
    const Sampling *sampling = &model.sampling;
    log_info(&settings->log,
             "sampling defaults: temperature %g, top_p %g, top_k %d, min_p %g, "
             "repetition_penalty %g",
             (double)sampling->temperature, (double)sampling->top_p, sampling->top_k,
             (double)sampling->min_p, (double)sampling->repetition_penalty);
    return model;
}

void served_model_write_tokenizer_info(const ServedModel *model, Bytes *out) {
    const NamedTokens *named = tokenizer_named_tokens(model->info->tokenizer);
    const ChatTemplate *chat_template = model->info->chat_template;
    const char *source = chat_template != NULL ? chat_template_source(chat_template) : NULL;
    json_text_value(out, json_pack("{ss?ss?ss?ss?ss?}", "bos_token", named->bos, "eos_token",
                                   named->eos, "pad_token", named->pad, "unk_token", named->unknown,
                                   "chat_template", source));
}

Status served_model_encode(const ServedModel *model, const json_t *body, TokenList *tokens,
                           ApiError *error) {
    TRY(unsupported_refuse(body, error));
    if (field_get(body, "messages") == NULL) {
        return prompt_encode(model->info, body, field_get(body, "prompt"), tokens, error);
    }
    ImageList images = {0};
    TurnForm form = {0};
    Status status = conversation_encode(model, body, tokens, &images, &form, error);
    tools_free(&form.tools);
    images_free(&images);
    return status;
}

Status served_model_tokenize(const ServedModel *model, const json_t *body, Bytes *out,
                             ApiError *error) {
    TokenList tokens = {0};
    Status status = served_model_encode(model, body, &tokens, error);
    if (status == STATUS_OK) {
        bytes_format(out, "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":", tokens.count,
                     model->info->max_model_len);
        prompt_write_ids(&tokens, out);
        json_text_literal(out, "}");
    }
    token_list_free(&tokens);
    return status;
}

size_t served_model_measure_text(const ServedModel *model, const json_t *body) {
    TokenList tokens = {0};
    size_t bytes = 0;
    if (body_token_ids(field_get(body, "tokens"), "tokens", model->info->vocabulary, &tokens,
                       &(ApiError){0}) == STATUS_OK) {
        for (size_t i = 0; i < tokens.count; i++) {
            bytes += tokenizer_token_bytes(model->info->tokenizer, tokens.ids[i], i == 0).length;
        }
    }
    token_list_free(&tokens);
    return MIN(bytes, LIMIT_REPLY_BYTES);
}

// Moves `text` into the JSON string that `out` has open.
static Status move_text(Bytes *text, Bytes *out, ApiError *error) {
    Bytes quoted = {0};
    json_text_string(&quoted, bytes_slice(text));
    bytes_clear(text);
    Status status = STATUS_OK;
    if (out->length + quoted.length > LIMIT_REPLY_BYTES) {
        status = api_error_set(error, 400, "reply_too_large",
                               "the reply is over %d bytes; send fewer tokens", LIMIT_REPLY_BYTES);
    } else {
        bytes_append(out, quoted.data + 1, quoted.length - 2);
    }
    bytes_free(&quoted);
    return status;
}

// In pieces, since the text may be a hundred times the size of the request.
static Status write_text(const Tokenizer *tokenizer, const TokenList *tokens, Bytes *out,
                         ApiError *error) {
    Utf8Decoder decoder = {0};
    Bytes text = {0};
    Status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < tokens->count; i++) {
        utf8_decode(&decoder, tokenizer_token_bytes(tokenizer, tokens->ids[i], i == 0), &text);
        bool is_last = i + 1 == tokens->count;
        if (is_last) {
            utf8_finish(&decoder, &text);
        }
        if (is_last || text.length >= TEXT_PIECE_BYTES) {
            status = move_text(&text, out, error);
        }
    }
    bytes_free(&text);
    return status;
}

Status served_model_detokenize(const ServedModel *model, const json_t *body, Bytes *out,
                               ApiError *error) {
    TokenList tokens = {0};
    Status status = body_token_ids(field_get(body, "tokens"), "tokens", model->info->vocabulary,
                                   &tokens, error);
    if (status == STATUS_OK) {
        json_text_literal(out, "{\"prompt\":\"");
        status = write_text(model->info->tokenizer, &tokens, out, error);
        json_text_literal(out, "\"}");
    }
    token_list_free(&tokens);
    return status;
}
