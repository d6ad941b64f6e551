// The engine turns prompts into tokens, on a thread of its own. It is all that the server sees of
// the scheduler and the device. Any number of models share its device, its KV pool and its time.
//
// One client thread submits and cancels generations, and takes their events. Neither thread ever
// waits for the other. Every submitted generation gets exactly one final event.
#pragma once

#include "config/base/bytes.h"
#include "config/settings.h"
#include "engine/architecture/pooler.h"
#include "engine/image/image.h"
#include "engine/text/chat/chat_template.h"
#include "engine/text/grammar/cache.h"
#include "engine/text/tokenizer/tokenizer.h"
#include "kernels/sampling.h"
#include "scheduler/share.h"
#include "scheduler/stats.h"

typedef struct Adapter Adapter;
typedef struct Engine Engine;
typedef struct EngineModel EngineModel;
typedef struct Generation Generation;

enum {
    ENGINE_MAX_STOP_TOKENS = 64,
    ENGINE_PHRASE_END = -1,
};

// Fixed once the model is loaded, so any thread may read it.
typedef struct {
    const Tokenizer *tokenizer;
    const ChatTemplate *chat_template; // NULL if the model has none.
    const json_t *generation_config;   // NULL if the model has none.
    GrammarCache *grammars;
    const Processor *processor; // NULL unless the model takes images.
    const Pooler *pooler;       // NULL unless the model pools. It then generates nothing.
    int32_t vocabulary;
    int32_t max_model_len; // Prompt and output together. One such sequence fits in the pool.
    // If not 0, the context shifts: the prompt alone must fit, and max_tokens may be up to this.
    int32_t max_shifted_tokens;
    int32_t max_num_seqs;
    int32_t max_loras; // Adapters in one step. 0 if the model takes none.
    int32_t max_lora_rank;
    int32_t block_size;
    int32_t block_count;
    const char *kv_format;
} EngineInfo;

// Once the reasoning has had its tokens, its closing marker is made to follow. The markers must
// outlive the generation.
typedef struct {
    int32_t tokens;
    const char *opening; // NULL if the prompt has opened it.
    const char *closing; // NULL if there is no budget.
} ReasoningBudget;

// What a generation may not choose, whatever its grammar allows. Zeroed, that is nothing. One that
// is left with no token ends there.
typedef struct {
    uint32_t *allowed; // A mask of all that it may, or NULL.
    TokenList phrases; // That its output may not hold. Each is ids, and then ENGINE_PHRASE_END.
    ReasoningBudget budget;
} TokenRules;

// One input of a pooling model. It is a generation with a `max_tokens` of 0, and has one event:
// EVENT_END, with FINISH_LENGTH if it has its vector, or else EVENT_NAN.
typedef struct {
    int32_t second_text; // In a pair, the first token whose type is 1. Or else 0.
    int32_t unpooled;    // Under Pooler.excludes_prompt, the prompt's tokens. Fewer than all.
    int32_t dimensions;  // That an embedding is cut to before its activation, or 0.
    bool uses_activation;
} PoolingRequest;

typedef struct {
    EngineModel *model;
    const Adapter *adapter; // Of that model, or NULL.
    void *owner;            // Comes back in each event.
    int32_t tenant;
    Slice cache_salt;
    int32_t priority; // Within the tenant; the lowest goes first.

    const int32_t *prompt; // At least one id, each below the vocabulary's size.
    int32_t prompt_count;
    // Their rows fill, in order, the places of `image_token` in the prompt, which has as many.
    Image *const *images;
    int32_t image_count;
    int32_t image_token;
    int32_t max_tokens; // 0 only scores the prompt. EngineInfo has its limit.
    int32_t min_tokens;
    const int32_t *stop_tokens;
    int32_t stop_token_count;
    bool ignore_eos;
    Sampling sampling;
    bool needs_seed;         // The engine draws one, in place of the sampling's.
    const TokenBias *biases; // At most STEP_MAX_BIASES, each for a different token.
    int32_t bias_count;
    Grammar *grammar; // From EngineInfo.grammars, or NULL.
    TokenRules token_rules;
    int32_t top_logprobs; // -1 for no logprobs.
    bool score_prompt;    // Reports the logprobs of the prompt too.
    PoolingRequest pooling;

    // A prompt's first choice computes it for the others, even with prefix caching off. Each of
    // them names it, is created before it is submitted, is submitted after it, and waits until it
    // is past the prompt. They report no scores.
    bool has_followers;
    Generation *leader;
} GenerationRequest;

