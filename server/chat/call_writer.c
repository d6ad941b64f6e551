#include "server/chat/call_writer.h"

#include <stdlib.h>

#include "config/base/field.h"
#include "engine/text/text.h"

static void write_markup(const char *markup, Bytes *text) {
    bytes_format(text, TRUSTED("%s"), markup != NULL ? markup : "");
}

json_t *call_writer_json(const json_t *value) {
    char *json = json_dumps(value, JSON_REAL_PRECISION(15));
    json_t *string = json_string(json);
    free(json);
    return string;
}

static void write_json(const json_t *value, Bytes *text) {
    json_t *string = call_writer_json(value);
    bytes_format(text, "%s", json_string_value(string));
    json_decref(string);
}

void call_writer_write_calls(const CallSyntax *syntax, const json_t *calls, Bytes *text) {
    const CallLayout *layout = &syntax->layout;
    bool takes_lines = layout->first[0] == '\n';
    bytes_append(text, "\n", takes_lines && text->length > 0);
    write_markup(syntax->opening, text);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *function = field_get(json_array_get(calls, i), "function");
        write_markup(i == 0 ? layout->first : layout->between, text);
        write_markup(layout->call.before_name, text);
        bytes_format(text, "%s", json_string_value(field_get(function, "name")));
        write_markup(layout->call.before_arguments, text);
        write_json(field_get(function, "arguments"), text);
        write_markup(layout->call.after, text);
    }
    write_markup(layout->last, text);
}

void call_writer_describe_tools(const CallSyntax *syntax, const json_t *tools, Bytes *text) {
    bytes_format(text, "You may call these tools:\n");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        write_json(field_get(json_array_get(tools, i), "function"), text);
        bytes_format(text, "\n");
    }
    bytes_format(text, "\nTo call a tool, write this and then wait for its result:");
    json_t *example = json_pack("[{s{ss s{ss}}}]", "function", "name", "TOOL_NAME", "arguments",
                                "PARAMETER_NAME", "VALUE");
    call_writer_write_calls(syntax, example, text);
    json_decref(example);
}

void call_writer_write_result(Slice result, Bytes *text) {
    write_markup("<tool_response>\n", text);
    bytes_append(text, result.data, result.length);
    write_markup("\n</tool_response>", text);
}
