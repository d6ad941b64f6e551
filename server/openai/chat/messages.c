#include "server/openai/chat/messages.h"

#include <inttypes.h>

#include "config/base/memory.h"
#include "server/openai/body.h"
#include "server/openai/chat/content.h"

typedef struct {
    const Dialect *dialect;
    BodyCounts parsed; // Of all calls' arguments, which are JSON inside the body's strings.
    size_t *call_count;
} History;

// The role that templates know, or NULL.
static const char *role_of(const json_t *message) {
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    const json_t *role = field_get(message, "role");
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        if (body_is_text(role, roles[i])) {
            return roles[i];
        }
    }
    return body_is_text(role, "developer") ? "system" : NULL;
}

static bool has_role(const json_t *message, const char *role) {
    return body_is_text(field_get(message, "role"), role);
}

static Status add_content(const json_t *message, json_t *normal, Error *error) {
    json_t *content = field_get(message, "content");
    bool may_be_silent = has_role(message, "assistant") || has_role(message, "tool");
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

// A call and its result get the same id, however far apart they are.
static void add_id(const History *history, json_t *normal, const char *key, json_t *id) {
    if (!json_is_string(id)) {
        return;
    }
    Slice text = field_slice(id);
    if (history->dialect->calls->id_style != CALL_ID_NINE || text.length == 9) {
        json_object_set(normal, key, id);
        return;
    }
    uint64_t hash = 0xCBF29CE484222325u; // FNV-1a.
    for (size_t i = 0; i < text.length; i++) {
        hash = (hash ^ (uint8_t)text.data[i]) * 0x100000001B3u;
    }
    json_object_set_new(normal, key, json_sprintf("%09" PRIx64, hash >> 28));
}

// Text that is no object, as of a call that was cut off, is shown to the model inside one.
static Status parse_arguments(History *history, json_t *given, json_t **arguments, Error *error) {
    if (json_is_object(given)) {
        *arguments = json_incref(given);
        return STATUS_OK;
    }
    if (given != NULL && !json_is_string(given)) {
        return error_set(error, STATUS_INVALID, "function.arguments must be a string");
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
    add_id(history, normal, "id", field_get(call, "id"));
    json_object_set_new(normal, "type", json_string("function"));
    json_object_set_new(normal, "function",
                        json_pack("{sOso}", "name", name, "arguments", arguments));
    json_array_append_new(calls, normal);
    ++*history->call_count;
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

static Status normalise_message(History *history, const json_t *message, json_t *normal,
                                Error *error) {
    const char *role = role_of(message);
    if (role == NULL) {
        return error_set(error, STATUS_INVALID,
                         "role must be system, developer, user, assistant or tool");
    }
    if (field_get(message, "function_call") != NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "function_call is replaced by tool_calls");
    }
    json_object_set_new(normal, "role", json_string(role));
    TRY(add_content(message, normal, error));
    if (json_is_string(field_get(message, "name"))) {
        json_object_set(normal, "name", field_get(message, "name"));
    }
    add_id(history, normal, "tool_call_id", field_get(message, "tool_call_id"));
    json_t *reasoning = field_get(message, "reasoning_content");
    reasoning = json_is_string(reasoning) ? reasoning : field_get(message, "reasoning");
    if (json_is_string(reasoning)) {
        json_object_set(normal, "reasoning_content", reasoning);
        json_object_set(normal, "reasoning", reasoning);
    }
    return has_role(message, "assistant")
               ? add_calls(history, field_get(message, "tool_calls"), normal, error)
               : STATUS_OK;
}

static Slice id_of(const json_t *object, const char *key) {
    return field_slice(field_get(object, key));
}

// Appends a message for each call of `messages[first]`, each followed by its result. Returns the
// index of the message after those results.
static size_t separate_calls(const json_t *messages, size_t first, json_t *separated) {
    const json_t *calls = field_get(json_array_get(messages, first), "tool_calls");
    json_t *results = json_object(); // By id.
    size_t end = first + 1;
    for (json_t *result; has_role(result = json_array_get(messages, end), "tool"); end++) {
        Slice id = id_of(result, "tool_call_id");
        json_object_setn(results, id.data, id.length, result);
    }
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *message = i == 0 ? json_copy(json_array_get(messages, first))
                                 : json_pack("{ssss}", "role", "assistant", "content", "");
        json_object_set_new(message, "tool_calls", json_pack("[O]", json_array_get(calls, i)));
        json_array_append_new(separated, message);
        Slice id = id_of(json_array_get(calls, i), "id");
        json_t *result = json_object_getn(results, id.data, id.length);
        if (result != NULL) {
            json_array_append(separated, result);
            json_object_deln(results, id.data, id.length);
            json_object_set_new(result, "placed", json_true());
        }
    }
    for (size_t i = first + 1; i < end; i++) {
        json_t *result = json_array_get(messages, i);
        if (json_object_del(result, "placed") != 0) {
            json_array_append(separated, result);
        }
    }
    json_decref(results);
    return end;
}

static void separate_all_calls(json_t *normal) {
    json_t *messages = json_copy(normal);
    json_array_clear(normal);
    for (size_t i = 0; i < json_array_size(messages);) {
        if (json_array_size(field_get(json_array_get(messages, i), "tool_calls")) > 1) {
            i = separate_calls(messages, i, normal);
        } else {
            json_array_append(normal, json_array_get(messages, i++));
        }
    }
    json_decref(messages);
}

// As of a reply that was cut off in its reasoning.
static bool is_silent(const json_t *message) {
    return has_role(message, "assistant") && field_get(message, "tool_calls") == NULL &&
           json_string_length(field_get(message, "content")) == 0;
}

static bool must_join(const Dialect *dialect, const json_t *message, const json_t *next) {
    return (dialect->one_system_message && has_role(message, "system") &&
            has_role(next, "system")) ||
           (dialect->one_user_message && has_role(message, "user") && has_role(next, "user"));
}

// The last one stays, since it may be there to be continued.
static void drop_silences(json_t *normal) {
    json_t *messages = json_copy(normal);
    json_array_clear(normal);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        if (i + 1 == json_array_size(messages) || !is_silent(json_array_get(messages, i))) {
            json_array_append(normal, json_array_get(messages, i));
        }
    }
    json_decref(messages);
}

