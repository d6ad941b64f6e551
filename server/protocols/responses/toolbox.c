#include "server/protocols/responses/toolbox.h"

#include "config/base/field.h"
#include "config/base/words.h"
#include "server/base/limits.h"
#include "server/chat/call_writer.h"
#include "server/chat/scan.h"
#include "server/protocols/builtin_tools.h"
#include "server/protocols/translation.h"

#define BUILTIN_TYPES "shell local_shell apply_patch"
// Of the tools whose type is their name.
#define NAMELESS_TYPES "tool_search " BUILTIN_TYPES

Toolbox toolbox_create(void) {
    return (Toolbox){json_array(), json_object()};
}

void toolbox_free(Toolbox *toolbox) {
    json_decref(toolbox->functions);
    json_decref(toolbox->origins);
}

static bool has_type(const json_t *tool, const char *types) {
    return words_have(types, field_slice(field_get(tool, "type")));
}

bool toolbox_is_hosted(const json_t *tool) {
    if (has_type(tool, "tool_search")) {
        return !field_is_text(field_get(tool, "execution"), "client");
    }
    const json_t *environment = field_get(tool, "environment");
    if (has_type(tool, "shell") && environment != NULL) {
        return !has_type(environment, "local");
    }
    return json_is_string(field_get(tool, "type")) &&
           !has_type(tool, "function custom namespace " BUILTIN_TYPES);
}

// Takes `text`.
static json_t *string_of(Bytes *text) {
    json_t *string = json_stringn_nocheck(bytes_slice(text).data, text->length);
    bytes_free(text);
    return string;
}

static void append_string(Bytes *text, const json_t *string) {
    bytes_append(text, field_slice(string).data, json_string_length(string));
}

// "functions" is the namespace of tools that have none. Some of Codex's end in the separator.
json_t *toolbox_function_name(const json_t *space, const json_t *name) {
    Bytes text = {0};
    if (json_string_length(space) > 0 && !field_is_text(space, "functions")) {
        append_string(&text, space);
        bytes_format(&text, "%s", scan_ends_with(field_slice(space), "__") ? "" : "__");
    }
    append_string(&text, name);
    return string_of(&text);
}

// Tools.

static void append_paragraph(Bytes *text, const char *heading, const json_t *string) {
    if (json_string_length(string) > 0) {
        bytes_format(text, "%s%s", text->length > 0 ? "\n\n" : "", heading);
        append_string(text, string);
    }
}

// `preface` may be NULL.
static json_t *describe(const json_t *preface, const json_t *tool) {
    json_t *own = field_get(tool, "description");
    const json_t *grammar = field_get(field_get(tool, "format"), "definition");
    if ((preface == NULL && grammar == NULL) || (own != NULL && !json_is_string(own))) {
        return json_incref(own);
    }
    Bytes text = {0};
    append_paragraph(&text, "", preface);
    append_paragraph(&text, "", own);
    append_paragraph(&text, "The string `input` must match this grammar:\n", grammar);
    return string_of(&text);
}

static json_t *custom_function(json_t *name, json_t *description, const json_t *format) {
    json_t *pattern = NULL;
    if (field_is_text(field_get(format, "syntax"), "regex")) {
        Bytes text = {0};
        bytes_format(&text, "^(?:");
        append_string(&text, field_get(format, "definition"));
        bytes_format(&text, ")$");
        pattern = string_of(&text);
    }
    json_t *strict = pattern != NULL ? json_true() : NULL;
    json_t *parameters =
        json_pack("{ss s{s{ss so*}} s[s]}", "type", "object", "properties", "input", "type",
                  "string", "pattern", pattern, "required", "input");
    json_t *function = translation_tool(name, description, parameters, strict);
    json_decref(parameters);
    return function;
}

// It is strict, since its arguments become an object that the client has a type for.
static json_t *builtin_function(json_t *name, const json_t *tool) {
    json_t *builtin = builtin_tool_translate(field_get(tool, "type"), name, json_true());
    const json_t *skills = field_get(field_get(tool, "environment"), "skills");
    if (json_array_size(skills) > 0) {
        json_t *function = field_get(builtin, "function");
        json_t *list = call_writer_json(skills);
        Bytes text = {0};
        append_paragraph(&text, "", field_get(function, "description"));
        append_paragraph(&text, "Before you use a skill, read SKILL.md in its path:\n", list);
        json_object_set_new(function, "description", string_of(&text));
        json_decref(list);
    }
    return builtin;
}

