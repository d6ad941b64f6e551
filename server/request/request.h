// A request for generation or pooling, checked and tokenized. Every protocol parses to this.
#pragma once

#include "server/chat/images.h"
#include "server/chat/turn_form.h"
#include "server/request/stop_strings.h"
#include "server/request/truncation.h"

typedef struct {
    TokenList tokens;
    Bytes echo; // Its text, if the reply repeats it.
    int32_t max_tokens;
    PoolingRequest pooling;
} Prompt;

typedef struct {
    const char *prompt_field; // Which a fault in a prompt is blamed on.
    Prompt *prompts;
    size_t prompt_count;
    Truncation truncation;
    int32_t choices_a_prompt; // `n`. A prompt's choices are next to one another.
    size_t choice_count;
    TurnForm turn;    // A chat's.
    ImageList images; // A chat's.
    bool starts_text; // The reply is a text of its own, and does not carry on from the prompt.

    int32_t ceiling; // On output tokens, as it was asked for, or negative.
    int32_t min_tokens;
    TokenList stop_tokens;
    StopStrings stop_strings;
    bool ignore_eos;
    Sampling sampling;
    bool seeded;
    TokenBias *biases;
    int32_t bias_count;
    Rule *rule;             // What the reply must match, or NULL. Compiling it takes it away.
    Rule *fallback_rule;    // For when that cannot be compiled, or NULL.
    const char *rule_field; // Which a fault in it is blamed on.
    Grammar *grammar;
    TokenRules token_rules;
    Bytes cache_salt;
    int32_t priority;

    int32_t top_logprobs;    // -1 for no logprobs.
    int32_t prompt_logprobs; // Likewise, for the prompt's tokens as a list of their own.
    bool returns_token_ids;
    bool spells_ids; // Logprobs name a token by its id.
    bool echo;
    bool skips_control_tokens;
    bool stream;
    bool include_usage;
    bool continuous_usage;

    void *notes; // What its protocol's parser leaves for the renderer, or NULL.
    void (*free_notes)(void *notes);
} Request;

typedef Status RequestReader(const ServedModel *model, const json_t *body, Request *request,
                             ApiError *error);

// Reads the fields that protocols share, such as sampling, endings and `stream`, and then has
// `read_rest` read the prompts. Whether or not this succeeds, the caller frees `request`.
Status request_read(const ServedModel *model, const json_t *body, RequestReader *read_rest,
                    Request *request, ApiError *error);
// Makes the one prompt from `messages` and `tools` in OpenAI's chat form. A protocol that has
// another form translates its body to that, so that a conversation has the same tokens in all of
// them.
RequestReader request_read_conversation;

// `cache_salt` and `priority`, for a request that does not go through request_read.
Status request_read_scheduling(const json_t *body, Request *request, ApiError *error);

// For prompts of other kinds: add them empty, fill and fit each, and check them together.
Status request_add_prompts(const ServedModel *model, const json_t *body, size_t count,
                           Request *request, ApiError *error);
// Sets its max_tokens, which is `usual_tokens` if the request has no ceiling and there is room.
Status request_fit_prompt(const ServedModel *model, const Request *request, int32_t usual_tokens,
                          Prompt *prompt, ApiError *error);
Status request_check_totals(const Request *request, ApiError *error);

// Whether the body asks for the middle of a text to be filled in.
bool request_has_suffix(const json_t *body);

void request_free(Request *request);

const Prompt *request_prompt(const Request *request, size_t choice);
// What the engine needs for one choice, less its owner and tenant. It points into `request`.
GenerationRequest request_generation(const Request *request, size_t choice);
