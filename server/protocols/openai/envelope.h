// The renderer that completions and chat share: an object with `choices` and `usage`, or a stream
// of such objects. Each of the two says only what is inside a choice.
#pragma once

#include "server/output/protocol.h"
#include "server/protocols/openai/prompt_report.h"

enum {
    DRAFT_LOGPROB_LISTS = 4,
};

// What a choice has gathered since it was last written: a token's worth in a stream, or else all.
typedef struct {
    Bytes text;
    Bytes reasoning;
    Bytes calls;     // Items of `tool_calls` as JSON. The last lacks its arguments.
    Bytes arguments; // Of the last call.
    Bytes logprobs[DRAFT_LOGPROB_LISTS]; // Items of lists, as JSON.
    Bytes token_ids;                     // Likewise.
    size_t call_count;
    size_t counted; // Its part of the envelope's size.
    int32_t output_tokens;
    const char *ending; // From `finish_reason` on, or NULL while it has none.
    bool begun;         // It has been written before.
} ChoiceDraft;

typedef struct Envelope Envelope;

typedef struct {
    const char *whole_object;
    const char *streamed_object;
    void (*add_logprobs)(const Envelope *envelope, const OutputEvent *token, Bytes *lists);
    void (*begin_call)(const Request *request, ChoiceDraft *draft, const OutputEvent *call);
    // Writes the members between `index` and `logprobs`, and empties what they came from.
    void (*write)(const Request *request, ChoiceDraft *draft, Bytes *out);
    const char *logprob_keys[DRAFT_LOGPROB_LISTS]; // Each with the punctuation around it.
    bool holds_prompt; // A prompt's ids and logprobs go in each of its choices, not beside them.
} ChoiceFormat;

struct Envelope {
    const ChoiceFormat *format;
    const Request *request;
    const Tokenizer *tokenizer;
    Bytes *out;
    Bytes opening; // Of the object, or of each event, as far as the first choice.
    ChoiceDraft *drafts;
    ChoiceDraft *scores; // By prompt, if further choices echo it: the logprobs that its first got.
    PromptReport *reports; // By prompt.
    size_t begun_count;    // In a stream: the choices before this index have been written.
    size_t size;
};

// Reads vLLM's fields that add token ids and a prompt's logprobs to the reply.
Status envelope_read_fields(const json_t *body, Request *request, ApiError *error);

// A Protocol's functions of the same names.
Envelope *envelope_open(const ChoiceFormat *format, ReplyContext context);
void envelope_render(void *renderer, const OutputEvent *event);
size_t envelope_size(const void *renderer);
void envelope_close(void *renderer);