static void join_neighbours(const Dialect *dialect, json_t *normal) {
    json_t *messages = json_copy(normal);
    json_array_clear(normal);
    for (size_t i = 0; i < json_array_size(messages);) {
        json_t *first = json_array_get(messages, i);
        Bytes text = {0};
        do {
            Slice piece = field_slice(field_get(json_array_get(messages, i++), "content"));
            bytes_append(&text, "\n\n", text.length > 0 && piece.length > 0 ? 2 : 0);
            bytes_append(&text, piece.data, piece.length);
        } while (must_join(dialect, first, json_array_get(messages, i)));
        content_set(first, bytes_slice(&text));
        json_array_append(normal, first);
        bytes_free(&text);
    }
    json_decref(messages);
}

Status messages_normalise(const json_t *messages, const Dialect *dialect, json_t *normal,
                          size_t *call_count, Error *error) {
    if (json_array_size(messages) == 0) {
        return error_set(error, STATUS_INVALID, "must be a list of at least one message");
    }
    History history = {.dialect = dialect, .call_count = call_count};
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_object();
        json_array_append_new(normal, message);
        Status status = normalise_message(&history, json_array_get(messages, i), message, error);
        TRY(error_wrap(error, status, "message %zu", i));
    }
    if (dialect->one_call_a_message) {
        separate_all_calls(normal);
    }
    if (dialect->refuses_silence) {
        drop_silences(normal);
    }
    if (dialect->one_system_message || dialect->one_user_message) {
        join_neighbours(dialect, normal);
    }
    return STATUS_OK;
}
