#include "server/openai/chat/tagged_call.h"

#include "server/openai/body.h"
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

static bool has_type(const json_t *schema, const char *name) {
    const json_t *type = body_get(schema, "type");
    const json_t *choices = json_is_array(type) ? type : body_get(schema, "anyOf");
    bool found = body_is_text(schema, name) || body_is_text(type, name);
    for (size_t i = 0; i < json_array_size(choices); i++) {
        found = found || has_type(json_array_get(choices, i), name);
    }
    return found;
}

static void write_value(Slice value, const json_t *schema, Bytes *arguments) {
    scan_skip(&value, "\n");
    value.length -= value.length > 0 && value.data[value.length - 1] == '\n';
    Slice rest = value;
    Bytes literal = {0};
    bool is_literal = python_literal_read(&rest, &literal) && literal.data[0] != '"';
    scan_take_space(&rest);
    bool is_null = slice_equal(bytes_slice(&literal), slice_of("null")) && has_type(schema, "null");
    if (is_literal && rest.length == 0 && (is_null || !has_type(schema, "string"))) {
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
    const json_t *properties =
        body_get(body_get(tools_find(tools, *name), "parameters"), "properties");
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
        write_value(value, json_object_getn(properties, key.data, key.length), arguments);
        scan_take_space(text);
    }
    json_text_literal(arguments, "}");
    return true;
}
