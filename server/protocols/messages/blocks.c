#include "server/protocols/messages/blocks.h"

#include <fnmatch.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/words.h"
#include "server/chat/messages.h"
#include "server/protocols/translation.h"

// Claude Code's. It may differ from one request to the next, and so would spoil the cached prefix.
#define BILLING_HEADER "x-anthropic-billing-header:"

// Where blocks go.
typedef struct {
    Toolset *toolset;
    json_t *messages;
    const char *place; // A role, or the type of the block that holds them.
    json_t *parts;     // Of the message in hand.
    json_t *calls;     // The rest are the assistant's.
    Bytes *reasoning;
} BlockSink;

typedef Status BlockReader(BlockSink sink, const json_t *block, Error *error);

static BlockReader read_content;

static Status need_string(const json_t *object, const char *name, json_t **value, Error *error) {
    *value = field_get(object, name);
    return json_is_string(*value) ? STATUS_OK
                                  : error_set(error, STATUS_INVALID, "%s must be a string", name);
}

// Does nothing for what is no text.
static void add_text(BlockSink sink, json_t *text) {
    if (json_string_length(text) > 0) {
        json_array_append_new(sink.parts, translation_text_part(text));
    }
}

static void add_new_text(BlockSink sink, json_t *text) {
    add_text(sink, text);
    json_decref(text);
}

// Blocks.

static Status read_text(BlockSink sink, const json_t *block, Error *error) {
    json_t *text;
    TRY(need_string(block, "text", &text, error));
    add_text(sink, text);
    return STATUS_OK;
}

// A picture's format is told from its bytes, so its media_type is not needed.
static Status read_image(BlockSink sink, const json_t *block, Error *error) {
    const json_t *source = field_get(block, "source");
    json_t *url = json_incref(field_get(source, "url"));
    const json_t *data = field_get(source, "data");
    if (json_is_string(data)) {
        json_decref(url);
        url = json_pack("s+%", "data:;base64,", json_string_value(data), json_string_length(data));
    }
    bool has_url = json_is_string(url);
    if (has_url) {
        json_array_append_new(sink.parts, translation_image_part(url));
    }
    json_decref(url);
    return has_url ? STATUS_OK : error_set(error, STATUS_INVALID, "source must have base64 data");
}

// Also reads a search result, whose source is its address.
static Status read_document(BlockSink sink, const json_t *block, Error *error) {
    json_t *source = field_get(block, "source");
    const json_t *type = field_get(source, "type");
    if (json_is_true(field_get(field_get(block, "citations"), "enabled"))) {
        return error_set(error, STATUS_UNSUPPORTED, "citations are not supported");
    }
    add_text(sink, field_get(block, "title"));
    add_text(sink, field_get(block, "context"));
    sink.place = "document";
    if (json_is_string(source)) {
        add_text(sink, source);
        return read_content(sink, field_get(block, "content"), error);
    }
    if (field_is_text(type, "text") || field_is_text(type, "content")) {
        const char *name = field_is_text(type, "text") ? "data" : "content";
        return read_content(sink, field_get(source, name), error);
    }
    return error_set(error, STATUS_UNSUPPORTED,
                     "source must be of the type text or content: PDF files are not supported");
}

static Status read_thinking(BlockSink sink, const json_t *block, Error *error) {
    json_t *thinking;
    TRY(need_string(block, "thinking", &thinking, error));
    bytes_append(sink.reasoning, "\n", sink.reasoning->length > 0);
    bytes_append(sink.reasoning, json_string_value(thinking), json_string_length(thinking));
    return STATUS_OK;
}

static Status read_tool_use(BlockSink sink, const json_t *block, Error *error) {
    json_t *id;
    json_t *name;
    json_t *input = field_get(block, "input");
    TRY(need_string(block, "id", &id, error));
    TRY(need_string(block, "name", &name, error));
    if (!json_is_object(input)) {
        return error_set(error, STATUS_INVALID, "input must be an object");
    }
    json_array_append_new(sink.calls, translation_call(id, name, input));
    return STATUS_OK;
}

