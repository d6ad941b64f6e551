#include "server/output/json_mender.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "server/base/json_text.h"
#include "server/chat/scan.h"
#include "server/chat/syntax.h"

enum {
    MOST_UNWRAPPED = 3, // Strings inside strings, so that no text is read more often than that.
    CODE_UNIT_DIGITS = 4,
};

void json_mender_init(JsonMender *mender, const json_t *types) {
    *mender = (JsonMender){.types = types, .path = json_array()};
}

void json_mender_free(JsonMender *mender) {
    json_decref(mender->path);
    bytes_free(&mender->pending);
    *mender = (JsonMender){0};
}

// The text that waits.

static void put(JsonMender *mender, const char *text) {
    json_text_literal(&mender->pending, text);
}

static void put_byte(JsonMender *mender, char byte) {
    bytes_append(&mender->pending, &byte, 1);
}

// Removes the text from `start` on. The caller frees the result.
static Bytes take_back(JsonMender *mender, size_t start) {
    Bytes taken = {0};
    bytes_append(&taken, bytes_slice(&mender->pending).data + start,
                 mender->pending.length - start);
    mender->pending.length = start;
    return taken;
}

static void release(JsonMender *mender, Bytes *out) {
    bytes_append(out, mender->pending.data, mender->pending.length);
    bytes_clear(&mender->pending);
}

