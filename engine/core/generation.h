// One request inside the engine: how its tokens are chosen, and when it stops.
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "engine/core/prompt_images.h"
#include "engine/core/token_filter.h"
#include "engine/engine.h"
#include "engine/models/model.h"
#include "scheduler/scheduler.h"

typedef struct {
    int32_t ids[MODEL_MAX_END_TOKENS + 1]; // The model's, and the tokenizer's.
    int32_t count;
} EndTokens;

// What every generation of a model is made with.
typedef struct {
    EngineInfo info;
    EndTokens end_tokens;
    bool enable_prefix_caching;
    int32_t keep; // As in the settings.
    bool speculates;
    bool has_drafter;
} GenerationRules;

enum {
    GENERATION_MAX_STOP_TOKENS = ENGINE_MAX_STOP_TOKENS + MODEL_MAX_END_TOKENS + 1,
};

// A generation's place in its grammar, and the search for its next mask.
typedef struct {
    Matcher *matcher; // While it is live, if it has a grammar.
    uint32_t *mask;   // From its first search on.
    int64_t work;     // On `mask` so far.
    int32_t caution;  // Quick masks that it must find before it is planned ahead of them again.
} MaskState;

struct Generation {
    // The client has one, and so has each message on its way to the engine's thread: a cancel may
    // cross the final event.
    atomic_int references;

    EngineModel *model;
    const Adapter *adapter; // Or NULL.
    void *owner;
    int32_t tenant;
    PromptImages images;
    Sampling sampling;
    TokenBias *biases;
    int32_t bias_count;
    Grammar *grammar;
    TokenFilter *filter; // Or NULL.
    int32_t top_logprobs;
    int32_t min_tokens;
    Generation *leader; // Which it has a reference to, or NULL.
    int32_t stop_tokens[GENERATION_MAX_STOP_TOKENS];
    int32_t stop_token_count;
    PoolingRequest pooling;
    double submitted_at;

    // From submission to the final event, the rest belongs to the engine's thread.
    Sequence *sequence; // The scheduler's once it is added, and NULL once it has ended.
    MaskState constraint;
    bool is_live; // In the tracker.
    bool has_waited;
    bool has_reported;
    bool is_cancelled;
    GenerationUsage usage;
    float *pooled; // [pooled_count], once a pooling model has finished it.
    int32_t pooled_count;
    LIST_ENTRY(Generation) in_live;
    bool awaits_mask; // The scheduler holds it, and it is on the tracker's list of such.
    LIST_ENTRY(Generation) in_awaiting;
    LIST_HEAD(, Generation) followers; // Those that are waiting for it.
    bool awaits_leader;
    LIST_ENTRY(Generation) in_followers;
};

void generation_retain(Generation *generation);
bool generation_stops_at(const Generation *generation, int32_t token);
