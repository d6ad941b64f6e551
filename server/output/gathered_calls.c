// Reads calls that are not JSON, which are gathered and then translated.
#include <string.h>

#include "config/base/memory.h"
#include "server/output/call_forms.h"
#include "server/output/python_call.h"
#include "server/output/tagged_call.h"

bool reader_read_tag(CallReader *reader) {
    Slice name;
    ScanMatch match = tagged_call_match(reader_unread(reader), &name);
    if (match == SCAN_WHOLE && reader_may_call(reader, name)) {
        return reader_enter(reader, CALL_READER_GATHERING);
    }
    return match != SCAN_BEGUN && reader_end_call(reader);
}

// Leaves the reader at the end of the last call that it could translate, if there is one.
static void translate_calls(CallReader *reader) {
    const Tools *tools = &reader->turn->form->tools;
    Slice rest = reader_read_since(reader, reader->start);
    const char *end = NULL;
    for (bool goes_on = true; goes_on && (end == NULL || tools->parallel);) {
        scan_take_any(&rest, CALL_SEPARATORS);
        Slice name;
        Bytes arguments = {0};
        goes_on = (reader->body == CALL_BODY_PYTHON ? python_call_read(&rest, &name, &arguments)
                   : reader->body == CALL_BODY_PAIRS
                       ? tagged_call_read_pairs(&rest, tools, &name, &arguments)
                       : tagged_call_read(&rest, tools, &name, &arguments)) &&
                  reader_may_call(reader, name);
        if (goes_on) {
            end = rest.data;
            reader_begin_call(reader, name);
            reader_add_arguments(reader, bytes_slice(&arguments));
        }
        bytes_free(&arguments);
    }
    reader->at = end != NULL ? (size_t)(end - reader->text.data) : reader->at;
}

static bool end_gathering(CallReader *reader) {
    translate_calls(reader);
    return reader_end_call(reader);
}

static bool gathered_ends_with(const CallReader *reader, const char *marker) {
    return scan_ends_with(scan_without_last_space(reader_read_since(reader, reader->start)),
                          marker);
}

// A value may hold markers, so one ends a call only where the call could end.
static bool may_end_before(const CallReader *reader, const char *marker) {
    bool is_closing = marker == reader->syntax->closing;
    if (reader->body == CALL_BODY_PYTHON) {
        return is_closing || gathered_ends_with(reader, ")") || gathered_ends_with(reader, "]");
    }
    if (reader->body == CALL_BODY_PAIRS) {
        Slice gathered = scan_without_last_space(reader_read_since(reader, reader->start));
        return is_closing && (gathered.length == reader->name_length ||
                              scan_ends_with(gathered, PAIRED_VALUE_CLOSING));
    }
    return gathered_ends_with(reader, TAGGED_CALL_CLOSING) ||
           (is_closing && gathered_ends_with(reader, TAGGED_VALUE_CLOSING));
}

// Whether the next byte ends </function>, and that follows a value's closing tag or the call's own.
static bool closes_tags(const CallReader *reader) {
    Slice text = reader_read_since(reader, reader->start);
    text.length++;
    if (reader->body != CALL_BODY_TAGS || !scan_ends_with(text, TAGGED_CALL_CLOSING)) {
        return false;
    }
    text = scan_without_last_space((Slice){text.data, text.length - strlen(TAGGED_CALL_CLOSING)});
    return scan_ends_with(text, TAGGED_VALUE_CLOSING) ||
           memchr(text.data, '>', text.length) == &text.data[text.length - 1];
}

bool reader_read_gathering(CallReader *reader) {
    const char *markers[] = {reader->syntax->closing, reader->syntax->opening, TAGGED_CALL_OPENING};
    for (; reader->at < reader->text.length; reader->at++) {
        Slice rest = reader_unread(reader);
        for (size_t i = 0; i < COUNT_OF(markers); i++) {
            ScanMatch match = scan_match(rest, markers[i]);
            if (match != SCAN_NONE && may_end_before(reader, markers[i])) {
                return match == SCAN_WHOLE && end_gathering(reader);
            }
        }
        if (closes_tags(reader)) {
            reader->at++;
            return end_gathering(reader);
        }
    }
    return false;
}

void reader_finish_gathering(CallReader *reader, bool cut_off) {
    reader->at = reader->text.length;
    if (!cut_off) {
        end_gathering(reader);
        call_reader_add(reader, slice_of(""));
    } else if (reader->body == CALL_BODY_PYTHON) {
        translate_calls(reader);
    }
}
