// Reads a call that is one JSON object, with its name and arguments.
#include "config/base/field.h"
#include "config/base/words.h"
#include "server/output/call_forms.h"

bool reader_read_before_key(CallReader *reader) {
    Slice rest = reader_unread(reader);
    scan_take_any(&rest, reader->is_named ? " \t\r\n," : " \t\r\n,{");
    if (!reader_advance_to(reader, rest)) {
        return false;
    }
    char byte = rest.data[0];
    if (byte == '"' && reader->quotes_arguments) {
        reader->quotes_arguments = false;
        reader->at++;
        return true;
    }
    if (byte == '"' || byte == '\'') {
        return reader_enter(reader, CALL_READER_IN_KEY);
    }
    reader->at += byte == '}';
    return (byte == '}' && reader->wrappers-- > 0) || reader_end_call(reader);
}

static CallMember member_of(Slice key) {
    return words_have("name tool tool_name", key)                      ? CALL_MEMBER_NAME
           : words_have("function", key)                               ? CALL_MEMBER_FUNCTION
           : words_have("arguments parameters args params input", key) ? CALL_MEMBER_ARGUMENTS
           : words_have("type id", key)                                ? CALL_MEMBER_OTHER
                                                                       : CALL_MEMBER_LOOSE;
}

bool reader_read_key(CallReader *reader) {
    if (!reader_read_json(reader)) {
        return false;
    }
    Slice quoted = reader_read_since(reader, reader->start);
    Slice key = {quoted.data + 1, quoted.length - 2};
    reader->member = member_of(key);
    if (reader->member != CALL_MEMBER_LOOSE) {
        return reader_enter(reader, CALL_READER_BEFORE_VALUE);
    }
    // With no markup to say otherwise, an object that has other keys is an answer in JSON.
    if (reader_is_unmarked(reader) && !reader->is_named) {
        return reader_end_call(reader);
    }
    reader->is_doubtful |= reader->is_stray && !reader->was_opened;
    Kinds kinds =
        reader->is_named && reader->types != NULL ? argument_types_of(reader->types, key) : 0;
    if (kinds != 0 && kinds != KIND_ANY && !reader->has_arguments) {
        bytes_format(&reader->spare_arguments,
                     "%s%.*s: ", reader->spare_arguments.length > 0 ? ", " : "", (int)quoted.length,
                     quoted.data);
    } else {
        reader->member = CALL_MEMBER_OTHER;
    }
    return reader_enter(reader, CALL_READER_BEFORE_VALUE);
}

bool reader_read_before_value(CallReader *reader) {
    Slice rest = reader_unread(reader);
    scan_take_any(&rest, " \t\r\n:");
    if (!reader_advance_to(reader, rest)) {
        return false;
    }
    if (reader->member == CALL_MEMBER_FUNCTION && rest.data[0] == '{' && !reader->is_named) {
        reader->at++;
        reader->wrappers++;
        return reader_enter(reader, CALL_READER_BEFORE_KEY);
    }
    if (reader->member == CALL_MEMBER_ARGUMENTS && reader->has_arguments) {
        reader->member = CALL_MEMBER_OTHER;
    }
    if (reader->member != CALL_MEMBER_ARGUMENTS || !reader->is_named) {
        return reader_enter(reader, CALL_READER_IN_VALUE);
    }
    ScanMatch unescaped = scan_match(rest, "\"{\"");
    reader->quotes_arguments = unescaped == SCAN_WHOLE;
    reader->at += reader->quotes_arguments;
    if (reader->quotes_arguments || rest.data[0] == '{') {
        return reader_begin_arguments(reader);
    }
    return unescaped == SCAN_NONE && reader_enter(reader, CALL_READER_IN_VALUE);
}

static bool take_name(CallReader *reader, Slice value) {
    Bytes mended = {0};
    json_mend(NULL, value, &mended);
    json_t *name = json_loadb(bytes_slice(&mended).data, mended.length, JSON_DECODE_ANY, NULL);
    if (reader_may_call(reader, field_slice(name))) {
        reader_begin_call(reader, field_slice(name));
    }
    if (reader->is_named && reader->spare_arguments.length > 0) {
        reader_add_arguments(reader, bytes_slice(&reader->spare_arguments));
    }
    json_decref(name);
    bytes_free(&mended);
    return reader->is_named;
}

bool reader_read_value(CallReader *reader) {
    if (!reader_read_json(reader)) {
        return false;
    }
    Slice value = reader_read_since(reader, reader->start);
    CallMember member = reader->member;
    bool names =
        (member == CALL_MEMBER_NAME || member == CALL_MEMBER_FUNCTION) && !reader->is_named;
    if (names && !take_name(reader, value)) {
        return reader_end_call(reader);
    }
    if (member == CALL_MEMBER_ARGUMENTS && reader->is_named) {
        reader_add_arguments(reader, value);
    } else if (member == CALL_MEMBER_LOOSE ||
               (member == CALL_MEMBER_ARGUMENTS && reader->spare_arguments.length == 0)) {
        bytes_append(&reader->spare_arguments, value.data, value.length);
    }
    return reader_enter(reader, CALL_READER_BEFORE_KEY);
}
