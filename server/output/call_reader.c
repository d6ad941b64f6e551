#include "server/output/call_reader.h"

#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "server/output/call_forms.h"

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
    bytes_free(&reader->spare_arguments);
    json_mender_free(&reader->mender);
}

// The text in hand.

Slice reader_unread(const CallReader *reader) {
    return (Slice){bytes_slice(&reader->text).data + reader->at, reader->text.length - reader->at};
}

Slice reader_read_since(const CallReader *reader, size_t start) {
    return (Slice){bytes_slice(&reader->text).data + start, reader->at - start};
}

bool reader_advance_to(CallReader *reader, Slice rest) {
    reader->at = reader->text.length - rest.length;
    return rest.length > 0;
}

static void drop_read(CallReader *reader) {
    bytes_consume(&reader->text, reader->at);
    reader->at = 0;
}

bool reader_enter(CallReader *reader, CallReaderState state) {
    reader->state = state;
    reader->start = reader->at;
    reader->place = (JsonPlace){0};
    return true;
}

static bool give_back_as_text(CallReader *reader) {
    Slice text = reader_read_since(reader, 0);
    scan_pass_text(text, &reader->gap, &reader->turn->content);
    reader->follows_call = reader->follows_call && scan_is_blank(text);
    drop_read(reader);
    reader->has_called = false;
    reader->is_fenced = false;
    reader->is_stray = false;
    return reader_enter(reader, CALL_READER_IN_TEXT);
}

// Skips the longest of the markers that is next and whole, unless a longer one may yet be.
static ScanMatch skip_any(CallReader *reader, const char *const *markers, size_t count) {
    size_t longest = 0;
    for (size_t i = 0; i < count; i++) {
        ScanMatch match = scan_match(reader_unread(reader), markers[i]);
        if (match == SCAN_BEGUN) {
            return SCAN_BEGUN;
        }
        longest = match == SCAN_WHOLE ? MAX(longest, strlen(markers[i])) : longest;
    }
    reader->at += longest;
    return longest > 0 ? SCAN_WHOLE : SCAN_NONE;
}

ScanMatch reader_skip_marker(CallReader *reader) {
    const CallSyntax *syntax = reader->syntax;
    ScanMatch opening = skip_any(reader, &syntax->opening, 1);
    reader->was_opened = reader->was_opened || opening == SCAN_WHOLE;
    return opening != SCAN_NONE ? opening
                                : skip_any(reader, syntax->inner, COUNT_OF(syntax->inner));
}

// Skips what models put around calls, though no template shows it to them.
static ScanMatch skip_wrapper(CallReader *reader) {
    static const char *const fences[] = {"```", "```json", "```xml", "```tool_call",
                                         "```tool_code"};
    static const char *const tags[] = {
        "<tool_call>", "</tool_call>",    "<tool_calls>",     "</tool_calls>",  "<tools>",
        "</tools>",    "<function_call>", "</function_call>", "<|python_tag|>",
    };
    bool may_open_fence =
        reader->is_stray || (reader->syntax->opening != NULL && !reader->has_called);
    size_t count = reader->is_fenced ? 1 : may_open_fence ? COUNT_OF(fences) : 0;
    ScanMatch fence = skip_any(reader, fences, count);
    reader->is_fenced ^= fence == SCAN_WHOLE;
    return fence != SCAN_NONE ? fence
                              : skip_any(reader, tags, reader->is_stray ? COUNT_OF(tags) : 0);
}

bool reader_read_json(CallReader *reader) {
    JsonPlace *place = &reader->place;
    while (reader->at < reader->text.length) {
        char byte = reader->text.data[reader->at];
        bool closes = byte == '}' || byte == ']';
        if (place->quote == 0 && (byte == '<' || (place->depth == 0 && (closes || byte == ',')))) {
            return true;
        }
        reader->at++;
        if (place->quote != 0) {
            closes = byte == place->quote && !place->escaped;
            place->escaped = byte == '\\' && !place->escaped;
            place->quote = closes ? '\0' : place->quote;
        } else {
            place->quote = byte == '"' || byte == '\'' ? byte : '\0';
            place->depth += (size_t)(byte == '{' || byte == '[') - closes;
        }
        if (closes && place->depth == 0) {
            return true;
        }
    }
    return false;
}

// Calls.

bool reader_is_unmarked(const CallReader *reader) {
    return reader->syntax->opening == NULL || (reader->is_stray && !reader->was_opened);
}

