#include "server/openai/chat/call_reader.h"

#include <string.h>

#include "config/base/memory.h"
#include "server/openai/body.h"
#include "server/openai/chat/python_call.h"
#include "server/openai/chat/scan.h"
#include "server/openai/chat/tagged_call.h"

// What may stand around the calls of a list, besides markers.
static const char separators[] = " \t\r\n[],;";

void call_reader_init(CallReader *reader, Turn *turn) {
    const CallSyntax *syntax = turn->form->calls;
    *reader = (CallReader){
        .turn = turn,
        .syntax = syntax,
        .state = syntax->opening != NULL ? CALL_READER_IN_TEXT : CALL_READER_BETWEEN_CALLS,
    };
}

void call_reader_free(CallReader *reader) {
    bytes_free(&reader->text);
    bytes_free(&reader->gap);
    bytes_free(&reader->early_arguments);
}

// The text in hand.

static Slice unread(const CallReader *reader) {
    return (Slice){bytes_slice(&reader->text).data + reader->at, reader->text.length - reader->at};
}

static Slice read_since(const CallReader *reader, size_t start) {
    return (Slice){bytes_slice(&reader->text).data + start, reader->at - start};
}

// Reads up to `rest`, and returns whether there is more.
static bool advance_to(CallReader *reader, Slice rest) {
    reader->at = reader->text.length - rest.length;
    return rest.length > 0;
}

static void drop_read(CallReader *reader) {
    bytes_consume(&reader->text, reader->at);
    reader->at = 0;
}

// This and each function that reads returns false if it must wait for more text.
static bool enter(CallReader *reader, CallReaderState state) {
    reader->state = state;
    reader->start = reader->at;
    reader->place = (JsonPlace){0};
    return true;
}

static bool give_back_as_text(CallReader *reader) {
    scan_pass_text(read_since(reader, 0), &reader->gap, &reader->turn->content);
    drop_read(reader);
    reader->has_called = false;
    return enter(reader, CALL_READER_IN_TEXT);
}

// Skips one of the markers that may come inside a run of calls, if it is next and whole.
static ScanMatch skip_marker(CallReader *reader) {
    const CallSyntax *syntax = reader->syntax;
    Slice rest = unread(reader);
    ScanMatch best = SCAN_NONE;
    for (size_t i = 0; i <= COUNT_OF(syntax->inner); i++) {
        const char *marker = i < COUNT_OF(syntax->inner) ? syntax->inner[i] : syntax->opening;
        if (scan_skip(&rest, marker)) {
            advance_to(reader, rest);
            return SCAN_WHOLE;
        }
        best = scan_match(rest, marker) == SCAN_BEGUN ? SCAN_BEGUN : best;
    }
    return best;
}

// Returns whether the JSON value has ended. A marker ends one whose brackets were left open.
static bool read_json(CallReader *reader) {
    JsonPlace *place = &reader->place;
    while (reader->at < reader->text.length) {
        char byte = reader->text.data[reader->at];
        bool closes = byte == '}' || byte == ']';
        if (!place->quoted && (byte == '<' || (place->depth == 0 && (closes || byte == ',')))) {
            return true;
        }
        reader->at++;
        if (place->quoted) {
            closes = byte == '"' && !place->escaped;
            place->escaped = byte == '\\' && !place->escaped;
            place->quoted = !closes;
        } else {
            place->quoted = byte == '"';
            place->depth += (size_t)(byte == '{' || byte == '[') - closes;
        }
        if (closes && place->depth == 0) {
            return true;
        }
    }
    return false;
}

// Calls.

static void begin_call(CallReader *reader, Slice name) {
    turn_begin_call(reader->turn, name);
    bytes_free(&reader->gap);
    reader->is_named = true;
    reader->has_called = true;
}

static void add_arguments(CallReader *reader, Slice text) {
    Bytes *arguments = reader->is_named ? &reader->turn->arguments : &reader->early_arguments;
    bytes_append(arguments, text.data, text.length);
    reader->has_arguments = reader->has_arguments || text.length > 0;
}

static bool end_call(CallReader *reader) {
    bool was_named = reader->is_named;
    if (was_named && !reader->has_arguments) {
        add_arguments(reader, slice_of("{}"));
    }
    reader->is_named = false;
    reader->has_arguments = false;
    bytes_free(&reader->early_arguments);
    if (!was_named) {
        return give_back_as_text(reader);
    }
    bool may_call_again = reader->turn->form->tools.parallel;
    return enter(reader, may_call_again ? CALL_READER_BETWEEN_CALLS : CALL_READER_SATISFIED);
}

static bool read_text(CallReader *reader) {
    size_t length;
    scan_find(unread(reader), reader->syntax->opening, &length);
    reader->at += length;
    give_back_as_text(reader);
    bool opens = scan_match(unread(reader), reader->syntax->opening) == SCAN_WHOLE;
    return opens && enter(reader, CALL_READER_BETWEEN_CALLS);
}