static bool is_short_string(const json_t *name) {
    return json_string_length(name) > 0 && json_string_length(name) <= LIMIT_TOOL_NAME_BYTES;
}

static Status check_room(const Toolbox *toolbox, Error *error) {
    return json_array_size(toolbox->functions) < LIMIT_TOOLS
               ? STATUS_OK
               : error_set(error, STATUS_INVALID, "there may be only %d tools", LIMIT_TOOLS);
}

static Status add_tool(Toolbox *toolbox, json_t *space, const json_t *preface, const json_t *tool,
                       Error *error) {
    json_t *type = field_get(tool, "type");
    json_t *own_name = has_type(tool, NAMELESS_TYPES) ? type : field_get(tool, "name");
    if (!has_type(tool, "function custom " NAMELESS_TYPES)) {
        return error_set(error, STATUS_INVALID, "must have a type, such as \"function\"");
    }
    if (!is_short_string(own_name) || (space != NULL && !is_short_string(space))) {
        return error_set(error, STATUS_INVALID, "name must be a string of 1 to %d bytes",
                         LIMIT_TOOL_NAME_BYTES);
    }
    TRY(check_room(toolbox, error));
    json_t *name = toolbox_function_name(space, own_name);
    json_t *description = describe(preface, tool);
    json_t *function = has_type(tool, BUILTIN_TYPES) ? builtin_function(name, tool)
                       : has_type(tool, "custom")
                           ? custom_function(name, description, field_get(tool, "format"))
                           : translation_tool(name, description, field_get(tool, "parameters"),
                                              field_get(tool, "strict"));
    json_array_append_new(toolbox->functions, function);
    json_object_setn_new(
        toolbox->origins, json_string_value(name), json_string_length(name),
        json_pack("{sO sO sO*}", "type", type, "name", own_name, "namespace", space));
    json_decref(description);
    json_decref(name);
    return STATUS_OK;
}

// `within` is a namespace, or NULL. Its description goes before its first tool's.
static Status add_list(Toolbox *toolbox, const json_t *within, const json_t *tools, Error *error) {
    if (!json_is_array(tools)) {
        return error_set(error, STATUS_INVALID, "must be a list of tools");
    }
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        const json_t *preface = i == 0 ? field_get(within, "description") : NULL;
        Status status = STATUS_OK;
        if (within == NULL && has_type(tool, "namespace")) {
            status = add_list(toolbox, tool, field_get(tool, "tools"), error);
        } else if (!toolbox_is_hosted(tool)) {
            status = add_tool(toolbox, field_get(within, "name"), preface, tool, error);
        }
        TRY(error_wrap(error, status, "tool %zu", i));
    }
    return STATUS_OK;
}

Status toolbox_add(Toolbox *toolbox, const json_t *tools, Error *error) {
    return tools != NULL ? add_list(toolbox, NULL, tools, error) : STATUS_OK;
}

// A search may find a tool again. It is described again, and stays one function.
static Status take_late(Toolbox *toolbox, const Toolbox *late, Bytes *text, Error *error) {
    size_t count = json_array_size(late->functions);
    bytes_format(text, "%s", count > 0 ? "These functions can be called:" : "No functions found.");
    for (size_t i = 0; i < count; i++) {
        json_t *tool = json_array_get(late->functions, i);
        const json_t *function = field_get(tool, "function");
        json_t *line = call_writer_json(function);
        bytes_format(text, "\n%s", json_string_value(line));
        json_decref(line);
        Slice name = field_slice(field_get(function, "name"));
        if (json_object_getn(toolbox->origins, name.data, name.length) == NULL) {
            TRY(check_room(toolbox, error));
            json_object_set_new(tool, "offered", json_false());
            json_array_append(toolbox->functions, tool);
            json_object_setn(toolbox->origins, name.data, name.length,
                             json_object_getn(late->origins, name.data, name.length));
        }
    }
    return STATUS_OK;
}

Status toolbox_add_late(Toolbox *toolbox, const json_t *tools, Bytes *text, Error *error) {
    Toolbox late = toolbox_create();
    Status status = add_list(&late, NULL, tools, error);
    status = status == STATUS_OK ? take_late(toolbox, &late, text, error) : status;
    toolbox_free(&late);
    return status;
}