// It is a message of its own, ahead of whatever else the user says with it.
static Status read_tool_result(BlockSink sink, const json_t *block, Error *error) {
    json_t *id;
    TRY(need_string(block, "tool_use_id", &id, error));
    sink.place = "tool_result";
    sink.parts = json_array();
    json_array_append_new(sink.messages, json_pack("{ss sO so}", "role", "tool", "tool_call_id", id,
                                                   "content", sink.parts));
    if (json_is_true(field_get(block, "is_error")) ||
        field_is_text(field_get(block, "status"), "failed")) {
        add_new_text(sink, json_string(TRANSLATION_FAILURE));
    }
    const json_t *content = field_get(block, "content");
    return content != NULL ? read_content(sink, content, error) : STATUS_OK;
}

static Status read_tool_reference(BlockSink sink, const json_t *block, Error *error) {
    json_t *name;
    TRY(need_string(block, "tool_name", &name, error));
    add_new_text(sink, toolset_spell(sink.toolset, name));
    return STATUS_OK;
}

static Status read_tool_addition(BlockSink sink, const json_t *block, Error *error) {
    const json_t *tool = field_get(block, "tool");
    const json_t *definition = field_get(tool, "definition");
    json_t *name;
    TRY(need_string(definition != NULL ? definition : tool, "name", &name, error));
    if (definition != NULL) {
        TRY(toolset_define(sink.toolset, definition, error));
    }
    add_new_text(sink, json_string("This tool is available from here on:"));
    add_new_text(sink, toolset_spell(sink.toolset, name));
    return STATUS_OK;
}

static Status read_tool_removal(BlockSink sink, const json_t *block, Error *error) {
    json_t *name;
    TRY(need_string(field_get(block, "tool"), "name", &name, error));
    add_new_text(sink, json_string("This tool is not available from here on:"));
    add_text(sink, name);
    return STATUS_OK;
}

static const struct {
    const char *type;   // A pattern, as of file names.
    const char *places; // Where it may stand.
    BlockReader *read;  // NULL if it is left out, as only Anthropic's servers can make sense of it.
} block_types[] = {
    {"text", "system user assistant tool_result document", read_text},
    {"image", "user tool_result document", read_image},
    {"document", "user tool_result", read_document},
    {"search_result", "user tool_result", read_document},
    {"thinking", "assistant", read_thinking},
    {"tool_use", "assistant", read_tool_use},
    {"tool_result", "user", read_tool_result},
    {"tool_reference", "tool_result", read_tool_reference},
    {"tool_addition", "system", read_tool_addition},
    {"tool_removal", "system", read_tool_removal},
    {"redacted_thinking", "assistant", NULL},
    {"*_tool_use", "assistant", NULL},
    {"*_tool_result", "assistant", NULL},
};

static Status read_block(BlockSink sink, const json_t *block, Error *error) {
    json_t *type;
    TRY(need_string(block, "type", &type, error));
    for (size_t i = 0; i < COUNT_OF(block_types); i++) {
        if (fnmatch(block_types[i].type, json_string_value(type), 0) == 0 &&
            words_have(block_types[i].places, slice_of(sink.place))) {
            return block_types[i].read != NULL ? block_types[i].read(sink, block, error)
                                               : STATUS_OK;
        }
    }
    return error_set(error, STATUS_UNSUPPORTED, "the type \"%.64s\" is not supported in %s content",
                     json_string_value(type), sink.place);
}

static Status read_content(BlockSink sink, const json_t *content, Error *error) {
    if (!json_is_string(content) && !json_is_array(content)) {
        return error_set(error, STATUS_INVALID, "content must be text or a list of blocks");
    }
    add_text(sink, (json_t *)content);
    for (size_t i = 0; i < json_array_size(content); i++) {
        TRY(error_wrap(error, read_block(sink, json_array_get(content, i), error), "block %zu", i));
    }
    return STATUS_OK;
}

// Messages.

// The header is a line, in a block of its own or at the head of the first.
static void drop_billing_header(json_t *parts) {
    Slice text = field_slice(field_get(json_array_get(parts, 0), "text"));
    if (!slice_starts_with(text, slice_of(BILLING_HEADER))) {
        return;
    }
    const char *end = text.data + text.length;
    const char *rest = memchr(text.data, '\n', text.length);
    if (rest == NULL || ++rest == end) {
        json_array_remove(parts, 0);
    } else {
        json_object_set_new(json_array_get(parts, 0), "text", json_stringn(rest, end - rest));
    }
}