const json_t *reader_find_tool(const CallReader *reader, Slice *name) {
    const Tools *tools = &reader->turn->form->tools;
    Slice bare = *name;
    scan_skip(&bare, "functions.");
    const char *colon = memrchr(bare.data, ':', bare.length);
    bare.length = colon != NULL ? (size_t)(colon - bare.data) : bare.length;
    bool is_numbered =
        reader->syntax->id_style == CALL_ID_NUMBERED && reader->body == CALL_BODY_NAMED;
    if (is_numbered || (tools_find(tools, *name) == NULL && tools_find(tools, bare) != NULL)) {
        *name = bare;
    }
    return tools_find(tools, *name);
}

bool reader_may_call(const CallReader *reader, Slice name) {
    const json_t *tool = reader_find_tool(reader, &name);
    if (reader->is_stray) {
        return tool != NULL && (reader->was_opened || !tools_is_strict(tool));
    }
    bool is_own_form = reader->body == CALL_BODY_OBJECT || reader->body == reader->syntax->body;
    return tool != NULL || (name.length > 0 && is_own_form && !reader_is_unmarked(reader));
}

void reader_begin_call(CallReader *reader, Slice name) {
    reader->types = reader_find_tool(reader, &name);
    turn_begin_call(reader->turn, name);
    bytes_free(&reader->gap);
    reader->is_named = true;
    reader->has_called = true;
    reader->follows_call = true;
}

void reader_add_arguments(CallReader *reader, Slice text) {
    Bytes mended = {0};
    json_t *no_types = json_object();
    json_mend(reader->types != NULL ? reader->types : no_types, text, &mended);
    json_decref(no_types);
    text = bytes_slice(&mended);
    json_t *value = scan_match(text, "{") != SCAN_WHOLE
                        ? json_loadb(text.data, text.length, JSON_DECODE_ANY, NULL)
                        : NULL;
    text = json_is_string(value) ? field_slice(value) : text;
    bool is_nothing = json_is_null(value) ||
                      (json_is_array(value) && json_array_size(value) == 0) || scan_is_blank(text);
    text = is_nothing ? slice_of("{}") : text;
    bytes_append(&reader->turn->arguments, text.data, text.length);
    reader->has_arguments = true;
    json_decref(value);
    bytes_free(&mended);
}

bool reader_end_call(CallReader *reader) {
    bool was_named = reader->is_named;
    if (was_named && !reader->has_arguments) {
        reader->is_doubtful |= reader->is_stray && !reader->was_opened;
        Bytes loose = {0};
        bytes_format(&loose, "{%s}", bytes_slice(&reader->spare_arguments).data);
        reader_add_arguments(reader, bytes_slice(&loose));
        bytes_free(&loose);
    }
    reader->is_named = false;
    reader->has_arguments = false;
    reader->quotes_arguments = false;
    reader->wrappers = 0;
    bytes_free(&reader->spare_arguments);
    if (!was_named) {
        return give_back_as_text(reader);
    }
    drop_read(reader);
    bool may_call_again = reader->turn->form->tools.parallel;
    return reader_enter(reader, may_call_again ? CALL_READER_BETWEEN_CALLS : CALL_READER_SATISFIED);
}

static bool read_text(CallReader *reader) {
    size_t length;
    scan_find(reader_unread(reader), reader->syntax->opening, &length);
    reader->at += length;
    give_back_as_text(reader);
    bool opens = scan_match(reader_unread(reader), reader->syntax->opening) == SCAN_WHOLE;
    return opens && reader_enter(reader, CALL_READER_BETWEEN_CALLS);
}

// Enters the state for the kind of call that `first` begins.
static bool begin_body(CallReader *reader, char first) {
    CallBody own = reader->syntax->body;
    if (first == '{') {
        reader->at++;
        reader->body = CALL_BODY_OBJECT;
        return reader_enter(reader, CALL_READER_BEFORE_KEY);
    }
    if (first == '<' && (reader->is_stray || reader->syntax->opening != NULL)) {
        reader->body = CALL_BODY_TAGS;
        return reader_enter(reader, CALL_READER_IN_TAG);
    }
    bool is_name_due = own == CALL_BODY_NAMED || own == CALL_BODY_PYTHON ||
                       own == CALL_BODY_PAIRS ||
                       (!reader_is_unmarked(reader) && !reader->has_called);
    return is_name_due ? reader_enter(reader, CALL_READER_IN_NAME) : give_back_as_text(reader);
}

