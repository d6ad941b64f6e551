#include "server/openai/served_model.h"

#include <inttypes.h>

#include "server/openai/body.h"
#include "server/openai/json_text.h"
#include "server/openai/prompt.h"
#include "server/openai/unsupported.h"

Status served_model_check_name(const ServedModel *model, const json_t *body, ApiError *error) {
    Slice name = slice_of(model->name);
    TRY(body_string(body, "model", &name, error));
    if (slice_equal(name, slice_of(model->name))) {
        return STATUS_OK;
    }
    Status status = api_error_set(error, 404, "model_not_found",
                                  "model: this server has only \"%s\"", model->name);
    error->param = "model";
    return status;
}

void served_model_write_list(const ServedModel *model, Bytes *out) {
    json_text_literal(out, "{\"object\":\"list\",\"data\":[{\"object\":\"model\",\"id\":");
    json_text_string(out, slice_of(model->name));
    json_text_literal(out, ",\"root\":");
    json_text_string(out, slice_of(model->source));
    bytes_format(out, ",\"created\":%" PRId64 ",\"owned_by\":\"pagoda\",\"max_model_len\":%d}]}",
                 model->loaded, model->info->max_model_len);
}

void served_model_write_tokenizer_info(const ServedModel *model, Bytes *out) {
    const NamedTokens *named = tokenizer_named_tokens(model->info->tokenizer);
    const ChatTemplate *chat_template = model->info->chat_template;
    const char *source = chat_template != NULL ? chat_template_source(chat_template) : NULL;
    json_text_value(out, json_pack("{ss?ss?ss?ss?ss?}", "bos_token", named->bos, "eos_token",
                                   named->eos, "pad_token", named->pad, "unk_token", named->unknown,
                                   "chat_template", source));
}

Status served_model_tokenize(const ServedModel *model, const json_t *body, Bytes *out,
                             ApiError *error) {
    TRY(unsupported_refuse(body, error));
    TokenList tokens = {0};
    Status status =
        body_get(body, "messages") != NULL
            ? prompt_encode_chat(model->info, body, &tokens, error)
            : prompt_encode(model->info, body, body_get(body, "prompt"), &tokens, error);
    if (status == STATUS_OK) {
        bytes_format(out, "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":[", tokens.count,
                     model->info->max_model_len);
        for (size_t i = 0; i < tokens.count; i++) {
            bytes_format(out, "%s%d", i > 0 ? "," : "", tokens.ids[i]);
        }
        json_text_literal(out, "]}");
    }
    token_list_free(&tokens);
    return status;
}

Status served_model_detokenize(const ServedModel *model, const json_t *body, Bytes *out,
                               ApiError *error) {
    TokenList tokens = {0};
    Status status = body_token_ids(body_get(body, "tokens"), "tokens", model->info->vocabulary,
                                    &tokens, error);
    if (status == STATUS_OK) {
        Bytes text = {0};
        prompt_decode(model->info->tokenizer, &tokens, &text);
        json_text_literal(out, "{\"prompt\":");
        json_text_string(out, bytes_slice(&text));
        json_text_literal(out, "}");
        bytes_free(&text);
    }
    token_list_free(&tokens);
    return status;
}