// The choice.

static bool is_named(const json_t *origin, const json_t *choice) {
    const json_t *space = field_get(origin, "namespace");
    const json_t *name = field_get(choice, "name");
    if (has_type(choice, "namespace")) {
        return json_equal(space, name);
    }
    if (!has_type(choice, "function custom")) {
        return json_equal(field_get(choice, "type"), field_get(origin, "type"));
    }
    const json_t *given_space = field_get(choice, "namespace");
    Slice rest = field_slice(name);
    // openai-agents writes "namespace.name".
    if (space != NULL && given_space == NULL) {
        return scan_skip(&rest, json_string_value(space)) && scan_skip(&rest, ".") &&
               slice_equal(rest, field_slice(field_get(origin, "name")));
    }
    return json_equal(name, field_get(origin, "name")) &&
           slice_equal(field_slice(given_space), field_slice(space));
}

static Status refuse_hosted(const json_t *tool, Error *error) {
    return error_set(error, STATUS_UNSUPPORTED, "demands the tool %.64s, which Pagoda cannot run",
                     json_string_value(field_get(tool, "type")));
}

// Adds to the object `found` a chat form's choice for each function that `choice` names.
static Status find_functions(const Toolbox *toolbox, const json_t *choice, json_t *found,
                             Error *error) {
    bool is_known = false;
    const char *name;
    const json_t *origin;
    json_object_foreach(toolbox->origins, name, origin) {
        if (is_named(origin, choice)) {
            json_object_set_new(found, name, json_pack("{s{ss}}", "function", "name", name));
            is_known = true;
        }
    }
    // A choice does not say where its shell is.
    bool is_hosted = toolbox_is_hosted(choice) || has_type(choice, "shell");
    return is_known    ? STATUS_OK
           : is_hosted ? refuse_hosted(choice, error)
                       : error_set(error, STATUS_INVALID, "must name a tool");
}

// Hosted tools are passed over, unless a call is required and they are all that there is.
static Status check_mode(const json_t *mode, const json_t *tools, size_t function_count,
                         Error *error) {
    const json_t *first = json_array_get(tools, 0);
    bool is_hopeless = field_is_text(mode, "required") && function_count == 0;
    return is_hopeless && toolbox_is_hosted(first) ? refuse_hosted(first, error) : STATUS_OK;
}

static Status choose_among(const Toolbox *toolbox, const json_t *choice, json_t *found,
                           json_t **chosen, Error *error) {
    const json_t *allowed = field_get(choice, "tools");
    if (!json_is_array(allowed) || json_array_size(allowed) > LIMIT_TOOLS) {
        return error_set(error, STATUS_INVALID, "tools must be a list of at most %d", LIMIT_TOOLS);
    }
    for (size_t i = 0; i < json_array_size(allowed); i++) {
        Status status = find_functions(toolbox, json_array_get(allowed, i), found, error);
        TRY(status == STATUS_UNSUPPORTED ? STATUS_OK : error_wrap(error, status, "tool %zu", i));
    }
    json_t *list = json_array();
    for (void *at = json_object_iter(found); at != NULL; at = json_object_iter_next(found, at)) {
        json_array_append(list, json_object_iter_value(at));
    }
    json_t *mode = field_get(choice, "mode");
    *chosen = json_pack("{s{sO* so}}", "allowed_tools", "mode", mode, "tools", list);
    return check_mode(mode, allowed, json_object_size(found), error);
}

Status toolbox_choose(const Toolbox *toolbox, const json_t *body, json_t **chosen, Error *error) {
    json_t *choice = field_get(body, "tool_choice");
    if (!json_is_object(choice)) {
        *chosen = json_incref(choice);
        size_t count = json_array_size(toolbox->functions);
        return check_mode(choice, field_get(body, "tools"), count, error);
    }
    json_t *found = json_object();
    Status status;
    if (has_type(choice, "allowed_tools")) {
        status = choose_among(toolbox, choice, found, chosen, error);
    } else {
        status = find_functions(toolbox, choice, found, error);
        *chosen = json_incref(json_object_iter_value(json_object_iter(found)));
    }
    json_decref(found);
    return status;
}