static json_t *parse(Slice text) {
    return json_loadb(text.data, text.length,
                      JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
}

// The place in the value.

static size_t depth_of(const JsonMender *mender) {
    return json_array_size(mender->path);
}

static bool is_outermost(const JsonMender *mender) {
    return depth_of(mender) == mender->floor;
}

static json_t *last_step(const JsonMender *mender) {
    return json_array_get(mender->path, depth_of(mender) - 1);
}

static bool is_in_array(const JsonMender *mender) {
    return json_is_integer(last_step(mender));
}

// Types.

static bool mend_whole(JsonMender *mender, Slice text, Bytes *out) {
    scan_take_space(&text);
    json_mender_add(mender, &text, out);
    bool is_whole = json_mender_finish(mender, false, out);
    json_mender_free(mender);
    return is_whole && scan_is_blank(text);
}

// Writes the value that `string` spells, if it is one that is wanted.
static bool unwrap(JsonMender *mender, Slice string, Kinds wanted) {
    JsonMender inner = {.types = mender->types,
                        .path = json_copy(mender->path),
                        .floor = depth_of(mender),
                        .unwrapped = mender->unwrapped + 1};
    AUTO_FREE Bytes text = {0};
    json_auto_t *value = mend_whole(&inner, string, &text) ? parse(bytes_slice(&text)) : NULL;
    bool fits = value != NULL && (argument_kind(value) & wanted) != 0;
    bytes_append(&mender->pending, text.data, fits ? text.length : 0);
    return fits;
}

// Gives the held value a type that its schema allows, if that takes no guess.
static void retype(JsonMender *mender) {
    Kinds wanted = argument_types_at(mender->types, mender->path);
    AUTO_FREE Bytes text = take_back(mender, mender->held);
    json_auto_t *value = wanted != KIND_ANY ? parse(bytes_slice(&text)) : NULL;
    Kind kind = argument_kind(value);
    bool is_wrong = value != NULL && (kind & wanted) == 0 && kind != KIND_NULL;
    if (is_wrong && (wanted & KIND_STRING)) {
        json_text_string(&mender->pending, bytes_slice(&text));
    } else if (!is_wrong || kind != KIND_STRING || mender->unwrapped == MOST_UNWRAPPED ||
               !unwrap(mender, field_slice(value), wanted)) {
        bytes_append(&mender->pending, text.data, text.length);
    }
}

static void hold(JsonMender *mender) {
    mender->holds = true;
    mender->held = mender->pending.length;
    mender->held_depth = depth_of(mender);
}

// A word's kind is not known until it ends, and is given here as 0.
static void begin_value(JsonMender *mender, Kinds kind) {
    if (!mender->holds && (kind == 0 || !(argument_types_at(mender->types, mender->path) & kind))) {
        hold(mender);
    }
}

static void end_value(JsonMender *mender) {
    if (mender->holds && mender->held_depth == depth_of(mender)) {
        retype(mender);
        mender->holds = false;
    }
    mender->state = is_outermost(mender) ? MENDER_DONE : MENDER_AFTER_VALUE;
}

static void end_key(JsonMender *mender) {
    if (mender->held_depth == depth_of(mender)) { // Or else it is inside a value that is held.
        json_t *key = parse(
            (Slice){mender->pending.data + mender->held, mender->pending.length - mender->held});
        json_array_set_new(mender->path, depth_of(mender) - 1, key != NULL ? key : json_string(""));
        mender->holds = false;
    }
    mender->is_key = false;
    mender->state = MENDER_AFTER_KEY;
}

// Brackets.

static void open_bracket(JsonMender *mender, char byte) {
    bool is_array = byte == '[';
    begin_value(mender, is_array ? KIND_ARRAY : KIND_OBJECT);
    put_byte(mender, byte);
    json_array_append_new(mender->path, is_array ? json_integer(-1) : json_string(""));
    mender->open_arrays += is_array;
    mender->state = MENDER_BEFORE_ITEM;
}

static void close_bracket(JsonMender *mender) {
    if (mender->has_comma) {
        AUTO_FREE Bytes gap = take_back(mender, mender->comma);
        bytes_append(&mender->pending, gap.data + 1, gap.length - 1);
        mender->has_comma = false;
    }
    put(mender, is_in_array(mender) ? "]" : "}");
    mender->open_arrays -= is_in_array(mender);
    json_array_remove(mender->path, depth_of(mender) - 1);
    end_value(mender);
}

static void close_all(JsonMender *mender) {
    while (mender->state != MENDER_DONE) {
        close_bracket(mender);
    }
}

static bool is_markup(char byte) {
    return byte == '<' || byte == '`';
}

// Each function that reads a byte returns false to have it read again in the new state.
// A bracket that does not match closes those inside the one that it does match, if there is one.
static bool read_closing(JsonMender *mender, char byte) {
    if (is_markup(byte)) {
        close_all(mender);
        return false;
    }
    if (byte == ']' && mender->open_arrays == 0) {
        return true;
    }
    bool matches = is_in_array(mender) == (byte == ']');
    close_bracket(mender);
    return matches;
}

// Strings and words.

static bool begin_scalar(JsonMender *mender, char byte) {
    bool is_string = byte == '"' || byte == '\'';
    mender->quote = byte;
    mender->mark = mender->pending.length;
    mender->state = is_string ? MENDER_IN_STRING : MENDER_IN_WORD;
    put_byte(mender, is_string ? '"' : byte);
    return true;
}

static bool read_in_string(JsonMender *mender, char byte) {
    if (byte == '\\') {
        mender->state = MENDER_IN_ESCAPE;
    } else if (byte == mender->quote && !mender->is_in_quotation) {
        mender->mark = mender->pending.length;
        mender->state = MENDER_AFTER_QUOTE;
        put(mender, "\"");
    } else if (byte == '"' || (uint8_t)byte < ' ') {
        mender->is_in_quotation = mender->is_in_quotation && byte != '"';
        json_text_escape(&mender->pending, byte);
    } else {
        put_byte(mender, byte);
    }
    return true;
}

static bool read_in_raw_string(JsonMender *mender, char byte) {
    if (byte == '"' || byte == '\\' || (uint8_t)byte < ' ') {
        json_text_escape(&mender->pending, byte);
    } else {
        put_byte(mender, byte);
    }
    return true;
}

static bool read_escape(JsonMender *mender, char byte) {
    bool is_known = scan_is_among(byte, "\"\\/bfnrtu");
    mender->state = MENDER_IN_STRING;
    put(mender, is_known ? "\\" : byte == '\'' ? "" : "\\\\");
    if (is_known || byte == '\'') {
        put_byte(mender, byte);
    }
    return is_known || byte == '\'';
}

// A quote ends a value's string only if what follows could follow a value.
static bool read_after_quote(JsonMender *mender, char byte) {
    if (mender->is_key) {
        end_key(mender);
        return false;
    }
    if (scan_is_space(byte)) {
        put_byte(mender, byte);
        return true;
    }
    AUTO_FREE Bytes after = take_back(mender, mender->mark);
    Slice space = {after.data + 1, after.length - 1};
    if (scan_is_among(byte, ",}]") ||
        (space.length > 0 && (byte == mender->quote || byte == '`'))) {
        put(mender, "\"");
        end_value(mender);
        bytes_append(&mender->pending, space.data, space.length);
    } else {
        put(mender, mender->quote == '"' ? "\\\"" : "'");
        mender->is_in_quotation = mender->quote == '"';
        mender->state = MENDER_IN_STRING;
        for (size_t i = 0; i < space.length; i++) {
            read_in_string(mender, space.data[i]);
        }
    }
    return false;
}

static void put_word(JsonMender *mender, Slice word) {
    static const char *const words[][2] = {
        {"true", "true"}, {"false", "false"}, {"null", "null"}, {"none", "null"}};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (word.length == strlen(words[i][0]) &&
            strncasecmp(word.data, words[i][0], word.length) == 0) {
            put(mender, words[i][1]);
            return;
        }
    }
    json_auto_t *number = parse(word);
    Kinds wanted = argument_types_at(mender->types, mender->path);
    if (number == NULL && (wanted & ~(Kinds)KIND_NULL) == KIND_STRING) {
        json_text_string(&mender->pending, word);
    } else {
        mender->is_broken = mender->is_broken || number == NULL;
        bytes_append(&mender->pending, word.data, word.length);
    }
}

