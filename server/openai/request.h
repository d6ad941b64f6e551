// A request to /v1/completions or /v1/chat/completions, checked and tokenized.
#pragma once

#include "engine/engine.h"
#include "server/openai/api_error.h"
#include "server/openai/stop_strings.h"

typedef struct {
    TokenList tokens;
    Bytes echo; // Its text, if the reply repeats it.
    int32_t max_tokens;
} Prompt;

typedef struct {
    bool chat;
    Prompt *prompts; // One for each choice of the reply.
    size_t prompt_count;

    int32_t min_tokens;
    TokenList stop_tokens;
    StopStrings stop_strings;
    bool ignore_eos;
    Sampling sampling;
    bool seeded;
    TokenBias *biases;
    int32_t bias_count;
    Rule *rule;             // What the reply must match, or NULL. Compiling it takes it away.
    const char *rule_field; // Which a fault in it is blamed on.
    Grammar *grammar;
    Bytes cache_salt;
    int32_t priority;

    int32_t top_logprobs; // -1 for no logprobs.
    bool echo;
    bool stream;
    bool include_usage;
    bool continuous_usage;
} Request;

// Whether or not this succeeds, the caller frees `request`.
Status request_read(const EngineInfo *info, const json_t *body, bool chat, Request *request,
                    ApiError *error);
void request_free(Request *request);

// What the engine needs for one prompt, less its owner and tenant. It points into `request`.
GenerationRequest request_generation(const Request *request, size_t index);
// The field that holds the prompts.
const char *request_prompt_field(const Request *request);