static bool read_between_calls(CallReader *reader) {
    const CallSyntax *syntax = reader->syntax;
    if (reader->has_called) {
        drop_read(reader);
    }
    Slice rest = unread(reader);
    if (scan_skip(&rest, syntax->closing)) {
        advance_to(reader, rest);
        if (reader->has_called) {
            drop_read(reader);
        }
        return give_back_as_text(reader);
    }
    ScanMatch marker = skip_marker(reader);
    if (marker != SCAN_NONE || rest.length == 0 ||
        scan_match(rest, syntax->closing) == SCAN_BEGUN) {
        return marker == SCAN_WHOLE;
    }
    if (memchr(separators, rest.data[0], sizeof separators - 1) != NULL) {
        reader->at++;
        return true;
    }
    reader->is_object = rest.data[0] == '{';
    if (reader->is_object) {
        reader->at++;
        return enter(reader, CALL_READER_BEFORE_KEY);
    }
    if (syntax->body == CALL_BODY_OBJECT) {
        return give_back_as_text(reader);
    }
    return enter(reader,
                 syntax->body == CALL_BODY_NAMED ? CALL_READER_IN_NAME : CALL_READER_GATHERING);
}

static bool read_arguments(CallReader *reader) {
    bool ended = read_json(reader);
    add_arguments(reader, read_since(reader, reader->start));
    drop_read(reader);
    reader->start = 0;
    return ended && (reader->is_object ? enter(reader, CALL_READER_BEFORE_KEY) : end_call(reader));
}

// A call as one JSON object.

static bool read_before_key(CallReader *reader) {
    Slice rest = unread(reader);
    scan_take_any(&rest, " \t\r\n,");
    if (!advance_to(reader, rest)) {
        return false;
    }
    if (rest.data[0] == '"') {
        return enter(reader, CALL_READER_IN_KEY);
    }
    reader->at += rest.data[0] == '}';
    return end_call(reader);
}

static bool read_key(CallReader *reader) {
    static const struct {
        const char *key;
        CallMember member;
    } members[] = {
        {"\"name\"", CALL_MEMBER_NAME},
        {"\"arguments\"", CALL_MEMBER_ARGUMENTS},
        {"\"parameters\"", CALL_MEMBER_ARGUMENTS},
        {"\"type\"", CALL_MEMBER_OTHER},
    };
    if (!read_json(reader)) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        if (slice_equal(read_since(reader, reader->start), slice_of(members[i].key))) {
            reader->member = members[i].member;
            return enter(reader, CALL_READER_BEFORE_VALUE);
        }
    }
    // With no markup to say otherwise, an object that has other keys is an answer in JSON.
    bool is_answer = reader->syntax->opening == NULL && !reader->is_named;
    reader->member = CALL_MEMBER_OTHER;
    return is_answer ? end_call(reader) : enter(reader, CALL_READER_BEFORE_VALUE);
}

static bool read_before_value(CallReader *reader) {
    Slice rest = unread(reader);
    scan_take_any(&rest, " \t\r\n:");
    if (!advance_to(reader, rest)) {
        return false;
    }
    if (reader->member == CALL_MEMBER_ARGUMENTS && reader->has_arguments) {
        reader->member = CALL_MEMBER_OTHER;
    }
    bool passes =
        reader->member == CALL_MEMBER_ARGUMENTS && reader->is_named && rest.data[0] == '{';
    return enter(reader, passes ? CALL_READER_IN_ARGUMENTS : CALL_READER_IN_VALUE);
}

// For the same reason, so is one whose name is no tool's.
static bool is_name(const CallReader *reader, const json_t *name) {
    return json_string_length(name) > 0 &&
           (reader->syntax->opening != NULL ||
            tools_find(&reader->turn->form->tools, field_slice(name)) != NULL);
}

static bool read_value(CallReader *reader) {
    if (!read_json(reader)) {
        return false;
    }
    Slice value = read_since(reader, reader->start);
    json_t *string = scan_match(value, "\"") == SCAN_WHOLE
                         ? json_loadb(value.data, value.length, JSON_DECODE_ANY, NULL)
                         : NULL;
    bool names = reader->member == CALL_MEMBER_NAME && !reader->is_named;
    if (names && is_name(reader, string)) {
        begin_call(reader, field_slice(string));
        add_arguments(reader, bytes_slice(&reader->early_arguments));
    } else if (reader->member == CALL_MEMBER_ARGUMENTS && scan_match(value, "null") == SCAN_NONE) {
        add_arguments(reader, string != NULL ? field_slice(string) : value);
    }
    json_decref(string);
    return names && !reader->is_named ? end_call(reader) : enter(reader, CALL_READER_BEFORE_KEY);
}

// A call as a bare name and then its arguments.

