#include "server/openai/prompt.h"

#include "config/base/memory.h"
#include "server/openai/body.h"
#include "server/openai/utf8.h"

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
    Status status = tokenizer_encode(info->tokenizer, body_slice(value), add_special_tokens,
                                     tokens, &error->cause);
    return api_error_blame(error, "prompt", status);
}

static bool is_text(const json_t *value, const char *text) {
    return json_is_string(value) && slice_equal(body_slice(value), slice_of(text));
}

// The role that templates know, or NULL.
static const char *role_of(const json_t *message) {
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    const json_t *role = body_get(message, "role");
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        if (is_text(role, roles[i])) {
            return roles[i];
        }
    }
    return is_text(role, "developer") ? "system" : NULL;
}

static Status join_parts(const json_t *parts, Bytes *text, Error *error) {
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i);
        if (!is_text(body_get(part, "type"), "text")) {
            return error_set(error, STATUS_UNSUPPORTED, "part %zu is not of the type \"text\"", i);
        }
        const json_t *piece = body_get(part, "text");
        if (!json_is_string(piece)) {
            return error_set(error, STATUS_INVALID, "part %zu has no text", i);
        }
        bytes_append(text, "\n", i > 0);
        bytes_append(text, json_string_value(piece), json_string_length(piece));
    }
    return STATUS_OK;
}

// Templates expect content to be one string.
static Status flatten_content(json_t *message, Error *error) {
    const json_t *content = body_get(message, "content");
    if (json_is_string(content)) {
        return STATUS_OK;
    }
    bool may_be_silent = is_text(body_get(message, "role"), "assistant");
    if (!json_is_array(content) && !(content == NULL && may_be_silent)) {
        return error_set(error, STATUS_INVALID, "content must be text or a list of parts");
    }
    Bytes text = {0};
    Status status = join_parts(content, &text, error);
    json_object_set_new(message, "content", json_stringn(bytes_slice(&text).data, text.length));
    bytes_free(&text);
    return status;
}

// Fills `normal` with only what a template may see, in the form that it expects.
static Status normalise_message(const json_t *message, json_t *normal, Error *error) {
    static const char *const labels[] = {"name", "tool_call_id", "reasoning_content"};
    const char *role = role_of(message);
    if (role == NULL) {
        return error_set(error, STATUS_INVALID,
                         "role must be system, developer, user, assistant or tool");
    }
    if (json_array_size(body_get(message, "tool_calls")) > 0 ||
        body_get(message, "function_call") != NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "tool calls are not supported");
    }
    json_object_set_new(normal, "role", json_string(role));
    json_object_set(normal, "content", body_get(message, "content"));
    for (size_t i = 0; i < COUNT_OF(labels); i++) {
        json_t *label = body_get(message, labels[i]);
        if (json_is_string(label)) {
            json_object_set(normal, labels[i], label);
        }
    }
    return flatten_content(normal, error);
}

static Status normalise_messages(const json_t *messages, json_t *normal, Error *error) {
    if (json_array_size(messages) == 0) {
        return error_set(error, STATUS_INVALID, "must be a list of at least one message");
    }
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_object();
        json_array_append_new(normal, message);
        Status status = normalise_message(json_array_get(messages, i), message, error);
        TRY(error_wrap(error, status, "message %zu", i));
    }
    return STATUS_OK;
}

static Status encode_rendered(const EngineInfo *info, const json_t *variables, TokenList *tokens,
                              Error *error) {
    if (info->chat_template == NULL) {
        return error_set(error, STATUS_INVALID,
                         "the model has no chat template; the server needs --chat-template");
    }
    MarkedText text = {0};
    Status status = chat_template_render(info->chat_template, variables, &text, error);
    if (status == STATUS_OK) {
        status = tokenizer_encode_marked(info->tokenizer, &text, tokens, error);
    }
    marked_text_free(&text);
    return status;
}

Status prompt_encode_chat(const EngineInfo *info, const json_t *body, TokenList *tokens,
                          ApiError *error) {
    bool add_generation_prompt = true;
    TRY(body_boolean(body, "add_generation_prompt", &add_generation_prompt, error));
    json_t *messages = json_array();
    json_t *variables =
        json_pack("{sosb}", "messages", messages, "add_generation_prompt", add_generation_prompt);
    Status status = normalise_messages(body_get(body, "messages"), messages, &error->cause);
    if (status == STATUS_OK) {
        status = encode_rendered(info, variables, tokens, &error->cause);
    }
    json_decref(variables);
    return api_error_blame(error, "messages", status);
}

void prompt_decode(const Tokenizer *tokenizer, const TokenList *tokens, Bytes *text) {
    Utf8Decoder decoder = {0};
    for (size_t i = 0; i < tokens->count; i++) {
        utf8_decode(&decoder, tokenizer_token_bytes(tokenizer, tokens->ids[i], i == 0), text);
    }
    utf8_finish(&decoder, text);
}
