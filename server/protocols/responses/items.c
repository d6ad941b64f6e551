#include "server/protocols/responses/items.h"

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/words.h"
#include "server/base/body.h"
#include "server/chat/call_writer.h"
#include "server/protocols/translation.h"

typedef struct {
    json_t *chat;
    json_t *messages;
    Toolbox *toolbox;
    bool has_begun; // Someone other than the system has spoken.
    // The assistant's reasoning, text and calls are items of their own, and one message together.
    json_t *turn; // That message, while more may join it.
    Bytes reasoning;
} ItemReader;

typedef struct ItemForm ItemForm;

struct ItemForm {
    const char *type;
    Status (*read)(ItemReader *reader, const ItemForm *form, const json_t *item, Error *error);
    const char *key;      // Of the member that has a call's arguments, or a result.
    const char *function; // For the call of a tool that has no name.
};

// Content.

static Status add_part(const json_t *part, json_t *parts, Error *error) {
    Slice type = field_slice(field_get(part, "type"));
    if (words_have("input_image", type)) {
        json_t *url = field_get(part, "image_url");
        if (!json_is_string(url)) {
            return error_set(error, STATUS_INVALID, "a picture must have an image_url");
        }
        json_array_append_new(parts, translation_image_part(url));
        return STATUS_OK;
    }
    // What Codex passes between its agents as `encrypted_content` is as the model wrote it.
    bool is_own_key = words_have("refusal encrypted_content", type);
    if (!is_own_key && !words_have("input_text output_text text", type)) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "the type \"%.64s\" is not supported, only text and pictures",
                         type.length > 0 ? type.data : "");
    }
    json_t *text = field_get(part, is_own_key ? type.data : "text");
    if (!json_is_string(text)) {
        return error_set(error, STATUS_INVALID, "has no text");
    }
    json_array_append_new(parts, translation_text_part(text));
    return STATUS_OK;
}

static Status add_content(const json_t *item, const char *key, json_t *message, Error *error) {
    json_t *content = field_get(item, key);
    json_t *parts = field_get(message, "content");
    if (json_is_string(content)) {
        json_array_append_new(parts, translation_text_part(content));
    } else if (!json_is_array(content)) {
        return error_set(error, STATUS_INVALID, "%s must be text or a list of parts", key);
    }
    for (size_t i = 0; i < json_array_size(content); i++) {
        TRY(error_wrap(error, add_part(json_array_get(content, i), parts, error), "part %zu", i));
    }
    return STATUS_OK;
}

static void add_text(json_t *message, Slice text) {
    json_t *string = json_stringn_nocheck(text.data, text.length);
    json_array_append_new(field_get(message, "content"), translation_text_part(string));
    json_decref(string);
}

// Messages.

static void end_turn(ItemReader *reader) {
    if (reader->reasoning.length > 0) {
        json_object_set_new(reader->turn, "reasoning_content",
                            json_stringn_nocheck(reader->reasoning.data, reader->reasoning.length));
    }
    bytes_free(&reader->reasoning);
    reader->turn = NULL;
}

static json_t *add_message(ItemReader *reader, const char *role) {
    end_turn(reader);
    json_t *message = json_pack("{ss s[]}", "role", role, "content");
    json_array_append_new(reader->messages, message);
    reader->has_begun = reader->has_begun || !words_have("system developer", slice_of(role));
    return message;
}

// An answer ends a turn, unless a call follows it. Nothing may part calls from their results.
static json_t *join_turn(ItemReader *reader, bool is_call) {
    bool has_answered = json_array_size(field_get(reader->turn, "content")) > 0 &&
                        json_array_size(field_get(reader->turn, "tool_calls")) == 0;
    if (reader->turn == NULL || (has_answered && !is_call)) {
        json_t *turn = add_message(reader, "assistant");
        json_object_set_new(turn, "tool_calls", json_array());
        reader->turn = turn;
    }
    return reader->turn;
}

static Status read_message(ItemReader *reader, const ItemForm *form, const json_t *item,
                           Error *error) {
    const json_t *role = field_get(item, "role");
    if (field_is_text(role, "assistant")) {
        return add_content(item, form->key, join_turn(reader, false), error);
    }
    if (!words_have("system developer user", field_slice(role))) {
        return error_set(error, STATUS_INVALID,
                         "role must be system, developer, user or assistant");
    }
    return add_content(item, form->key, add_message(reader, json_string_value(role)), error);
}

static Status read_agent_message(ItemReader *reader, const ItemForm *form, const json_t *item,
                                 Error *error) {
    return add_content(item, form->key, add_message(reader, "user"), error);
}

// One that holds only another server's `encrypted_content` adds nothing.
static Status read_reasoning(ItemReader *reader, const ItemForm *form, const json_t *item,
                             Error *error) {
    const json_t *parts = field_get(item, form->key);
    parts = json_array_size(parts) > 0 ? parts : field_get(item, "summary");
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *text = field_get(json_array_get(parts, i), "text");
        if (!json_is_string(text)) {
            return error_set(error, STATUS_INVALID, "part %zu: has no text", i);
        }
        join_turn(reader, false);
        bytes_append(&reader->reasoning, "\n", reader->reasoning.length > 0);
        bytes_append(&reader->reasoning, json_string_value(text), json_string_length(text));
    }
    return STATUS_OK;
}

// Calls and results.

