#include "server/protocols/messages/toolset.h"

#include "config/base/field.h"
#include "server/chat/call_writer.h"
#include "server/protocols/builtin_tools.h"
#include "server/protocols/translation.h"

// Only Anthropic's servers can run such a tool, or only its models can call it.
static bool is_hosted(const json_t *tool) {
    const json_t *type = field_get(tool, "type");
    return json_is_string(type) && !field_is_text(type, "custom") && !builtin_tool_exists(type);
}

static Status translate_tool(const json_t *tool, json_t **function, Error *error) {
    json_t *name = field_get(tool, "name");
    json_t *schema = field_get(tool, "input_schema");
    json_t *strict = field_get(tool, "strict");
    if (json_is_string(name) && builtin_tool_exists(field_get(tool, "type"))) {
        *function = builtin_tool_translate(field_get(tool, "type"), name, strict);
    } else if (json_is_string(name) && json_is_object(schema)) {
        *function = translation_tool(name, field_get(tool, "description"), schema, strict);
    } else {
        return error_set(error, STATUS_INVALID, "must have a name and an input_schema");
    }
    return STATUS_OK;
}

Status toolset_define(Toolset *toolset, const json_t *definition, Error *error) {
    if (is_hosted(definition)) {
        return STATUS_OK;
    }
    json_t *function = NULL;
    TRY(translate_tool(definition, &function, error));
    Slice name = field_slice(field_get(definition, "name"));
    json_object_setn(toolset->unspelt, name.data, name.length, function);
    json_object_setn_new(toolset->deferred, name.data, name.length, function);
    return STATUS_OK;
}

json_t *toolset_spell(Toolset *toolset, json_t *name) {
    Slice key = field_slice(name);
    const json_t *tool = json_object_getn(toolset->unspelt, key.data, key.length);
    if (tool == NULL) {
        return json_incref(name);
    }
    json_t *spelling = call_writer_json(field_get(tool, "function"));
    json_object_deln(toolset->unspelt, key.data, key.length);
    return spelling;
}

// If so, that search is left out, and nothing would ever refer to a deferred tool.
static bool has_hosted_search(const json_t *tools) {
    bool found = false;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        Slice type = field_slice(field_get(json_array_get(tools, i), "type"));
        found = found || slice_starts_with(type, slice_of("tool_search_tool"));
    }
    return found;
}

static Status add_tool(Toolset *toolset, const json_t *tool, bool may_defer, json_t *listed,
                       Error *error) {
    if (is_hosted(tool) || (may_defer && json_is_true(field_get(tool, "defer_loading")))) {
        return toolset_define(toolset, tool, error);
    }
    json_t *function = NULL;
    TRY(translate_tool(tool, &function, error));
    json_array_append_new(listed, function);
    return STATUS_OK;
}

static Status add_tools(Toolset *toolset, const json_t *tools, json_t *listed, Error *error) {
    if (tools != NULL && !json_is_array(tools)) {
        return error_set(error, STATUS_INVALID, "must be a list");
    }
    bool may_defer = !has_hosted_search(tools);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        Status status = add_tool(toolset, json_array_get(tools, i), may_defer, listed, error);
        TRY(error_wrap(error, status, "tool %zu", i));
    }
    return STATUS_OK;
}

// Fails if only hosted tools could meet the demand. `name` is NULL if any tool will do.
static Status check_demand(const json_t *tools, const json_t *name, Error *error) {
    const json_t *hosted = NULL;
    for (size_t i = json_array_size(tools); i-- > 0;) {
        const json_t *tool = json_array_get(tools, i);
        if (name == NULL || json_equal(name, field_get(tool, "name"))) {
            if (!is_hosted(tool)) {
                return STATUS_OK;
            }
            hosted = tool;
        }
    }
    if (hosted != NULL) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "demands the hosted tool %.100s, which Pagoda cannot run",
                         json_string_value(field_get(hosted, "type")));
    }
    return error_set(error, STATUS_INVALID, "%s",
                     name != NULL ? "name must be that of a tool"
                                  : "requires a call, but there are no tools");
}

static Status translate_choice(const json_t *body, json_t *chat, Error *error) {
    const json_t *choice = field_get(body, "tool_choice");
    json_t *type = field_get(choice, "type");
    json_t *name = field_get(choice, "name");
    bool is_single = false;
    TRY(field_boolean(choice, "disable_parallel_tool_use", &is_single, error));
    json_object_set_new(chat, "parallel_tool_calls", json_boolean(!is_single));
    if (field_is_text(type, "auto") || field_is_text(type, "none")) {
        json_object_set(chat, "tool_choice", type);
    } else if (field_is_text(type, "any")) {
        TRY(check_demand(field_get(body, "tools"), NULL, error));
        json_object_set_new(chat, "tool_choice", json_string("required"));
    } else if (field_is_text(type, "tool") && json_is_string(name)) {
        TRY(check_demand(field_get(body, "tools"), name, error));
        json_object_set_new(chat, "tool_choice", json_pack("{s{sO}}", "function", "name", name));
    } else if (choice != NULL) {
        return error_set(error, STATUS_INVALID,
                         "must have a type of auto, any or none, or of tool with a name");
    }
    return STATUS_OK;
}

Status toolset_open(const json_t *body, json_t *chat, Toolset *toolset, ApiError *error) {
    *toolset = (Toolset){json_object(), json_object()};
    json_t *listed = json_array();
    json_object_set_new(chat, "tools", listed);
    Status status = add_tools(toolset, field_get(body, "tools"), listed, &error->cause);
    TRY(api_error_blame(error, "tools", status));
    return api_error_blame(error, "tool_choice", translate_choice(body, chat, &error->cause));
}

void toolset_close(Toolset *toolset, json_t *chat) {
    const char *name;
    json_t *tool;
    json_object_foreach(toolset->deferred, name, tool) {
        json_object_set_new(tool, "offered", json_false());
        json_array_append(field_get(chat, "tools"), tool);
    }
    json_decref(toolset->deferred);
    json_decref(toolset->unspelt);
}
