#include "server/output/harmony.h"

#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/base/words.h"
#include "server/base/json_text.h"
#include "server/base/limits.h"
#include "server/chat/scan.h"

enum {
    MOST_HEADER_BYTES = 256 + LIMIT_TOOL_NAME_BYTES,
};

void harmony_init(HarmonyReader *reader, Turn *turn) {
    *reader = (HarmonyReader){.turn = turn, .in_header = !turn->form->continues};
}

void harmony_free(HarmonyReader *reader) {
    bytes_free(&reader->header);
    bytes_free(&reader->held);
    bytes_free(&reader->gap);
    json_mender_free(&reader->mender);
}

bool harmony_wants(Slice spelling) {
    return words_have("<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|>", spelling);
}

// Bodies.

// A line break parts it from what earlier messages gave.
static void pass_on(HarmonyReader *reader, Slice text) {
    bool is_reasoning = reader->part == HARMONY_REASONING;
    bool *has_some = is_reasoning ? &reader->has_reasoning : &reader->has_text;
    Bytes *out = is_reasoning ? &reader->turn->reasoning : &reader->turn->content;
    if (is_reasoning && reader->is_fresh) {
        scan_take_space(&text);
    }
    if (text.length == 0 || reader->part == HARMONY_AFTER_ARGUMENTS) {
        return;
    }
    if (reader->is_fresh) {
        turn_flush(reader->turn);
        bytes_clear(&reader->gap);
        bytes_append(out, "\n", *has_some);
    }
    reader->is_fresh = false;
    *has_some = true;
    if (is_reasoning) {
        scan_pass_text(text, &reader->gap, out);
    } else {
        bytes_append(out, text.data, text.length);
    }
}

// The next header begins with the marker that ends a message, or with one of its own.
static ScanMatch match_ending(Slice text) {
    static const char *const markers[] = {"<|end|>", "<|call|>", "<|start|>", "<|channel|>"};
    ScanMatch best = SCAN_NONE;
    for (size_t i = 0; i < COUNT_OF(markers); i++) {
        best = MAX(best, scan_match(text, markers[i]));
    }
    return best;
}

// Each function that reads returns false if it must wait for more text.
static bool read_body(HarmonyReader *reader, Slice *text) {
    // Under a grammar an answer ends the turn, and what looks like a marker in it is its own text.
    bool may_end = reader->part != HARMONY_TEXT || !reader->turn->form->is_bound;
    Slice rest = *text;
    ScanMatch ending = SCAN_NONE;
    while (rest.length > 0 && (!may_end || (ending = match_ending(rest)) == SCAN_NONE)) {
        scan_take(&rest, 1);
    }
    pass_on(reader, scan_take(text, text->length - rest.length));
    reader->in_header = ending == SCAN_WHOLE;
    return reader->in_header;
}

static void end_call(HarmonyReader *reader, bool cut_off) {
    Bytes *arguments = &reader->turn->arguments;
    if (reader->part == HARMONY_ARGUMENTS) {
        reader->has_broken_call |= !json_mender_finish(&reader->mender, cut_off, arguments);
    } else if (!cut_off) {
        json_text_literal(arguments, "{}");
    }
    reader->part = HARMONY_AFTER_ARGUMENTS;
    reader->is_over = !reader->turn->form->tools.parallel;
}

static bool read_arguments(HarmonyReader *reader, Slice *text) {
    if (reader->part == HARMONY_BEFORE_ARGUMENTS) {
        scan_take_space(text);
        if (text->length == 0) {
            return false;
        }
        reader->part = text->data[0] == '<' ? reader->part : HARMONY_ARGUMENTS;
    }
    bool has_ended = reader->part == HARMONY_BEFORE_ARGUMENTS ||
                     json_mender_add(&reader->mender, text, &reader->turn->arguments);
    if (has_ended) {
        end_call(reader, false);
    }
    return has_ended;
}