static Status read_call(ItemReader *reader, const ItemForm *form, const json_t *item,
                        Error *error) {
    if (form->function == NULL && !json_is_string(field_get(item, "name"))) {
        return error_set(error, STATUS_INVALID, "name must be a string");
    }
    json_t *name = form->function != NULL ? json_string(form->function)
                                          : toolbox_function_name(field_get(item, "namespace"),
                                                                  field_get(item, "name"));
    json_t *given = field_get(item, form->key);
    json_t *arguments = field_is_text(field_get(item, "type"), "custom_tool_call")
                            ? json_pack("{sO*}", "input", given)
                            : json_incref(given);
    json_array_append_new(field_get(join_turn(reader, true), "tool_calls"),
                          translation_call(field_get(item, "call_id"), name, arguments));
    json_decref(arguments);
    json_decref(name);
    return STATUS_OK;
}

static json_t *add_result(ItemReader *reader, const json_t *item) {
    json_t *message = add_message(reader, "tool");
    // The output of local_shell has only an `id`, which is its call's.
    json_object_set(message, "tool_call_id", field_get(item, body_either(item, "call_id", "id")));
    return message;
}

static Status read_result(ItemReader *reader, const ItemForm *form, const json_t *item,
                          Error *error) {
    return add_content(item, form->key, add_result(reader, item), error);
}

// For a result that is a record of its tool's own kind, or absent.
static Status read_record(ItemReader *reader, const ItemForm *form, const json_t *item,
                          Error *error) {
    const json_t *record = field_get(item, form->key);
    json_t *message = add_result(reader, item);
    if (field_is_text(field_get(item, "status"), "failed")) {
        add_text(message, slice_of(TRANSLATION_FAILURE));
    }
    if (!json_is_array(record) && !json_is_object(record)) {
        return record != NULL ? add_content(item, form->key, message, error) : STATUS_OK;
    }
    json_t *text = call_writer_json(record);
    add_text(message, field_slice(text));
    json_decref(text);
    return STATUS_OK;
}

static Status describe_tools(ItemReader *reader, const json_t *tools, json_t *message,
                             Error *error) {
    Bytes text = {0};
    Status status = toolbox_add_late(reader->toolbox, tools, &text, error);
    add_text(message, bytes_slice(&text));
    bytes_free(&text);
    return status;
}

static Status read_found_tools(ItemReader *reader, const ItemForm *form, const json_t *item,
                               Error *error) {
    return describe_tools(reader, field_get(item, form->key), add_result(reader, item), error);
}

// A model learns how to write calls from the template's text for its first tools.
static Status read_more_tools(ItemReader *reader, const ItemForm *form, const json_t *item,
                              Error *error) {
    const json_t *tools = field_get(item, form->key);
    return reader->has_begun && json_array_size(reader->toolbox->functions) > 0
               ? describe_tools(reader, tools, add_message(reader, "system"), error)
               : toolbox_add(reader->toolbox, tools, error);
}

static Status read_configuration(ItemReader *reader, const ItemForm *form, const json_t *item,
                                 Error *error) {
    if (field_get(item, "tools") != NULL || field_get(item, "text") != NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "%s may set only reasoning", form->type);
    }
    json_object_set(reader->chat, "reasoning_effort",
                    field_get(field_get(item, form->key), "effort"));
    return STATUS_OK;
}

static const ItemForm forms[] = {
    {"message", read_message, .key = "content"},
    {"agent_message", read_agent_message, .key = "content"},
    {"reasoning", read_reasoning, .key = "content"},
    {"function_call", read_call, .key = "arguments"},
    {"function_call_output", read_result, .key = "output"},
    {"custom_tool_call", read_call, .key = "input"},
    {"custom_tool_call_output", read_result, .key = "output"},
    {"tool_search_call", read_call, "arguments", "tool_search"},
    {"tool_search_output", read_found_tools, .key = "tools"},
    {"local_shell_call", read_call, "action", "local_shell"},
    {"local_shell_call_output", read_record, .key = "output"},
    {"shell_call", read_call, "action", "shell"},
    {"shell_call_output", read_record, .key = "output"},
    {"apply_patch_call", read_call, "operation", "apply_patch"},
    {"apply_patch_call_output", read_record, .key = "output"},
    {"additional_tools", read_more_tools, .key = "tools"},
    {"configuration_update", read_configuration, .key = "reasoning"},
};

// What another server's hosted tools did. The assistant's next words have the outcome.
static const char hosted_types[] =
    "web_search_call file_search_call code_interpreter_call image_generation_call mcp_call "
    "mcp_list_tools mcp_approval_request mcp_approval_response";

static Status read_item(ItemReader *reader, const json_t *item, Error *error) {
    const json_t *type = field_get(item, "type");
    if (!json_is_object(item) || (type != NULL && !json_is_string(type))) {
        return error_set(error, STATUS_INVALID, "must be an object with a type or a role");
    }
    for (const ItemForm *form = forms; form < forms + COUNT_OF(forms); form++) {
        if (type == NULL || field_is_text(type, form->type)) {
            return form->read(reader, form, item, error);
        }
    }
    return words_have(hosted_types, field_slice(type))
               ? STATUS_OK
               : error_set(error, STATUS_UNSUPPORTED, "the type \"%.64s\" is not supported",
                           json_string_value(type));
}

static Status read_list(ItemReader *reader, const json_t *items, const char *noun, Error *error) {
    for (size_t i = 0; i < json_array_size(items); i++) {
        TRY(error_wrap(error, read_item(reader, json_array_get(items, i), error), "%s %zu", noun,
                       i));
    }
    return STATUS_OK;
}

Status items_translate(const json_t *earlier, const json_t *own, Toolbox *toolbox, json_t *chat,
                       Error *error) {
    ItemReader reader = {chat, field_get(chat, "messages"), .toolbox = toolbox};
    Status status = read_list(&reader, earlier, "stored item", error);
    status = status == STATUS_OK ? read_list(&reader, own, "item", error) : status;
    end_turn(&reader);
    return status;
}
