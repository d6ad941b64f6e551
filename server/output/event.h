// What a reply is made of, whatever its protocol. A choice's events come in the order in which the
// model wrote them, mixed with those of other choices.
#pragma once

#include "engine/engine.h"
#include "server/base/api_error.h"
#include "server/base/token_counts.h"

typedef enum {
    OUTPUT_PROMPT_TOKEN, // Echoed or scored. Only a prompt's first choice gets those with scores.
    OUTPUT_TOKEN,        // Generated. Whatever text it completes comes next.
    OUTPUT_TEXT,
    OUTPUT_REASONING,
    OUTPUT_CALL,      // A tool call begins, and `text` is its name.
    OUTPUT_ARGUMENTS, // A piece of the JSON of the last call's.
    OUTPUT_END,       // Of the choice. `text` is the stop string that ended it, or empty.
    OUTPUT_FLUSH,     // The choice has no more until the engine's next event.
    OUTPUT_VECTOR,    // A pooled input's one event.
    OUTPUT_USAGE,     // Ends the reply, once the ledger has its row.
    OUTPUT_ERROR,     // Ends a stream that cannot finish.
} OutputKind;

// What it points to lasts only while it is being rendered.
typedef struct {
    OutputKind kind;
    size_t choice;
    Slice text; // Whole characters.
    union {
        struct {
            TokenLogprob token;
            const TokenLogprob *top; // As many as were asked for.
            int32_t rank;            // Of a prompt's token among all, from 1.
            bool is_scored;          // Nothing predicts a prompt's first token.
            size_t offset;           // Characters of the choice's text before the token.
        };
        Slice call_id;
        struct {
            Finish finish; // FINISH_STOP or FINISH_LENGTH.
            bool ends_in_calls;
        };
        struct {
            const float *vector;
            int32_t width;
        };
        TokenCounts usage; // Of all the choices together.
        const ApiError *error;
    };
} OutputEvent;

typedef struct {
    void (*render)(void *renderer, const OutputEvent *event);
    void *renderer;
} OutputSink;
