#include "server/output/tagged_call.h"

#include <string.h>

#include "config/base/numbers.h"
#include "server/base/json_text.h"
#include "server/output/json_mender.h"
#include "server/output/python_call.h"

#define BLOCK_CLOSING "</tool_call>"

enum {
    MOST_TAG_BYTES = 512,
};

// Reads <tag=name>, which some models write as <tag name="name">.
static ScanMatch read_tag(Slice *text, const char *opening, Slice *name) {
    Slice rest = {text->data, MIN(text->length, MOST_TAG_BYTES)};
    if (!scan_skip(&rest, opening)) {
        return scan_match(rest, opening);
    }
    size_t length;
    bool is_closed = scan_find(rest, ">", &length) == SCAN_WHOLE;
    *name = scan_take(&rest, length);
    if (memchr(name->data, '\n', length) != NULL ||
        (length > 0 && !scan_is_among(name->data[0], "= "))) {
        return SCAN_NONE;
    }
    if (!is_closed) {
        return text->length < MOST_TAG_BYTES ? SCAN_BEGUN : SCAN_NONE;
    }
    scan_skip(name, " name=");
    scan_take_any(name, "= \"'");
    while (name->length > 0 && scan_is_among(name->data[name->length - 1], " \"'")) {
        name->length--;
    }
    scan_take(text, (size_t)(rest.data - text->data) + 1);
    return name->length > 0 ? SCAN_WHOLE : SCAN_NONE;
}

ScanMatch tagged_call_match(Slice text, Slice *name) {
    ScanMatch match = read_tag(&text, TAGGED_CALL_OPENING, name);
    if (match != SCAN_WHOLE) {
        return match;
    }
    if (scan_take_space(&text).length > MOST_TAG_BYTES) {
        return SCAN_NONE;
    }
    return text.length == 0                    ? SCAN_BEGUN
           : scan_is_among(text.data[0], "<{") ? SCAN_WHOLE
                                               : SCAN_NONE;
}

// Whether nothing of the call is left in `text` but its closing tags.
static bool is_end(Slice text) {
    scan_take_space(&text);
    scan_skip(&text, TAGGED_CALL_CLOSING);
    scan_take_space(&text);
    scan_skip(&text, BLOCK_CLOSING);
    return scan_is_blank(text);
}

static bool follows_value(Slice text) {
    scan_take_space(&text);
    return is_end(text) || scan_skip(&text, TAGGED_CALL_CLOSING) ||
           scan_skip(&text, TAGGED_VALUE_OPENING);
}

// Whether `value`, whose closing tag is missing, can only end where `rest` begins.
static bool is_left_open(const json_t *types, Slice key, Slice value, Slice rest) {
    Slice next;
    if (value.length > 0 && value.data[value.length - 1] == '\n' &&
        read_tag(&rest, TAGGED_VALUE_OPENING, &next) == SCAN_WHOLE) {
        return !slice_equal(next, key) && argument_types_of(types, next) != 0;
    }
    return is_end(rest) && !scan_is_blank(value);
}

// A value may itself hold tags, so one ends it only if the call can go on from there.
static bool read_value(Slice *text, const json_t *types, Slice key, Slice *value) {
    bool holds_closing = false;
    for (size_t at = 0; at < text->length; at++) {
        if (text->data[at] != '<') {
            continue;
        }
        *value = (Slice){text->data, at};
        Slice rest = {text->data + at, text->length - at};
        bool is_closed = scan_skip(&rest, TAGGED_VALUE_CLOSING);
        if (is_closed ? follows_value(rest)
                      : !holds_closing && is_left_open(types, key, *value, rest)) {
            *text = rest;
            return true;
        }
        holds_closing = holds_closing || is_closed;
    }
    return false;
}

// Appends the JSON of the value that `text` spells, if it is one.
static bool read_literal(Slice text, Bytes *json) {
    json_t *parsed =
        json_loadb(text.data, text.length, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, NULL);
    bool is_container = json_is_object(parsed) || json_is_array(parsed);
    json_decref(parsed);
    if (is_container) { // Python would read some of its escapes otherwise.
        scan_take_space(&text);
        bytes_append(json, text.data, scan_without_last_space(text).length);
        return true;
    }
    return python_literal_read(&text, json) && scan_is_blank(text);
}

