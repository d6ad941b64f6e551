#include "server/chat/messages.h"

#include "config/base/words.h"
#include "server/base/body.h"
#include "server/chat/content.h"

typedef struct {
    BodyCounts parsed; // Of all calls' arguments, which are JSON inside the body's strings.
    size_t call_count;
} History;

// The role that templates know, or NULL.
static const char *role_of(const json_t *message) {
    const json_t *role = field_get(message, "role");
    if (words_have("system user assistant tool", field_slice(role))) {
        return json_string_value(role);
    }
    return field_is_text(role, "developer")  ? "system"
           : field_is_text(role, "function") ? "tool"
                                             : NULL;
}

bool message_has_role(const json_t *message, const char *role) {
    return field_is_text(field_get(message, "role"), role);
}

static Status add_content(const json_t *message, json_t *normal, Error *error) {
    json_t *content = field_get(message, "content");
    bool may_be_silent = message_has_role(normal, "assistant") ||
                         message_has_role(normal, "tool") ||
                         json_is_null(json_object_get(message, "content"));
    if (content == NULL && may_be_silent) {
        content = field_get(message, "refusal");
    }
    if (json_is_string(content)) {
        json_object_set(normal, "content", content);
        return STATUS_OK;
    }
    if (!json_is_array(content) && !(content == NULL && may_be_silent)) {
        return error_set(error, STATUS_INVALID, "content must be text or a list of parts");
    }
    Bytes text = {0};
    Status status = content_join(content, &text, error);
    content_set(normal, bytes_slice(&text));
    bytes_free(&text);
    return status;
}

static void keep_string(const json_t *given, const char *key, json_t *normal) {
    if (json_is_string(field_get(given, key))) {
        json_object_set(normal, key, field_get(given, key));
    }
}

// What is no object, as the text of a call that was cut off, is shown to the model inside one.
static Status parse_arguments(History *history, json_t *given, json_t **arguments, Error *error) {
    if (json_is_object(given)) {
        *arguments = json_incref(given);
        return STATUS_OK;
    }
    if (given != NULL && !json_is_string(given)) {
        *arguments = json_pack("{sO}", "arguments", given);
        return STATUS_OK;
    }
    Slice text = json_string_length(given) > 0 ? field_slice(given) : slice_of("{}");
    TRY(error_wrap(error, body_count(text, &history->parsed, error), "function.arguments"));
    *arguments = json_loadb(text.data, text.length, JSON_ALLOW_NUL, NULL);
    if (!json_is_object(*arguments)) {
        json_decref(*arguments);
        *arguments = json_pack("{sO}", "arguments", given);
    }
    return STATUS_OK;
}

static Status add_call(History *history, const json_t *call, json_t *calls, Error *error) {
    const json_t *function = field_get(call, "function");
    json_t *name = field_get(function, "name");
    if (!json_is_string(name)) {
        return error_set(error, STATUS_INVALID, "function.name must be a string");
    }
    json_t *arguments = NULL;
    TRY(parse_arguments(history, field_get(function, "arguments"), &arguments, error));
    json_t *normal = json_object();
    keep_string(call, "id", normal);
    json_object_set_new(normal, "type", json_string("function"));
    json_object_set_new(normal, "function",
                        json_pack("{sOso}", "name", name, "arguments", arguments));
    json_array_append_new(calls, normal);
    history->call_count++;
    return STATUS_OK;
}

// Some templates take even an empty `tool_calls` for a call.
static Status add_calls(History *history, const json_t *calls, json_t *normal, Error *error) {
    if (calls != NULL && !json_is_array(calls)) {
        return error_set(error, STATUS_INVALID, "tool_calls must be a list");
    }
    if (json_array_size(calls) > 0) {
        json_object_set_new(normal, "tool_calls", json_array());
    }
    for (size_t i = 0; i < json_array_size(calls); i++) {
        Status status =
            add_call(history, json_array_get(calls, i), field_get(normal, "tool_calls"), error);
        TRY(error_wrap(error, status, "call %zu", i));
    }
    return STATUS_OK;
}

