// The ways in which models mark their reasoning and write their tool calls.
#pragma once

#include "engine/text/grammar/notation.h"

#define GEMMA_QUOTE "<|\"|>"

typedef struct {
    const char *names; // For --reasoning-parser, as words.
    const char *opening;
    const char *closing;
    bool recurs; // The model may open it again, within its answer.
} ReasoningSyntax;

// Every syntax reads a call that is a JSON object with a name and arguments. This is what else.
typedef enum {
    CALL_BODY_OBJECT,
    CALL_BODY_NAMED,   // A bare name, markup, and then the arguments in JSON.
    CALL_BODY_PYTHON,  // name(key='value')
    CALL_BODY_TAGS,    // <function=name><parameter=key>value</parameter></function>
    CALL_BODY_PAIRS,   // name<arg_key>key</arg_key><arg_value>value</arg_value>
    CALL_BODY_HARMONY, // A message with a recipient. The whole turn is then in Harmony.
} CallBody;

typedef enum {
    CALL_ID_RANDOM,
    CALL_ID_NINE,     // Nine letters and digits. Mistral's templates refuse any other.
    CALL_ID_NUMBERED, // functions.NAME:N, which Kimi expects to find in a history.
} CallIdStyle;

// One call: before_name NAME before_arguments ARGUMENTS after
typedef struct {
    const char *before_name;
    const char *before_arguments;
    const char *after;
} CallFrame;

// What a grammar makes a model write: opening first CALL [between CALL ...] last
typedef struct {
    const char *first;
    CallFrame call; // With its arguments in JSON.
    const char *between;
    const char *last;
} CallLayout;

// For a model whose arguments are not JSON. JSON stands in where a schema needs more than it has.
typedef struct {
    CallFrame call;
    Notation arguments;
} CallNotation;

typedef struct {
    const char *names;    // For --tool-call-parser, as words.
    const char *clues[5]; // Any one shows that a template uses it.
    const char *opening;  // NULL if a call has no markup, and so can only begin the answer.
    const char *closing;  // NULL if calls run to the end of the turn.
    const char *inner[5]; // The markers that stand between those two.
    CallBody body;
    CallIdStyle id_style;
    CallLayout layout;
    const CallNotation *notation; // May be NULL.
} CallSyntax;
