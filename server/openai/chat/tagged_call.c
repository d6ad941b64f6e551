#include "server/openai/chat/tagged_call.h"

#include "server/openai/chat/python_call.h"
#include "server/openai/chat/scan.h"
#include "server/openai/json_text.h"

// Reads `opening`, what follows it up to `closing`, and `closing`.
static bool read_between(Slice *text, const char *opening, const char *closing, Slice *inside) {
    size_t length;
    if (!scan_skip(text, opening) || scan_find(*text, closing, &length) != SCAN_WHOLE) {
        return false;
    }
    *inside = scan_take(text, length);
    return scan_skip(text, closing);
}

// `text_kind` is the parameter's entry in its tool's summary.
static void write_value(Slice value, const json_t *text_kind, Bytes *arguments) {
    scan_skip(&value, "\n");
    value.length -= value.length > 0 && value.data[value.length - 1] == '\n';
    Slice rest = value;
    Bytes literal = {0};
    bool is_literal = python_literal_read(&rest, &literal) && literal.data[0] != '"';
    scan_take_space(&rest);
    bool is_null = slice_equal(bytes_slice(&literal), slice_of("null")) && json_is_true(text_kind);
    if (is_literal && rest.length == 0 && (is_null || text_kind == NULL)) {
        bytes_append(arguments, literal.data, literal.length);
    } else {
        json_text_string(arguments, value);
    }
    bytes_free(&literal);
}

bool tagged_call_read(Slice *text, const Tools *tools, Slice *name, Bytes *arguments) {
    if (!read_between(text, "<function=", ">", name) || name->length == 0) {
        return false;
    }
    const json_t *summary = tools_find(tools, *name);
    json_text_literal(arguments, "{");
    scan_take_space(text);
    for (bool first = true; !scan_skip(text, "</function>"); first = false) {
        Slice key;
        Slice value;
        if (!read_between(text, "<parameter=", ">", &key) ||
            !read_between(text, "", "</parameter>", &value)) {
            return false;
        }
        json_text_literal(arguments, first ? "" : ", ");
        json_text_string(arguments, key);
        json_text_literal(arguments, ": ");
        write_value(value, json_object_getn(summary, key.data, key.length), arguments);
        scan_take_space(text);
    }
    json_text_literal(arguments, "}");
    return true;
}
