// How a model marks its reasoning and writes its tool calls. Each syntax is a row in a table, and
// a model's rows are found by rendering a call with its chat template.
#pragma once

#include "engine/engine.h"

typedef struct {
    const char *names[3]; // For --reasoning-parser.
    const char *opening;
    const char *closing;
} ReasoningSyntax;

// Every syntax reads a call that is a JSON object with a name and arguments. This is what else.
typedef enum {
    CALL_BODY_OBJECT,
    CALL_BODY_NAMED,  // A bare name, markup, and then the arguments in JSON.
    CALL_BODY_PYTHON, // name(key='value')
    CALL_BODY_TAGS,   // <function=name><parameter=key>value</parameter></function>
} CallBody;

typedef enum {
    CALL_ID_RANDOM,
    CALL_ID_NINE,     // Nine letters and digits. Mistral's templates refuse any other.
    CALL_ID_NUMBERED, // functions.NAME:N, which Kimi expects to find in a history.
} CallIdStyle;

// What a grammar makes a model write:
//   opening first before_name NAME before_arguments ARGUMENTS after [between before_name ...] last
typedef struct {
    const char *first;
    const char *before_name;
    const char *before_arguments;
    const char *after;
    const char *between;
    const char *last;
} CallLayout;

typedef struct {
    const char *names[3]; // For --tool-call-parser.
    const char *clues[3]; // Any one shows that a template uses it.
    const char *opening;  // NULL if a call has no markup, and so can only begin the answer.
    const char *closing;  // NULL if calls run to the end of the turn.
    const char *inner[3]; // The markers that stand between those two.
    CallBody body;
    CallIdStyle id_style;
    CallLayout layout;
} CallSyntax;

typedef struct {
    const ReasoningSyntax *reasoning; // NULL if the model does not reason.
    bool has_reasoning_token;         // Its opening marker is one token of the vocabulary.
    const CallSyntax *calls;
    bool calls_are_foreign;  // Its own syntax is not in the table. It can only be made to call.
    bool calls_are_content;  // Its template knows of calls, but leaves a history's out.
    bool one_call_a_message; // Its template refuses more.
    bool one_system_message; // Its template refuses two in a row.
    bool one_user_message;   // The same.
    bool refuses_silence;    // An assistant's message with neither text nor calls.
    bool needs_parts;        // Its template shows no content that is not a list of parts.
} Dialect;

// NULL if there is none of that name.
const CallSyntax *dialect_named_calls(const char *name);
// Refuses a parser's name that is not in the tables.
Status dialect_check_settings(const Settings *settings, Error *error);
// Logs what it finds.
Dialect dialect_find(const EngineInfo *info, const Settings *settings);
