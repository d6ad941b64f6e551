#include "server/openai/served_model.h"

#include <inttypes.h>
#include <time.h>

#include "server/openai/body.h"
#include "server/openai/chat/conversation.h"
#include "server/openai/json_text.h"
#include "server/openai/prompt.h"
#include "server/openai/sampling_fields.h"
#include "server/openai/unsupported.h"

static Sampling default_sampling(const json_t *generation_config, const Log *log) {
    const Sampling neutral = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    Sampling sampling = neutral;
    ApiError error;
    if (sampling_fields_read(generation_config, &sampling, &error) != STATUS_OK) {
        log_warning(log, "generation_config.json gives no defaults: %s", error.cause.message);
        sampling = neutral;
    }
    log_info(log,
             "sampling defaults: temperature %g, top_p %g, top_k %d, min_p %g, "
             "repetition_penalty %g",
             (double)sampling.temperature, (double)sampling.top_p, sampling.top_k,
             (double)sampling.min_p, (double)sampling.repetition_penalty);
    return sampling;
}

ServedModel served_model_describe(const Settings *settings, const EngineInfo *info) {
    const json_t *generation_config = settings->generation_config ? info->generation_config : NULL;
    return (ServedModel){
        .name = settings->served_model_name,
        .source = settings->model,
        .loaded = time(NULL),
        .info = info,
        .limits = &settings->limits,
        .dialect = dialect_find(info, settings),
        .sampling = default_sampling(generation_config, &settings->log),
    };
}

static Status check_name(const ServedModel *model, Slice name, ApiError *error) {
    if (slice_equal(name, slice_of(model->name))) {
        return STATUS_OK;
    }
    Status status = api_error_set(error, 404, "model_not_found",
                                  "model: this server has only \"%s\"", model->name);
    error->param = "model";
    return status;
}

Status served_model_check_name(const ServedModel *model, const json_t *body, ApiError *error) {
    Slice name = slice_of(model->name);
    TRY(body_string(body, "model", &name, error));
    return check_name(model, name, error);
}

static void write_model(const ServedModel *model, Bytes *out) {
    json_text_literal(out, "{\"object\":\"model\",\"id\":");
    json_text_string(out, slice_of(model->name));
    json_text_literal(out, ",\"root\":");
    json_text_string(out, slice_of(model->source));
    bytes_format(out, ",\"created\":%" PRId64 ",\"owned_by\":\"pagoda\",\"max_model_len\":%d}",
                 model->loaded, model->info->max_model_len);
}

void served_model_write_list(const ServedModel *model, Bytes *out) {
    json_text_literal(out, "{\"object\":\"list\",\"data\":[");
    write_model(model, out);
    json_text_literal(out, "]}");
}

Status served_model_write_named(const ServedModel *model, const char *name, Bytes *out,
                                ApiError *error) {
    TRY(check_name(model, slice_of(name), error));
    write_model(model, out);
    return STATUS_OK;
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
    PictureList pictures = {0};
    TurnForm form = {0};
    Status status =
        field_get(body, "messages") != NULL
            ? conversation_encode(model, body, &tokens, &pictures, &form, error)
            : prompt_encode(model->info, body, field_get(body, "prompt"), &tokens, error);
    if (status == STATUS_OK) {
        bytes_format(out, "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":[", tokens.count,
                     model->info->max_model_len);
        for (size_t i = 0; i < tokens.count; i++) {
            bytes_format(out, "%s%d", i > 0 ? "," : "", tokens.ids[i]);
        }
        json_text_literal(out, "]}");
    }
    tools_free(&form.tools);
    pictures_free(&pictures);
    token_list_free(&tokens);
    return status;
}

Status served_model_detokenize(const ServedModel *model, const json_t *body, Bytes *out,
                               ApiError *error) {
    TokenList tokens = {0};
    Status status = body_token_ids(field_get(body, "tokens"), "tokens", model->info->vocabulary,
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
