#pragma once

#include "server/chat/dialect.h"
#include "server/chat/tools.h"

// What a request leads us to expect of a turn. Zeroed, it is an answer and nothing else.
typedef struct {
    bool continues;  // The prompt holds its beginning.
    bool is_harmony; // Then its headers say what is reasoning, whatever the next three do.
    const ReasoningSyntax *reasoning; // NULL if there can be none.
    bool starts_in_reasoning;         // The prompt has opened it.
    bool has_reasoned;                // The prompt is past it, so it can only recur.
    bool hides_reasoning;
    const CallSyntax *calls; // NULL if there can be none.
    Tools tools;
    bool is_bound;        // A grammar fixes its form, so nothing that is out of place is a call.
    size_t earlier_calls; // In the conversation.
} TurnForm;