static bool read_name(CallReader *reader) {
    Slice rest = unread(reader);
    scan_take_name(&rest);
    if (!advance_to(reader, rest)) {
        return false;
    }
    Slice name = read_since(reader, reader->start);
    if (reader->syntax->id_style == CALL_ID_NUMBERED) {
        scan_skip(&name, "functions.");
        const char *colon = memrchr(name.data, ':', name.length);
        name.length = colon != NULL ? (size_t)(colon - name.data) : name.length;
    }
    ScanMatch marker = name.length > 0 ? skip_marker(reader) : SCAN_NONE;
    if (marker == SCAN_BEGUN) {
        return false;
    }
    if (marker == SCAN_NONE && (name.length == 0 || rest.data[0] != '{')) {
        return end_call(reader);
    }
    begin_call(reader, name);
    return enter(reader, CALL_READER_AFTER_NAME);
}

// An id of the model's own may come here, and is not kept.
static bool read_after_name(CallReader *reader) {
    Slice rest = unread(reader);
    scan_take_space(&rest);
    scan_take_name(&rest);
    size_t before = reader->at;
    if (!advance_to(reader, rest)) {
        return false;
    }
    if (rest.data[0] == '{') {
        return enter(reader, CALL_READER_IN_ARGUMENTS);
    }
    ScanMatch marker = skip_marker(reader);
    return reader->at > before || (marker == SCAN_NONE && end_call(reader));
}

// Calls that are not JSON.

// Leaves `text` at the first call that it cannot translate.
static void translate_calls(CallReader *reader, Slice *text) {
    const Tools *tools = &reader->turn->form->tools;
    bool translated = true;
    while (translated && reader->state != CALL_READER_SATISFIED) {
        scan_take_any(text, separators);
        Slice rest = *text;
        Slice name;
        Bytes arguments = {0};
        translated = reader->syntax->body == CALL_BODY_PYTHON
                         ? python_call_read(&rest, &name, &arguments)
                         : tagged_call_read(&rest, tools, &name, &arguments);
        if (translated) {
            *text = rest;
            begin_call(reader, name);
            add_arguments(reader, bytes_slice(&arguments));
            end_call(reader);
        }
        bytes_free(&arguments);
    }
}

static bool end_gathering(CallReader *reader) {
    size_t end = reader->at;
    Slice rest = read_since(reader, reader->start);
    translate_calls(reader, &rest);
    if (reader->state != CALL_READER_GATHERING) { // Only what follows the calls is left over.
        bytes_consume(&reader->text, end - rest.length);
        reader->at = rest.length;
    }
    if (reader->state == CALL_READER_SATISFIED) {
        return false;
    }
    return rest.length == 0 ? enter(reader, CALL_READER_BETWEEN_CALLS) : give_back_as_text(reader);
}

static bool read_gathering(CallReader *reader) {
    size_t length;
    ScanMatch closing = scan_find(unread(reader), reader->syntax->closing, &length);
    reader->at += length;
    return closing == SCAN_WHOLE && end_gathering(reader);
}

static bool ignore_the_rest(CallReader *reader) {
    reader->at = reader->text.length;
    drop_read(reader);
    return false;
}

void call_reader_add(CallReader *reader, Slice text) {
    static bool (*const readers[])(CallReader *) = {
        [CALL_READER_IN_TEXT] = read_text,
        [CALL_READER_BETWEEN_CALLS] = read_between_calls,
        [CALL_READER_BEFORE_KEY] = read_before_key,
        [CALL_READER_IN_KEY] = read_key,
        [CALL_READER_BEFORE_VALUE] = read_before_value,
        [CALL_READER_IN_VALUE] = read_value,
        [CALL_READER_IN_NAME] = read_name,
        [CALL_READER_AFTER_NAME] = read_after_name,
        [CALL_READER_IN_ARGUMENTS] = read_arguments,
        [CALL_READER_GATHERING] = read_gathering,
        [CALL_READER_SATISFIED] = ignore_the_rest,
    };
    bytes_append(&reader->text, text.data, text.length);
    while (readers[reader->state](reader)) {
    }
}

bool call_reader_finish(CallReader *reader, bool cut_off) {
    Turn *turn = reader->turn;
    if (reader->state == CALL_READER_GATHERING && cut_off) {
        Slice gathered = read_since(reader, reader->start);
        translate_calls(reader, &gathered);
    } else if (reader->state == CALL_READER_GATHERING) {
        end_gathering(reader);
    }
    bool is_whole = reader->state != CALL_READER_IN_ARGUMENTS;
    if (!cut_off && reader->is_named) {
        end_call(reader);
    } else if (!cut_off && reader->state != CALL_READER_SATISFIED) {
        reader->at = reader->text.length;
        give_back_as_text(reader);
    }
    if (turn->call_count == 0) {
        bytes_append(&turn->content, reader->gap.data, reader->gap.length);
    }
    return turn->call_count > 0 && is_whole;
}
