// One of a reply's choices. The engine's events go in: their tokens become text, which is cut at a
// stop string and split into the parts of a turn. Output events come out.
#pragma once

#include "server/base/utf8.h"
#include "server/output/splitter.h"
#include "server/request/request.h"

typedef struct {
    const Request *request;
    const Tokenizer *tokenizer;
    Utf8Decoder decoder;
    Bytes held;     // Text that may yet turn out to begin a stop string.
    Bytes released; // On its way to the splitter.
    Slice stop;     // The stop string that has ended it, if one has.
    Splitter splitter;
    Turn turn;
    size_t offset; // Characters before the next token.
    int32_t output_tokens;
} Choice;

// `request` must outlive the choice, which must not move.
void choice_init(Choice *choice, const Request *request, size_t index, const Tokenizer *tokenizer,
                 OutputSink sink);
void choice_free(Choice *choice);

// The choice must not have finished, nor the event tell of a cancellation or a failure. Returns how
// it has finished, which a stop string can make sooner than the engine does.
Finish choice_add(Choice *choice, const EngineEvent *event);