static void write_member(const json_t *types, Slice key, Slice value, Bytes *arguments) {
    json_text_literal(arguments, scan_ends_with(bytes_slice(arguments), "{") ? "" : ", ");
    json_text_string(arguments, key);
    json_text_literal(arguments, ": ");
    Kinds kinds = argument_types_of(types, key);
    Bytes literal = {0};
    bool is_literal = read_literal(value, &literal) && literal.data[0] != '"';
    bool is_text = (kinds & KIND_STRING) && kinds != KIND_ANY;
    bool is_null = slice_equal(bytes_slice(&literal), slice_of("null")) && (kinds & KIND_NULL);
    if (is_literal && (is_null || !is_text)) {
        bytes_append(arguments, literal.data, literal.length);
    } else {
        json_text_string(arguments, value);
    }
    bytes_free(&literal);
}

// The line breaks next to its tags are not part of a value.
static Slice without_breaks(Slice value) {
    bool has_returns = scan_skip(&value, "\r\n");
    scan_skip(&value, has_returns ? "" : "\n");
    value.length -= scan_ends_with(value, "\n");
    value.length -= has_returns && scan_ends_with(value, "\r");
    return value;
}

static bool read_parameters(Slice *text, const json_t *types, Bytes *arguments) {
    json_text_literal(arguments, "{");
    Slice key;
    while (read_tag(text, TAGGED_VALUE_OPENING, &key) == SCAN_WHOLE) {
        Slice value;
        if (!read_value(text, types, key, &value)) {
            return false;
        }
        write_member(types, key, without_breaks(value), arguments);
        scan_take_space(text);
    }
    json_text_literal(arguments, "}");
    return true;
}

static bool read_json_body(Slice *text, Bytes *arguments) {
    JsonMender mender;
    json_mender_init(&mender, NULL);
    json_mender_add(&mender, text, arguments);
    bool is_whole = json_mender_finish(&mender, false, arguments);
    json_mender_free(&mender);
    scan_take_space(text);
    return is_whole;
}

bool tagged_call_read(Slice *text, const Tools *tools, Slice *name, Bytes *arguments) {
    if (read_tag(text, TAGGED_CALL_OPENING, name) != SCAN_WHOLE) {
        return false;
    }
    scan_take_space(text);
    bool has_body = scan_match(*text, "{") == SCAN_WHOLE
                        ? read_json_body(text, arguments)
                        : read_parameters(text, tools_find(tools, *name), arguments);
    return has_body && (scan_skip(text, TAGGED_CALL_CLOSING) || is_end(*text));
}

// Takes the text between two tags. It may hold the closing one itself, unless `next` or the end of
// the call follows that.
static bool read_between(Slice *text, const char *opening, const char *closing, const char *next,
                         Slice *inside) {
    scan_take_space(text);
    if (!scan_skip(text, opening)) {
        return false;
    }
    inside->data = text->data;
    for (size_t offset; scan_find(*text, closing, &offset) == SCAN_WHOLE;) {
        inside->length = (size_t)(text->data - inside->data) + offset;
        scan_take(text, offset + strlen(closing));
        scan_take_space(text);
        if (scan_match(*text, next) == SCAN_WHOLE || is_end(*text)) {
            return true;
        }
    }
    return false;
}

bool tagged_call_read_pairs(Slice *text, const Tools *tools, Slice *name, Bytes *arguments) {
    *name = scan_take_name(text);
    json_text_literal(arguments, "{");
    while (!is_end(*text)) {
        Slice key;
        Slice value;
        if (!read_between(text, "<arg_key>", "</arg_key>", "<arg_value>", &key) ||
            !read_between(text, "<arg_value>", PAIRED_VALUE_CLOSING, "<arg_key>", &value)) {
            return false;
        }
        write_member(tools_find(tools, *name), key, value, arguments);
    }
    json_text_literal(arguments, "}");
    return name->length > 0;
}
