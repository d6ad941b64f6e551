// The assistant's turn in a reply: its reasoning, its answer and its calls. Its readers append to
// it, and it passes that on as events.
#pragma once

#include "server/chat/turn_form.h"
#include "server/output/event.h"

// Zeroed but for its first three fields, it is empty.
typedef struct {
    const TurnForm *form;
    OutputSink sink; // If zeroed, the turn only gathers.
    size_t choice;

    Bytes reasoning;
    Bytes content;
    Bytes arguments; // Of the last call.
    size_t call_count;
    // Tokens are of the kind that is passed on next, since any of them may be held back.
    int32_t unsorted_tokens;
    int32_t reasoning_tokens;
} Turn;

// Arguments that are appended from now on are this call's.
void turn_begin_call(Turn *turn, Slice name);
// Passes on what has been appended.
void turn_flush(Turn *turn);
void turn_free(Turn *turn);