static Status add_system(BlockSink sink, const json_t *content, Error *error) {
    json_t *message = json_pack("{ss s[]}", "role", "system", "content");
    sink.place = "system";
    sink.parts = field_get(message, "content");
    Status status = content != NULL ? read_content(sink, content, error) : STATUS_OK;
    drop_billing_header(sink.parts);
    if (json_array_size(sink.parts) > 0) {
        json_array_append(sink.messages, message);
    }
    json_decref(message);
    return status;
}

static Status add_user(BlockSink sink, const json_t *content, Error *error) {
    json_t *message = json_pack("{ss s[]}", "role", "user", "content");
    size_t count = json_array_size(sink.messages);
    sink.place = "user";
    sink.parts = field_get(message, "content");
    Status status = read_content(sink, content, error);
    bool has_results = json_array_size(sink.messages) > count;
    if (json_array_size(sink.parts) > 0 || !has_results) {
        json_array_append(sink.messages, message);
    }
    json_decref(message);
    return status;
}

// Neighbouring messages of the assistant's are one turn. Leaves `*index` at the last of them.
static Status add_assistant(BlockSink sink, const json_t *given, size_t *index, Error *error) {
    json_t *message = json_pack("{ss s[] s[]}", "role", "assistant", "content", "tool_calls");
    json_array_append_new(sink.messages, message);
    Bytes reasoning = {0};
    sink.place = "assistant";
    sink.parts = field_get(message, "content");
    sink.calls = field_get(message, "tool_calls");
    sink.reasoning = &reasoning;
    Status status = read_content(sink, field_get(json_array_get(given, *index), "content"), error);
    while (status == STATUS_OK &&
           message_has_role(json_array_get(given, *index + 1), "assistant")) {
        status = read_content(sink, field_get(json_array_get(given, ++*index), "content"), error);
    }
    if (reasoning.length > 0) {
        json_object_set_new(message, "reasoning", json_stringn(reasoning.data, reasoning.length));
    }
    bytes_free(&reasoning);
    return status;
}

static Status add_messages(BlockSink sink, const json_t *given, Error *error) {
    size_t count = json_array_size(given);
    if (count == 0) {
        return error_set(error, STATUS_INVALID, "must be a list of at least one message");
    }
    size_t last_user = count - 1;
    while (last_user > 0 && !message_has_role(json_array_get(given, last_user), "user")) {
        last_user--;
    }
    for (size_t i = 0; i < count; i++) {
        const json_t *message = json_array_get(given, i);
        const json_t *content = field_get(message, "content");
        bool is_cleared =
            i < last_user && field_is_text(field_get(message, "clear_at"), "next_user_message");
        Status status =
            message_has_role(message, "user")        ? add_user(sink, content, error)
            : message_has_role(message, "assistant") ? add_assistant(sink, given, &i, error)
            : message_has_role(message, "system")
                ? add_system(sink, is_cleared ? NULL : content, error)
                : error_set(error, STATUS_INVALID, "role must be user, assistant or system");
        TRY(error_wrap(error, status, "message %zu", i));
    }
    return STATUS_OK;
}

// A prefill with no text asks for a new turn. One with calls cannot be carried on.
static void continue_prefill(json_t *messages, json_t *chat) {
    size_t last = json_array_size(messages) - 1;
    const json_t *message = json_array_get(messages, last);
    if (!message_has_role(message, "assistant") ||
        json_array_size(field_get(message, "tool_calls")) > 0) {
        return;
    }
    if (json_array_size(field_get(message, "content")) > 0) {
        json_object_set_new(chat, "continue_final_message", json_true());
    } else {
        json_array_remove(messages, last);
    }
}

Status blocks_translate(const json_t *body, Toolset *toolset, json_t *chat, ApiError *error) {
    BlockSink sink = {toolset, .messages = json_array()};
    json_object_set_new(chat, "messages", sink.messages);
    Status status = add_system(sink, field_get(body, "system"), &error->cause);
    TRY(api_error_blame(error, "system", status));
    status = add_messages(sink, field_get(body, "messages"), &error->cause);
    TRY(api_error_blame(error, "messages", status));
    continue_prefill(sink.messages, chat);
    return STATUS_OK;
}
