// Reads a call that is a bare name, and then its arguments.
#include "server/output/call_forms.h"

bool reader_read_name(CallReader *reader) {
    Slice rest = reader_unread(reader);
    scan_take_name(&rest);
    if (!reader_advance_to(reader, rest)) {
        return false;
    }
    Slice name = reader_read_since(reader, reader->start);
    reader->name_length = name.length;
    CallBody own = reader->syntax->body;
    reader->body = own == CALL_BODY_PYTHON || rest.data[0] == '(' ? CALL_BODY_PYTHON
                   : own == CALL_BODY_PAIRS                       ? own
                                                                  : CALL_BODY_NAMED;
    // Space may follow only a name that is known, since it also follows every word of prose.
    bool may_go_on = !scan_is_space(rest.data[0]) ||
                     reader_find_tool(reader, &(Slice){name.data, name.length}) != NULL;
    reader->state = CALL_READER_AFTER_NAME;
    return (may_go_on && reader_may_call(reader, name)) || reader_end_call(reader);
}

bool reader_read_after_name(CallReader *reader) {
    Slice rest = reader_unread(reader);
    scan_take_space(&rest);
    if (!reader_advance_to(reader, rest)) {
        return false;
    }
    if ((rest.data[0] == '(' && reader->body == CALL_BODY_PYTHON) ||
        (rest.data[0] == '<' && reader->body == CALL_BODY_PAIRS)) {
        reader->state = CALL_READER_GATHERING;
        return true;
    }
    ScanMatch marker = reader_skip_marker(reader);
    if (marker == SCAN_BEGUN) {
        return false;
    }
    if (marker == SCAN_NONE && rest.data[0] != '{') {
        return reader_end_call(reader);
    }
    reader_begin_call(reader, (Slice){reader->text.data + reader->start, reader->name_length});
    return reader_enter(reader, CALL_READER_BEFORE_ARGUMENTS);
}

bool reader_read_before_arguments(CallReader *reader) {
    Slice rest = reader_unread(reader);
    scan_take_space(&rest);
    scan_take_name(&rest);
    size_t before = reader->at;
    if (!reader_advance_to(reader, rest)) {
        return false;
    }
    if (rest.data[0] == '{') {
        return reader_begin_arguments(reader);
    }
    if (rest.data[0] == '"') {
        return reader_enter(reader, CALL_READER_IN_QUOTED_ARGUMENTS);
    }
    if (rest.data[0] == '`') {
        reader->is_fenced = true;
        reader->at++;
        return true;
    }
    ScanMatch marker = reader_skip_marker(reader);
    return reader->at > before || (marker == SCAN_NONE && reader_end_call(reader));
}

bool reader_read_quoted_arguments(CallReader *reader) {
    if (!reader_read_json(reader)) {
        return false;
    }
    reader_add_arguments(reader, reader_read_since(reader, reader->start));
    return reader_end_call(reader);
}