static void end_word(JsonMender *mender) {
    AUTO_FREE Bytes text = take_back(mender, mender->mark);
    Slice word = scan_without_last_space(bytes_slice(&text));
    if (mender->is_key) {
        json_text_string(&mender->pending, word);
        end_key(mender);
    } else {
        put_word(mender, word);
        end_value(mender);
    }
    bytes_append(&mender->pending, text.data + word.length,
                 is_outermost(mender) ? 0 : text.length - word.length);
}

static bool read_in_word(JsonMender *mender, char byte) {
    if (scan_is_among(byte, ",}]\"\n") || is_markup(byte) || (mender->is_key && byte == ':')) {
        bool closes_key = mender->is_key && byte == '"'; // Its opening quote was left out.
        end_word(mender);
        return closes_key;
    }
    put_byte(mender, byte);
    return true;
}

// Between them.

static bool read_before_value(JsonMender *mender, char byte) {
    if (byte == '{' || byte == '[') {
        open_bracket(mender, byte);
        return true;
    }
    if (scan_is_among(byte, ",}]") || is_markup(byte)) {
        mender->is_broken = true;
        mender->state = is_outermost(mender) ? MENDER_DONE : MENDER_AFTER_VALUE;
        return false;
    }
    begin_value(mender, byte == '"' || byte == '\'' ? KIND_STRING : 0);
    return begin_scalar(mender, byte);
}

static bool read_before_item(JsonMender *mender, char byte) {
    if (byte == '}' || byte == ']' || is_markup(byte)) {
        return read_closing(mender, byte);
    }
    // Qwen2.5's template shows the model an example with its braces doubled.
    if (byte == ',' ||
        (byte == '{' && !is_in_array(mender) && depth_of(mender) == mender->floor + 1)) {
        return true;
    }
    mender->has_comma = false;
    if (is_in_array(mender)) {
        json_array_set_new(mender->path, depth_of(mender) - 1,
                           json_integer(json_integer_value(last_step(mender)) + 1));
        mender->state = MENDER_BEFORE_VALUE;
        return false;
    }
    if (!mender->holds) {
        hold(mender);
    }
    mender->is_key = true;
    return begin_scalar(mender, byte);
}

static bool read_after_key(JsonMender *mender, char byte) {
    put(mender, ":");
    mender->state = MENDER_BEFORE_VALUE;
    return byte == ':' || byte == '=';
}

static bool read_after_value(JsonMender *mender, char byte) {
    if (byte == '}' || byte == ']' || is_markup(byte)) {
        return read_closing(mender, byte);
    }
    if (byte == '[' && !is_in_array(mender)) { // Mistral's markup.
        close_all(mender);
        return false;
    }
    if (!scan_is_among(byte, is_in_array(mender) ? ",\"'{[" : ",\"'")) {
        mender->is_broken = true;
        put_byte(mender, byte);
        return true;
    }
    mender->has_comma = true;
    mender->comma = mender->pending.length;
    mender->state = MENDER_BEFORE_ITEM;
    put(mender, ",");
    return byte == ',';
}

static void read_gemma_quote(JsonMender *mender) {
    if (mender->state == MENDER_IN_RAW_STRING) {
        put(mender, "\"");
        (mender->is_key ? end_key : end_value)(mender);
        return;
    }
    // It opens a key, or else a value, as a plain quote would.
    if (mender->state == MENDER_BEFORE_VALUE || !read_before_item(mender, '"')) {
        read_before_value(mender, '"');
    }
    mender->state = MENDER_IN_RAW_STRING;
}