static bool read_between_calls(CallReader *reader) {
    if (reader->has_called) {
        drop_read(reader);
    }
    ScanMatch closing = skip_any(reader, &reader->syntax->closing, 1);
    if (closing == SCAN_WHOLE && reader->has_called) {
        drop_read(reader);
    }
    if (closing == SCAN_WHOLE) {
        return (reader->is_fenced && reader->is_stray) || give_back_as_text(reader);
    }
    Slice rest = reader_unread(reader);
    ScanMatch marker = reader_skip_marker(reader);
    marker = marker == SCAN_NONE && closing == SCAN_NONE ? skip_wrapper(reader) : marker;
    if (marker != SCAN_NONE || closing == SCAN_BEGUN || rest.length == 0) {
        return marker == SCAN_WHOLE;
    }
    if (scan_is_among(rest.data[0], CALL_SEPARATORS) ||
        (rest.data[0] == '}' && reader->has_called)) {
        reader->at++;
        return true;
    }
    return begin_body(reader, rest.data[0]);
}

bool reader_begin_arguments(CallReader *reader) {
    json_mender_free(&reader->mender);
    json_mender_init(&reader->mender, reader->types);
    reader->has_arguments = true;
    return reader_enter(reader, CALL_READER_IN_ARGUMENTS);
}

static bool read_arguments(CallReader *reader) {
    Slice rest = reader_unread(reader);
    bool ended = json_mender_add(&reader->mender, &rest, &reader->turn->arguments);
    reader_advance_to(reader, rest);
    drop_read(reader);
    reader->is_doubtful |= reader->is_stray && reader->mender.is_broken;
    return ended && (reader->body == CALL_BODY_OBJECT ? reader_enter(reader, CALL_READER_BEFORE_KEY)
                                                      : reader_end_call(reader));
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
        [CALL_READER_BEFORE_KEY] = reader_read_before_key,
        [CALL_READER_IN_KEY] = reader_read_key,
        [CALL_READER_BEFORE_VALUE] = reader_read_before_value,
        [CALL_READER_IN_VALUE] = reader_read_value,
        [CALL_READER_IN_NAME] = reader_read_name,
        [CALL_READER_AFTER_NAME] = reader_read_after_name,
        [CALL_READER_BEFORE_ARGUMENTS] = reader_read_before_arguments,
        [CALL_READER_IN_QUOTED_ARGUMENTS] = reader_read_quoted_arguments,
        [CALL_READER_IN_TAG] = reader_read_tag,
        [CALL_READER_IN_ARGUMENTS] = read_arguments,
        [CALL_READER_GATHERING] = reader_read_gathering,
        [CALL_READER_SATISFIED] = ignore_the_rest,
    };
    bytes_append(&reader->text, text.data, text.length);
    while (readers[reader->state](reader)) {
    }
}

void call_reader_begin_stray(CallReader *reader) {
    call_reader_add_quoted(reader, slice_of(""));
    reader->is_stray = true;
    reader->was_opened = false;
    reader_enter(reader, CALL_READER_BETWEEN_CALLS);
}

void call_reader_add_quoted(CallReader *reader, Slice text) {
    bytes_append(&reader->text, text.data, text.length);
    reader->at = reader->text.length;
    give_back_as_text(reader);
}

bool call_reader_finish(CallReader *reader, bool cut_off) {
    Turn *turn = reader->turn;
    if (reader->state == CALL_READER_GATHERING) {
        reader_finish_gathering(reader, cut_off);
    }
    bool is_in_text = reader->state == CALL_READER_IN_QUOTED_ARGUMENTS ||
                      (reader->state == CALL_READER_IN_VALUE &&
                       reader->member == CALL_MEMBER_ARGUMENTS && reader->is_named);
    bool is_whole = reader->state == CALL_READER_IN_ARGUMENTS
                        ? json_mender_finish(&reader->mender, cut_off, &turn->arguments)
                        : !is_in_text;
    if (!cut_off && reader->is_named) {
        reader_end_call(reader);
    } else if (!cut_off && reader->state != CALL_READER_SATISFIED) {
        call_reader_add_quoted(reader, slice_of(""));
    }
    if (turn->call_count == 0) {
        bytes_append(&turn->content, reader->gap.data, reader->gap.length);
    }
    return turn->call_count > 0 && is_whole;
}