// The API's older form of a call, which some clients send beside the newer.
static Status add_function_call(History *history, json_t *function, json_t *normal, Error *error) {
    if (function == NULL || field_get(normal, "tool_calls") != NULL) {
        return STATUS_OK;
    }
    if (field_get(function, "arguments") == NULL) {
        return error_set(error, STATUS_INVALID, "function_call must have a name and arguments");
    }
    json_t *calls = json_pack("[{sO}]", "function", function);
    Status status = add_calls(history, calls, normal, error);
    json_decref(calls);
    return status;
}

static Status normalise_message(History *history, const json_t *message, json_t *normal,
                                Error *error) {
    const char *role = role_of(message);
    if (role == NULL) {
        return error_set(error, STATUS_INVALID,
                         "role must be system, developer, user, assistant or tool");
    }
    json_object_set_new(normal, "role", json_string(role));
    TRY(add_content(message, normal, error));
    keep_string(message, "name", normal);
    keep_string(message, "tool_call_id", normal);
    if (!message_has_role(message, "assistant")) {
        return STATUS_OK;
    }
    json_t *reasoning = field_get(message, "reasoning_content");
    reasoning = json_is_string(reasoning) ? reasoning : field_get(message, "reasoning");
    if (json_is_string(reasoning)) {
        json_object_set(normal, "reasoning_content", reasoning);
        json_object_set(normal, "reasoning", reasoning);
    }
    TRY(add_calls(history, field_get(message, "tool_calls"), normal, error));
    return add_function_call(history, field_get(message, "function_call"), normal, error);
}

Status messages_normalise(const json_t *messages, json_t *normal, size_t *call_count,
                          Error *error) {
    if (json_array_size(messages) == 0) {
        return error_set(error, STATUS_INVALID, "must be a list of at least one message");
    }
    History history = {0};
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_object();
        json_array_append_new(normal, message);
        Status status = normalise_message(&history, json_array_get(messages, i), message, error);
        TRY(error_wrap(error, status, "message %zu", i));
    }
    *call_count = history.call_count;
    return STATUS_OK;
}

ChatMessageKind message_kind(const json_t *message) {
    if (message_has_role(message, "assistant")) {
        return field_get(message, "tool_calls") != NULL ? MESSAGE_CALLS : MESSAGE_ANSWER;
    }
    return message_has_role(message, "user")     ? MESSAGE_USER
           : message_has_role(message, "tool")   ? MESSAGE_RESULT
           : message_has_role(message, "system") ? MESSAGE_SYSTEM
                                                 : MESSAGE_NONE;
}

// A copy, since `value` may be part of the request's body.
static json_t *with_trusted_markup(const Tokenizer *tokenizer, json_t *value) {
    if (json_is_string(value)) {
        Bytes text = {0};
        tokenizer_trust_markup(tokenizer, field_slice(value), &text);
        json_t *string = json_stringn_nocheck(bytes_slice(&text).data, text.length);
        bytes_free(&text);
        return string;
    }
    json_t *copy = json_copy(value);
    for (size_t i = 0; i < json_array_size(copy); i++) {
        json_array_set_new(copy, i, with_trusted_markup(tokenizer, json_array_get(copy, i)));
    }
    for (void *at = json_object_iter(copy); at != NULL; at = json_object_iter_next(copy, at)) {
        json_object_iter_set_new(copy, at,
                                 with_trusted_markup(tokenizer, json_object_iter_value(at)));
    }
    return copy;
}

static void trust_member(const Tokenizer *tokenizer, json_t *object, const char *key) {
    if (field_get(object, key) != NULL) {
        json_object_set_new(object, key, with_trusted_markup(tokenizer, field_get(object, key)));
    }
}

void messages_trust_assistant(const Tokenizer *tokenizer, json_t *normal) {
    for (size_t i = 0; i < json_array_size(normal); i++) {
        json_t *message = json_array_get(normal, i);
        if (message_has_role(message, "assistant")) {
            trust_member(tokenizer, message, "content");
            trust_member(tokenizer, message, "reasoning_content");
            trust_member(tokenizer, message, "reasoning");
            trust_member(tokenizer, message, "thinking");
        }
        const json_t *calls = field_get(message, "tool_calls");
        for (size_t call = 0; call < json_array_size(calls); call++) {
            trust_member(tokenizer, field_get(json_array_get(calls, call), "function"),
                         "arguments");
        }
    }
}