// Headers.

// The name after the last `label`.
static Slice field_of(Slice header, const char *label) {
    Slice name = slice_of("");
    for (size_t offset; scan_find(header, label, &offset) == SCAN_WHOLE;) {
        scan_take(&header, offset + strlen(label));
        name = scan_take_name(&header);
    }
    return name;
}

// The model may address tools of its training, such as `python`, which are not the request's.
static void begin_message(HarmonyReader *reader) {
    const TurnForm *form = reader->turn->form;
    Slice name = field_of(bytes_slice(&reader->header), "to=");
    bool is_function = scan_skip(&name, "functions.") && name.length > 0;
    const json_t *types = tools_find(&form->tools, name);
    if (form->calls != NULL && (is_function || types != NULL)) {
        turn_begin_call(reader->turn, name);
        json_mender_free(&reader->mender);
        json_mender_init(&reader->mender, types);
        reader->part = HARMONY_BEFORE_ARGUMENTS;
    } else {
        Slice channel = field_of(bytes_slice(&reader->header), "<|channel|>");
        reader->part = words_have("analysis", channel) ? HARMONY_REASONING : HARMONY_TEXT;
    }
    reader->is_fresh = true;
}

static bool may_be_header(Slice header) {
    bool fits = header.length <= MOST_HEADER_BYTES && !scan_ends_with(header, "\n");
    scan_take_any(&header, " ");
    return fits &&
           (scan_match(header, "<|") != SCAN_NONE || scan_match(header, "to=") != SCAN_NONE);
}

static void give_back_header(HarmonyReader *reader) {
    reader->part = reader->part == HARMONY_REASONING ? reader->part : HARMONY_TEXT;
    pass_on(reader, bytes_slice(&reader->header));
}

static bool read_header(HarmonyReader *reader, Slice *text) {
    if (text->length == 0) {
        return false;
    }
    size_t length = 1; // Of one character.
    while (length < text->length && (text->data[length] & 0xC0) == 0x80) {
        length++;
    }
    bytes_append(&reader->header, scan_take(text, length).data, length);
    Slice header = bytes_slice(&reader->header);
    if (scan_ends_with(header, "<|message|>")) {
        begin_message(reader);
    } else if (!may_be_header(header)) {
        give_back_header(reader);
    } else {
        // A call hands the turn over, even if the model's files do not list its token as an end.
        reader->is_over = reader->turn->call_count > 0 && scan_ends_with(header, "<|call|>");
        return true;
    }
    bytes_clear(&reader->header);
    reader->in_header = false;
    return true;
}

static bool is_in_call(const HarmonyReader *reader) {
    return reader->part == HARMONY_BEFORE_ARGUMENTS || reader->part == HARMONY_ARGUMENTS;
}

bool harmony_add(HarmonyReader *reader, Slice text) {
    bytes_append(&reader->held, text.data, text.length);
    Slice rest = bytes_slice(&reader->held);
    while (!reader->is_over && (reader->in_header    ? read_header
                                : is_in_call(reader) ? read_arguments
                                                     : read_body)(reader, &rest)) {
    }
    bytes_consume(&reader->held, reader->held.length - (reader->is_over ? 0 : rest.length));
    return reader->is_over;
}

bool harmony_finish(HarmonyReader *reader, bool cut_off) {
    Slice header = bytes_slice(&reader->header);
    bool is_only_ending =
        scan_match(slice_of("<|end|><|start|>assistant"), header.data) == SCAN_WHOLE ||
        scan_ends_with(header, "<|call|>");
    if (is_in_call(reader)) {
        end_call(reader, cut_off);
    } else if (!cut_off && !reader->in_header) {
        pass_on(reader, bytes_slice(&reader->held));
    } else if (!cut_off && !is_only_ending) {
        give_back_header(reader);
    }
    return reader->turn->call_count > 0 && !reader->has_broken_call;
}
