// Picks the tool calls out of an answer as it arrives. A call counts from the moment its name is
// known, and JSON arguments then pass through as the model writes them. Until that moment the
// markup is held, so that it can be given back as text if it turns out to be no call.
#pragma once

#include "server/openai/chat/turn.h"

typedef enum {
    CALL_READER_IN_TEXT,
    CALL_READER_BETWEEN_CALLS,
    CALL_READER_BEFORE_KEY, // This and the next three are inside {"name": ..., "arguments": ...}.
    CALL_READER_IN_KEY,
    CALL_READER_BEFORE_VALUE,
    CALL_READER_IN_VALUE,
    CALL_READER_IN_NAME, // A bare one.
    CALL_READER_AFTER_NAME,
    CALL_READER_IN_ARGUMENTS,
    CALL_READER_GATHERING, // Calls that are not JSON, which are translated once they are whole.
    CALL_READER_SATISFIED, // The turn has the only call that it may have.
} CallReaderState;

typedef enum {
    CALL_MEMBER_NAME,
    CALL_MEMBER_ARGUMENTS,
    CALL_MEMBER_OTHER,
} CallMember;

// Enough of JSON to find where a value ends.
typedef struct {
    size_t depth;
    bool quoted;
    bool escaped;
} JsonPlace;

typedef struct {
    Turn *turn;
    const CallSyntax *syntax;
    CallReaderState state;
    Bytes text;      // All that has been neither passed on nor dropped.
    size_t at;       // How much of it has been read.
    size_t start;    // Where the key, value, name or gathered calls began.
    Bytes gap;       // White space that goes if a call follows.
    bool has_called; // Since the last text.

    // Of the call being read.
    bool is_object;
    bool is_named;
    bool has_arguments;
    CallMember member;
    JsonPlace place;
    Bytes early_arguments; // They came before the name.
} CallReader;

// These do as the splitter's functions of the same names.
void call_reader_init(CallReader *reader, Turn *turn);
void call_reader_free(CallReader *reader);
void call_reader_add(CallReader *reader, Slice text);
bool call_reader_finish(CallReader *reader, bool cut_off);