typedef enum {
    EVENT_PROMPT_SCORE, // Once for each prompt token after the first, in order, before any output.
    EVENT_TOKEN,
    EVENT_END, // No token: it was cancelled, failed, asked for none or has none left to choose.
    EVENT_NAN, // No token: the logits were NaN. This generation has failed, but the device has not.
    EVENT_TOO_COSTLY, // No token: its grammar is past a limit on work. It has failed.
    EVENT_NO_MEMORY,  // No token: memory could not be moved for its model. It has failed.
} EventKind;

typedef enum {
    FINISH_NONE, // More events follow.
    FINISH_STOP, // This event's token is a stop token or ends the turn, or the grammar is complete.
    FINISH_LENGTH,
    FINISH_CANCELLED,
    FINISH_FAILED, // As its kind says, or else the device failed: see engine_failure.
} Finish;

typedef struct {
    void *owner;
    EventKind kind;
    Finish finish;
    TokenLogprob token;
    const TokenLogprob *top;
    int32_t top_count; // As many as were asked for.
    int32_t rank;      // Of a prompt's token among all, from 1.
    // On a follower's first event: tokens of the prompt, before its last block, that were no longer
    // there to share and were computed again.
    int32_t repeated_tokens;
} EngineEvent;

// Valid after the final event.
typedef struct {
    int32_t prompt_tokens; // Computed or cached. Fewer than the prompt's if it was cut short.
    int32_t cached_tokens;
    int32_t output_tokens;
    double queue_seconds; // Until it was first scheduled.
} GenerationUsage;

// Called on the engine's thread, about once a step, when there are events to take.
typedef void EngineWake(void *context);

// Opens the device and starts the thread, with no model. `settings` must outlive the engine.
Status engine_open(const Settings *settings, EngineWake *wake, void *context, Engine **engine,
                   Error *error);
// Every submitted generation must have had its final event, and every load have ended. It unloads
// the models that are left.
void engine_close(Engine *engine);

// Fetches and loads a model, on the caller's thread, while the others go on serving. A failure
// leaves them as they were. `settings` must have the engine's devices, and last until the model is
// unloaded. No two loads share a block of the prefix cache.
Status engine_load(Engine *engine, const Settings *settings, EngineModel **model, Error *error);
// Every generation of the model must have been freed. It does not wait for the memory to be.
void engine_unload(EngineModel *model);

const EngineInfo *engine_info(const EngineModel *model);

// Fetches a LoRA adapter of the model and reads it into host memory, on the caller's thread, while
// the model serves. `source` is a folder, org/name or org/name@REVISION. No two loads share a block
// of the prefix cache, with each other or with the model alone.
Status adapter_load(EngineModel *model, const char *source, Adapter **adapter, Error *error);
// On any thread, once its generations have had their final events. It may outlast its model.
void adapter_free(Adapter *adapter);
// Of host memory.
size_t adapter_bytes(const Adapter *adapter);

// Copies the request and hashes its prompt, on any thread. STATUS_TOO_LARGE if the tenant's share
// of the pool can never hold the prompt.
Status generation_create(Engine *engine, const GenerationRequest *request, Generation **generation,
                         Error *error);
GenerationUsage generation_usage(const Generation *generation);
// After the final event of a pooling model's input: `*count` numbers, or NULL if it ended early.
const float *generation_pooled(const Generation *generation, int32_t *count);
// Before it is submitted, or after its final event.
void generation_free(Generation *generation);

// No generation that is created from now on shares blocks with an earlier one.
void engine_reset_prefix_cache(Engine *engine);
// It holds for all the tenant's generations, even those that are running.
void engine_set_share(Engine *engine, TenantShare share);
// No step is planned with only some of them known.
void engine_submit(Engine *engine, Generation *const *generations, size_t count);
// Any number of times, even before the generation is submitted, until it is freed. Events already
// on their way still arrive, and one of them may be the final one.
void engine_cancel(Engine *engine, Generation *generation);
// Returns how many events there are. They last until the next call.
size_t engine_take_events(Engine *engine, const EngineEvent **events);

// These three are as of the last step. The first counts all models, and those unloaded too.
SchedulerStats engine_stats(Engine *engine);
ModelStats engine_model_stats(const EngineModel *model);
SchedulerLoad engine_tenant_load(Engine *engine, int32_t tenant);
// Whether its thread is waiting for a message or for weights, and so is not stuck in a step.
bool engine_is_idle(Engine *engine);
// Why the device failed, or NULL while it has not. From then on every generation fails.
const char *engine_failure(Engine *engine);

// For `pagoda inspect`: the model's family, shapes and formats, and what fits on the device.
Status engine_inspect(const Settings *settings, Bytes *report, Error *error);
