#include "server/chat/tools.h"

#include "server/base/body.h"
#include "server/base/limits.h"
#include "server/chat/argument_types.h"
#include "server/chat/scan.h"

enum {
    MOST_TYPES = 200000, // In all the summaries. References could make them larger than the body.
};

static bool is_name(const json_t *name) {
    Slice rest = field_slice(name);
    return rest.length > 0 && rest.length <= LIMIT_TOOL_NAME_BYTES &&
           scan_take_name(&rest).length == json_string_length(name);
}

static Status check_tool(const json_t *tool, const Tools *tools, Error *error) {
    const json_t *type = field_get(tool, "type");
    const json_t *function = field_get(tool, "function");
    if (type != NULL && !field_is_text(type, "function")) {
        return error_set(error, STATUS_UNSUPPORTED, "is not of the type \"function\"");
    }
    const json_t *name = field_get(function, "name");
    if (!is_name(name)) {
        return error_set(error, STATUS_INVALID,
                         "function.name must be 1 to %d letters, digits or any of _-.:/$@",
                         LIMIT_TOOL_NAME_BYTES);
    }
    if (tools_find(tools, field_slice(name)) != NULL) {
        return error_set(error, STATUS_INVALID, "another is also named %s",
                         json_string_value(name));
    }
    const json_t *description = field_get(function, "description");
    const json_t *parameters = field_get(function, "parameters");
    const json_t *strict = field_get(function, "strict");
    // PHP and Lua write an empty object as an empty list.
    bool is_schema = json_is_object(parameters) || json_is_boolean(parameters) ||
                     (json_is_array(parameters) && json_array_size(parameters) == 0);
    const char *fault =
        description != NULL && !json_is_string(description) ? "description must be a string"
        : parameters != NULL && !is_schema                  ? "parameters must be a JSON schema"
        : strict != NULL && !json_is_boolean(strict)        ? "strict must be true or false"
                                                            : NULL;
    return fault != NULL ? error_set(error, STATUS_INVALID, "function.%s", fault) : STATUS_OK;
}

static void add_tool(const json_t *tool, Tools *tools) {
    json_t *function = json_object();
    FOR_EACH_MEMBER(key, value, field_get(tool, "function")) {
        if (!json_is_null(value)) {
            json_object_set(function, key, value);
        }
    }
    if (field_get(function, "parameters") != NULL &&
        !json_is_object(field_get(function, "parameters"))) {
        json_object_set_new(function, "parameters", json_object());
    }
    json_object_set(tools->callable, json_string_value(field_get(function, "name")), function);
    // A protocol may have described it in a message, to leave the start of the prompt as it was.
    if (!json_is_false(field_get(tool, "offered"))) {
        json_array_append_new(tools->offered,
                              json_pack("{sssO}", "type", "function", "function", function));
    }
    tools->held = tools->held || tools_is_strict(function);
    json_decref(function);
}

static Status read_list(const json_t *list, Tools *tools, Error *error) {
    if (list != NULL && (!json_is_array(list) || json_array_size(list) > LIMIT_TOOLS)) {
        return error_set(error, STATUS_INVALID, "must be a list of at most %d", LIMIT_TOOLS);
    }
    tools->callable = json_object();
    tools->offered = json_array_size(list) > 0 ? json_array() : NULL;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *tool = json_array_get(list, i);
        TRY(error_wrap(error, check_tool(tool, tools, error), "tool %zu", i));
        add_tool(tool, tools);
    }
    return STATUS_OK;
}

// Keeps only those in `chosen`, a list of {"function": {"name": ...}}.
static Status narrow(const json_t *chosen, Tools *tools, Error *error) {
    json_t *all = tools->callable;
    tools->callable = json_object();
    tools->held = true;
    Status status = STATUS_OK;
    for (size_t i = 0; i < json_array_size(chosen) && status == STATUS_OK; i++) {
        const json_t *name = field_get(field_get(json_array_get(chosen, i), "function"), "name");
        json_t *function = is_name(name) ? json_object_get(all, json_string_value(name)) : NULL;
        if (function != NULL) {
            json_object_set(tools->callable, json_string_value(name), function);
        } else {
            status = error_set(error, STATUS_INVALID, "function.name must be that of a tool");
        }
    }
    json_decref(all);
    return status;
}

