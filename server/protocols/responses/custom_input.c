#include "server/protocols/responses/custom_input.h"

#include "config/base/field.h"
#include "config/base/memory.h"
#include "server/base/body.h"
#include "server/base/json_repair.h"
#include "server/chat/scan.h"

enum {
    MOST_OPENING_BYTES = 64, // Or endless white space would be read again for each token.
};

static bool skip_opening(Slice *text) {
    static const char *const tokens[] = {"{", "\"input\"", ":", "\""};
    bool matches = true;
    for (size_t i = 0; i < COUNT_OF(tokens) && matches; i++) {
        scan_take_space(text);
        matches = scan_skip(text, tokens[i]);
    }
    return matches;
}

// Of the byte or escape that begins `text`, which may end sooner. A surrogate pair counts as one.
static size_t unit_length(Slice text) {
    if (text.data[0] != '\\') {
        return 1;
    }
    if (!scan_skip(&text, "\\u")) {
        return 2;
    }
    if (text.length < 4) {
        return 6;
    }
    bool is_first_half = scan_is_among(text.data[0], "dD") && scan_is_among(text.data[1], "89abAB");
    scan_take(&text, 4);
    return is_first_half && scan_match(text, "\\u") != SCAN_NONE ? 12 : 6;
}

static void unescape(Slice escaped, Bytes *text) {
    Bytes quoted = {0};
    bytes_append(&quoted, "\"", 1);
    bytes_append(&quoted, escaped.data, escaped.length);
    bytes_append(&quoted, "\"", 1);
    json_repair(&quoted);
    json_t *string = json_loadb(quoted.data, quoted.length, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    Slice plain = string != NULL ? field_slice(string) : escaped;
    bytes_append(text, plain.data, plain.length);
    json_decref(string);
    bytes_free(&quoted);
}

void custom_input_add(CustomInput *input, Slice piece, Bytes *text) {
    bool may_open = input->unread.length < MOST_OPENING_BYTES;
    bytes_append(&input->unread, piece.data, piece.length);
    Slice rest = bytes_slice(&input->unread);
    input->is_in_string = input->is_in_string || (may_open && skip_opening(&rest));
    if (!input->is_in_string) {
        return;
    }
    // The closing quote stays unread, and so keeps all that follows it unread too.
    const char *start = rest.data;
    while (rest.length > 0 && rest.data[0] != '"' && unit_length(rest) <= rest.length) {
        scan_take(&rest, unit_length(rest));
    }
    unescape((Slice){start, (size_t)(rest.data - start)}, text);
    bytes_consume(&input->unread, input->unread.length - rest.length);
}

void custom_input_finish(CustomInput *input, Bytes *text) {
    if (!input->is_in_string) {
        Slice whole = bytes_slice(&input->unread);
        json_t *arguments = NULL;
        body_parse(whole, &body_inner_limits, &arguments, &(ApiError){0});
        json_t *only = json_object_size(arguments) == 1
                           ? json_object_iter_value(json_object_iter(arguments))
                           : field_get(arguments, "input");
        whole = json_is_string(only) ? field_slice(only) : whole;
        bytes_append(text, whole.data, whole.length);
        json_decref(arguments);
    }
    bytes_free(&input->unread);
    input->is_in_string = false;
}
