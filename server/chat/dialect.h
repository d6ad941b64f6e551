// How a model marks its reasoning and writes its tool calls. Each syntax is a row in a table, and
// a model's rows are found by rendering a call with its chat template.
#pragma once

#include "engine/engine.h"
#include "server/chat/effort.h"
#include "server/chat/repairs.h"

typedef struct {
    const ReasoningSyntax *reasoning; // NULL if the model does not reason.
    bool has_reasoning_token;         // Its opening marker is one token of the vocabulary.
    const CallSyntax *calls;
    bool calls_are_known;   // The template shows that syntax, or a flag names it.
    bool calls_are_foreign; // Its own syntax is not in the table. It can only be made to call.
    Repairs repairs;        // What its template needs, in a request with no tools.
    Repairs repairs_with_tools;
    Efforts efforts; // Those that it takes.
} Dialect;

// NULL if there is none of that name.
const CallSyntax *dialect_named_calls(const char *name);
// Refuses a parser's name that is not in the tables.
Status dialect_check_settings(const Settings *settings, Error *error);
// Logs what it finds.
Dialect dialect_find(const EngineInfo *info, const Settings *settings);