static Status read_mode(const json_t *mode, Tools *tools, Error *error) {
    if (field_is_text(mode, "none")) {
        json_object_clear(tools->callable);
    } else if (field_is_text(mode, "required")) {
        tools->required = tools->held = true;
    } else if (mode != NULL && !field_is_text(mode, "auto")) {
        return error_set(error, STATUS_INVALID,
                         "must be \"none\", \"auto\", \"required\", a function or allowed_tools");
    }
    if (tools->required && json_object_size(tools->callable) == 0) {
        return error_set(error, STATUS_INVALID, "requires a call, but there are no tools");
    }
    return STATUS_OK;
}

static Status read_choice(json_t *choice, Tools *tools, Error *error) {
    const json_t *allowed = field_get(choice, "allowed_tools");
    if (json_is_array(field_get(allowed, "tools"))) {
        TRY(narrow(field_get(allowed, "tools"), tools, error));
        return read_mode(field_get(allowed, "mode"), tools, error);
    }
    if (field_get(choice, "function") == NULL) {
        return read_mode(choice, tools, error);
    }
    tools->required = true;
    tools->parallel = false;
    json_t *only = json_pack("[O]", choice);
    Status status = narrow(only, tools, error);
    json_decref(only);
    return status;
}

static bool has_type(const json_t *schema, const char *name) {
    const json_t *type = field_get(schema, "type");
    const json_t *choices = json_is_array(type) ? type : field_get(schema, "anyOf");
    bool found = field_is_text(schema, name) || field_is_text(type, name);
    for (size_t i = 0; i < json_array_size(choices); i++) {
        found = found || has_type(json_array_get(choices, i), name);
    }
    return found;
}

bool tools_is_strict(const json_t *function) {
    return json_is_true(field_get(function, "strict"));
}

static Status check_strict(const Tools *tools, Error *error) {
    FOR_EACH_MEMBER(name, function, tools->callable) {
        const json_t *parameters = field_get(function, "parameters");
        if (tools_is_strict(function) && field_get(parameters, "type") != NULL &&
            !has_type(parameters, "object")) {
            return error_set(error, STATUS_INVALID, "%s: parameters must have the type \"object\"",
                             name);
        }
    }
    return STATUS_OK;
}

Status tools_read(const json_t *body, Tools *tools, ApiError *error) {
    *tools = (Tools){.parallel = true};
    TRY(body_boolean(body, "parallel_tool_calls", &tools->parallel, error));
    TRY(api_error_blame(error, "tools", read_list(field_get(body, "tools"), tools, &error->cause)));
    Status status = read_choice(field_get(body, "tool_choice"), tools, &error->cause);
    TRY(api_error_blame(error, "tool_choice", status));
    return api_error_blame(error, "tools", check_strict(tools, &error->cause));
}

void tools_free(Tools *tools) {
    json_decref(tools->offered);
    json_decref(tools->callable);
    *tools = (Tools){0};
}

static json_t *summarise_function(const json_t *function, int64_t *budget) {
    json_t *types = argument_types_summarise(field_get(function, "parameters"), budget);
    json_object_set_new(types, "strict", json_boolean(tools_is_strict(function)));
    return types;
}

void tools_summarise(Tools *tools) {
    json_decref(tools->offered);
    tools->offered = NULL;
    int64_t budget = MOST_TYPES;
    FOR_EACH_MEMBER(name, function, tools->callable) {
        json_object_set_new(tools->callable, name, summarise_function(function, &budget));
    }
}

const json_t *tools_find(const Tools *tools, Slice name) {
    return json_object_getn(tools->callable, name.data, name.length);
}