static ScanMatch match_gemma_quote(const JsonMender *mender, Slice text) {
    bool may_come = mender->state == MENDER_BEFORE_VALUE || mender->state == MENDER_BEFORE_ITEM ||
                    mender->state == MENDER_IN_RAW_STRING;
    return may_come ? scan_match(text, GEMMA_QUOTE) : SCAN_NONE;
}

// A string may hold a bare quote and then a tag, so it takes a call's own markers to end one.
static ScanMatch match_marker(Slice text) {
    static const char *const markers[] = {"</tool_call>", "</function>", "<|", "<｜",
                                          "<tool_call|>"};
    ScanMatch best = SCAN_NONE;
    for (size_t i = 0; i < COUNT_OF(markers); i++) {
        best = MAX(best, scan_match(text, markers[i]));
    }
    return best;
}

// From the `u` of an escape. In a path such as C:\users it begins none.
static ScanMatch match_code_unit(Slice text) {
    for (size_t i = 1; i <= CODE_UNIT_DIGITS; i++) {
        if (i == text.length || !isxdigit((uint8_t)text.data[i])) {
            return i == text.length ? SCAN_BEGUN : SCAN_NONE;
        }
    }
    return SCAN_WHOLE;
}

bool json_mender_add(JsonMender *mender, Slice *text, Bytes *out) {
    static bool (*const readers[])(JsonMender *, char) = {
        [MENDER_BEFORE_VALUE] = read_before_value,
        [MENDER_BEFORE_ITEM] = read_before_item,
        [MENDER_AFTER_KEY] = read_after_key,
        [MENDER_AFTER_VALUE] = read_after_value,
        [MENDER_IN_WORD] = read_in_word,
        [MENDER_IN_STRING] = read_in_string,
        [MENDER_IN_ESCAPE] = read_escape,
        [MENDER_AFTER_QUOTE] = read_after_quote,
        [MENDER_IN_RAW_STRING] = read_in_raw_string,
    };
    while (text->length > 0 && mender->state != MENDER_DONE) {
        char byte = text->data[0];
        ScanMatch marker = mender->state == MENDER_AFTER_QUOTE ? match_marker(*text) : SCAN_NONE;
        ScanMatch escape =
            mender->state == MENDER_IN_ESCAPE && byte == 'u' ? match_code_unit(*text) : SCAN_WHOLE;
        ScanMatch quote = match_gemma_quote(mender, *text);
        if (marker == SCAN_BEGUN || escape == SCAN_BEGUN || quote == SCAN_BEGUN) {
            break;
        }
        if (quote == SCAN_WHOLE) {
            scan_skip(text, GEMMA_QUOTE);
            read_gemma_quote(mender);
            continue;
        }
        if (escape == SCAN_NONE) {
            read_escape(mender, '\\');
        }
        if (marker == SCAN_WHOLE) {
            read_after_quote(mender, '}');
            continue; // That may have ended the whole value.
        }
        bool is_gap = mender->state <= MENDER_AFTER_VALUE && scan_is_space(byte);
        if (is_gap) {
            put_byte(mender, byte);
        }
        scan_take(text, is_gap || readers[mender->state](mender, byte));
    }
    bool may_change = mender->holds || mender->has_comma || mender->state == MENDER_AFTER_QUOTE;
    if (mender->state == MENDER_DONE || !may_change) {
        release(mender, out);
    }
    return mender->state == MENDER_DONE;
}

bool json_mender_finish(JsonMender *mender, bool cut_off, Bytes *out) {
    bool ends_scalar = !cut_off && !mender->is_key;
    if (ends_scalar && mender->state == MENDER_IN_WORD) {
        end_word(mender);
    } else if (cut_off && mender->is_key && mender->state == MENDER_IN_WORD) {
        mender->pending.length = mender->mark; // With no quotes, it would begin no JSON.
    } else if (ends_scalar && mender->state == MENDER_AFTER_QUOTE) {
        read_after_quote(mender, '}');
    }
    if (!cut_off && mender->state == MENDER_AFTER_VALUE) {
        close_all(mender);
    }
    release(mender, out);
    return mender->state == MENDER_DONE && !mender->is_broken;
}

bool json_mend(const json_t *types, Slice text, Bytes *out) {
    JsonMender mender;
    json_mender_init(&mender, types);
    return mend_whole(&mender, scan_without_last_space(text), out);
}
