// Anthropic's Messages API. Its body is translated to OpenAI's chat form, in which the fields that
// are not Anthropic's keep their meanings.
#include "server/protocols/messages/messages.h"

#include <string.h>

#include "server/base/body.h"
#include "server/protocols/messages/blocks.h"
#include "server/protocols/messages/renderer.h"
#include "server/protocols/translation.h"
#include "server/request/served_model.h"

static Status refuse_unsupported(const json_t *body, ApiError *error) {
    if (field_get(body, "thread") != NULL) {
        return api_error_set(error, 400, MESSAGE_NO_THREADS, "thread: is not supported");
    }
    return field_get(body, "compaction") == NULL
               ? STATUS_OK
               : api_error_unsupported(error, "compaction", "is not supported");
}

// With neither `thinking` nor an effort, the model does as its template has it.
static Status translate_thinking(const json_t *body, json_t *chat, ApiError *error) {
    const json_t *thinking = field_get(body, "thinking");
    const json_t *type = field_get(thinking, "type");
    json_t *budget = field_get(thinking, "budget_tokens");
    json_t *effort = field_get(field_get(body, "output_config"), "effort");
    bool is_off = field_is_text(type, "disabled") || field_is_text(type, "between_tools");
    if (field_is_text(type, "enabled") && budget != NULL) {
        json_object_set(chat, "thinking_token_budget", budget);
    } else if (thinking != NULL && !is_off && !field_is_text(type, "adaptive")) {
        return api_error_invalid(
            error, "thinking",
            "must have a type of adaptive or disabled, or of enabled with budget_tokens");
    }
    if (thinking != NULL) {
        json_object_set_new(chat, "think", json_boolean(!is_off));
    }
    if (effort != NULL && !is_off) {
        json_object_set(chat, "reasoning_effort", effort);
    }
    return STATUS_OK;
}

// `output_format` is the earlier name of `output_config.format`.
static Status translate_format(const json_t *body, json_t *chat, ApiError *error) {
    const json_t *config = field_get(body, "output_config");
    json_t *format = field_get(config, "format");
    format = format != NULL ? format : field_get(body, "output_format");
    if (config != NULL && !json_is_object(config)) {
        return api_error_invalid(error, "output_config", "must be an object");
    }
    if (format == NULL) {
        return STATUS_OK;
    }
    if (!field_is_text(field_get(format, "type"), "json_schema") ||
        !json_is_object(field_get(format, "schema"))) {
        return api_error_invalid(error, "output_config.format",
                                 "must have the type json_schema, and a schema");
    }
    json_object_set(chat, "response_format", format);
    return STATUS_OK;
}

static Status translate(const json_t *body, json_t *chat, ApiError *error) {
    TRY(refuse_unsupported(body, error));
    TRY(translate_thinking(body, chat, error));
    TRY(translate_format(body, chat, error));
    Toolset toolset;
    Status status = toolset_open(body, chat, &toolset, error);
    status = status == STATUS_OK ? blocks_translate(body, &toolset, chat, error) : status;
    toolset_close(&toolset, chat);
    return status;
}

static Status read_conversation(const ServedModel *model, const json_t *chat, Request *request,
                                ApiError *error) {
    Status status = request_read_conversation(model, chat, request, error);
    size_t count = request->prompts != NULL ? request->prompts->tokens.count : 0;
    int32_t most = model->info->max_model_len - 1;
    if (status == STATUS_TOO_LARGE && count > (size_t)most) {
        // Claude Code reads these two figures, to know how much of its history to drop.
        error_set(&error->cause, status, "%zu tokens > %d maximum", count, most);
    }
    TRY(status);
    if (request->rule_field != NULL && strcmp(request->rule_field, "response_format") == 0) {
        request->rule_field = "output_config.format";
    }
    return request->choice_count == 1
               ? STATUS_OK
               : api_error_unsupported(error, "n", "is not supported: a reply is one message");
}

static void reblame(ApiError *error) {
    translation_reblame(error, "thinking_token_budget", "thinking.budget_tokens");
    translation_reblame(error, "reasoning_effort", "output_config.effort");
}

static Status parse(ParseContext context, const json_t *body, Request *request, ApiError *error) {
    json_t *chat = json_copy((json_t *)body);
    Status status = translate(body, chat, error);
    if (status == STATUS_OK) {
        status = request_read(context.model, chat, read_conversation, request, error);
    }
    if (status != STATUS_OK) {
        reblame(error);
    }
    json_decref(chat);
    return status;
}

Status messages_count_tokens(const ServedModel *model, const json_t *body, Bytes *out,
                             ApiError *error) {
    json_t *chat = json_copy((json_t *)body);
    TokenList tokens = {0};
    Status status = translate(body, chat, error);
    status = status == STATUS_OK ? served_model_encode(model, chat, &tokens, error) : status;
    if (status == STATUS_OK) {
        bytes_format(out, "{\"input_tokens\":%zu}", tokens.count);
    } else {
        reblame(error);
    }
    token_list_free(&tokens);
    json_decref(chat);
    return status;
}

const Protocol messages_protocol = {
    .path = "/v1/messages",
    .id_prefix = "msg_",
    .parse = parse,
    .write_error = message_write_error,
    .open = message_renderer_open,
    .render = message_renderer_render,
    .size = message_renderer_size,
    .close = message_renderer_close,
};
