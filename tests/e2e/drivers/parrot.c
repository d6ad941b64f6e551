// `pagoda serve` with a model whose words a test chooses. The tokenizer, the template, the
// scheduler, the pool, the step loop and the masks are real. The device alone is not: it repeats
// the prompt. A request's `priority` is its milliseconds between tokens, and its `cache_salt` may
// be:
//   "hold"  it stays in the queue until it is cancelled;
//   "say:"  and then the text to reply with, in place of the prompt, before the end of the turn.
//           It is cut off at the first token that its mask forbids;
//   "next:" and then such a text, for a later request that has no salt. They are taken in order;
//   "fail"  the device fails;
//   "maze"  its grammar proves too costly after one token;
//   "again" its further choices are counted as having computed the whole prompt again;
//   "hang"  the step that meets it lasts `priority` milliseconds;
//   "skip"  the server's clock jumps ahead by `priority` seconds;
//   "date"  the calendar is set to `priority` seconds since 1970;
//   "stall" it logs "stalled", and keeps its thread of the work pool until the clock has jumped.
// Prefix caching is off, so that a request's usage depends on no other, unless PARROT_CACHES is
// set.
//
// If the model's folder has parrot.json, it pools: that file has the members of a Pooler. An
// input's vector is made from all that the engine was asked, so it shows which tokens those were.
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "config/base/calendar.h"
#include "config/base/clock.h"
#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/base/text_pool.h"
#include "engine/core/model.h"
#include "scheduler/state.h"
#include "server/chat/scan.h"
#include "server/server.h"

// The Makefile has the linker send the library's calls of `name` to scripted_name.
#define WRAP(name)                                                                                 \
    __typeof__(name) real_##name __asm__("__real_" #name), scripted_##name __asm__("__"            \
                                                                                   "wrap_" #name)

WRAP(engine_load);
WRAP(engine_info);
WRAP(generation_create);
WRAP(generation_pooled);
WRAP(tracker_add);
WRAP(scheduler_cancel);
WRAP(scheduler_plan);
WRAP(scheduler_commit);
WRAP(runner_plan);
WRAP(runner_forward);
WRAP(runner_sample);
WRAP(runner_wait);

enum {
    CONTEXT_TOKENS = 1 << 16,
    POOL_TOKENS = 1 << 20,
    PROMPT_TOKENS_A_STEP = 64, // A prompt waits a step for each, so that a shorter one passes it.
};

// The clocks. These definitions keep the linker from taking the library's.

static atomic_int skipped_seconds;
static atomic_long calendar_shift;

double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec + skipped_seconds;
}

double calendar_seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)(now.tv_sec + calendar_shift) + 1e-9 * (double)now.tv_nsec;
}

// The engine, around the smallest model that has the tokenizer's vocabulary. It is never run.

static Status load_runner(Runner *runner, int32_t vocabulary, const Settings *asked, Error *error) {
    Settings settings = {
        .load_format = LOAD_FORMAT_DUMMY,
        .devices = {{.kind = DEVICE_CPU}},
        .threads = 1,
        .max_model_len = asked->max_model_len,
        .max_num_seqs = asked->max_num_seqs,
        .kv_cache_tokens = asked->kv_cache_tokens > 0 ? asked->kv_cache_tokens : POOL_TOKENS,
        .enable_lora = asked->enable_lora,
        .tenants = asked->tenants,
        .log = asked->log,
    };
    char folder[] = P_tmpdir "/pagoda-parrot-XXXXXX";
    INVARIANT(mkdtemp(folder) != NULL);
    char *file = memory_format("%s/config.json", folder);
    json_t *config = json_pack("{ss s[s] si si si si si si si sb}", "model_type", "llama",
                               "architectures", "LlamaForCausalLM", "vocab_size", vocabulary,
                               "max_position_embeddings", CONTEXT_TOKENS, "num_hidden_layers", 1,
                               "hidden_size", 32, "intermediate_size", 32, "num_attention_heads", 1,
                               "num_key_value_heads", 1, "tie_word_embeddings", true);
    INVARIANT(json_dump_file(config, file, 0) == 0);
    Status status = runner_open(runner, folder, &settings, error);
    INVARIANT(unlink(file) == 0 && rmdir(folder) == 0);
    json_decref(config);
    free(file);
    return status == STATUS_OK ? runner_load(runner, &settings, error) : status;
}

static Status load_parts(const Settings *settings, EngineParts *parts, Error *error) {
    TRY(tokenizer_load(settings->model, &parts->tokenizer, error));
    TRY(chat_template_load(settings->model, settings->chat_template,
                           tokenizer_named_tokens(parts->tokenizer), &parts->chat_template, error));
    return load_runner(&parts->runner, tokenizer_size(parts->tokenizer), settings, error);
}

// What the server is told of a model. It lasts as long as the program.
typedef struct Disguise {
    struct Disguise *earlier;
    const EngineModel *model;
    EngineInfo info;
    Pooler pooler;
    json_t *file;
} Disguise;

static _Atomic(Disguise *) latest_disguise;

static void disguise(const EngineModel *model, const char *folder) {
    AUTO_FREE char *path = memory_format("%s/parrot.json", folder);
    json_t *file = json_load_file(path, 0, NULL);
    Disguise *made = memory_allocate(1, sizeof *made);
    *made = (Disguise){latest_disguise, model, *real_engine_info(model), .file = file};
    made->pooler = (Pooler){
        .task = field_get(file, "labels") != NULL ? POOLER_CLASSIFY : POOLER_EMBED,
        .width = (int32_t)json_integer_value(field_get(file, "width")),
        .uses_activation = true,
        .labels = field_get(file, "labels"),
        .matryoshka_dimensions = field_get(file, "matryoshka_dimensions"),
        .prompts = field_get(file, "prompts"),
        .default_prompt = json_string_value(field_get(file, "default_prompt")),
        .lowers_case = json_is_true(field_get(file, "lowers_case")),
        .excludes_prompt = json_is_true(field_get(file, "excludes_prompt")),
    };
    made->info.pooler = file != NULL ? &made->pooler : NULL;
    latest_disguise = made;
}

const EngineInfo *scripted_engine_info(const EngineModel *model) {
    const Disguise *found = latest_disguise;
    while (found->model != model) {
        found = found->earlier;
    }
    return &found->info;
}

Status scripted_engine_load(Engine *engine, const Settings *settings, EngineModel **model,
                            Error *error) {
    engine_begin_load(engine); // Its runner never runs, and so stays apart.
    EngineParts parts = {0};
    Status status = load_parts(settings, &parts, error);
    if (status != STATUS_OK) {
        engine_abandon_load(engine, &parts);
        return status;
    }
    INVARIANT(parts.runner.steps_in_flight == 1);
    TRY(engine_end_load(engine, &parts, settings, model, error));
    disguise(*model, settings->model);
    return STATUS_OK;
}

// Scripts.

typedef enum {
    ACT_REPEAT,
    ACT_HOLD,
    ACT_FAIL,
    ACT_MAZE,
    ACT_AGAIN,
    ACT_HANG,
    ACT_SKIP,
    ACT_DATE,
    ACT_STALL,
    ACT_COUNT
} Act;

// It takes the place of its generation's seed, and lasts as long as the program.
typedef struct Script {
    struct Script *earlier;
    Act act;
    double seconds;    // Between tokens.
    TokenList words;   // If empty, the prompt is repeated.
    Sequence *held;    // From the first time that this file holds it, until it ends.
    bool is_forbidden; // Its mask rules out its next word.
    float *vector;
    int32_t width;
} Script;

static _Atomic(Script *) latest_script;

static Script *script_of(const Generation *generation) {
    return (Script *)(uintptr_t)generation->sampling.seed; // NOLINT(performance-no-int-to-ptr)
}

static Act read_act(Slice salt) {
    static const char *const names[ACT_COUNT] = {"",     "hold", "fail", "maze", "again",
                                                 "hang", "skip", "date", "stall"};
    Act act = ACT_COUNT - 1;
    while (act > ACT_REPEAT && !slice_equal(salt, slice_of(names[act]))) {
        act--;
    }
    return act;
}

static void act_in_work_pool(Act act, int32_t seconds) {
    if (act == ACT_SKIP) {
        skipped_seconds += seconds;
    } else if (act == ACT_DATE) {
        calendar_shift = seconds - time(NULL);
    } else if (act == ACT_STALL) {
        fputs("stalled\n", stderr);
        while (skipped_seconds == 0) {
            usleep(1000);
        }
    }
}

// Adds to the queue of replies, or takes from it. Returns the salt that the request is to act on.
static Slice pass_queue(Slice salt) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static TextPool queue;
    static size_t taken;
    pthread_mutex_lock(&lock);
    if (scan_skip(&salt, "next:")) {
        text_pool_keep(&queue, memory_format("say:%.*s", (int)salt.length, salt.data));
    } else if (salt.length == 0 && taken < queue.count) {
        salt = slice_of(queue.items[taken++]);
    }
    pthread_mutex_unlock(&lock);
    return salt;
}

static void make_vector(const GenerationRequest *request, const Pooler *pooler, Script *script) {
    PoolingRequest asked = request->pooling;
    double sum = asked.second_text / 2.0 + asked.unpooled / 4.0 + asked.uses_activation / 8.0;
    for (int32_t i = 0; i < request->prompt_count; i++) {
        sum += (i + 1.0) * (request->prompt[i] + 1);
    }
    script->width = asked.dimensions > 0 ? asked.dimensions : pooler->width;
    script->vector = memory_allocate((size_t)script->width, sizeof(float));
    for (int32_t i = 0; i < script->width; i++) {
        script->vector[i] = (float)sin(sum + i);
    }
}

const float *scripted_generation_pooled(const Generation *generation, int32_t *count) {
    *count = script_of(generation)->width;
    return script_of(generation)->vector;
}

Status scripted_generation_create(Engine *engine, const GenerationRequest *request,
                                  Generation **generation, Error *error) {
    Script *script = memory_allocate(1, sizeof *script);
    *script = (Script){.act = read_act(request->cache_salt), .seconds = 1e-3 * request->priority};
    script->earlier = atomic_exchange(&latest_script, script);
    act_in_work_pool(script->act, request->priority);
    Slice salt = pass_queue(request->cache_salt);
    if (scan_skip(&salt, "say:")) {
        const Tokenizer *tokenizer = engine_info(request->model)->tokenizer;
        TRY(tokenizer_encode(tokenizer, salt, false, &script->words, error));
        Slice end = slice_of(tokenizer_named_tokens(tokenizer)->eos);
        token_list_append(&script->words, tokenizer_find(tokenizer, end));
    }
    const Pooler *pooler = scripted_engine_info(request->model)->pooler;
    if (pooler != NULL) {
        make_vector(request, pooler, script);
    }
    GenerationRequest scripted = *request;
    scripted.pooling = (PoolingRequest){0};
    scripted.sampling.seed = (uintptr_t)script;
    scripted.needs_seed = false;
    scripted.priority = 0;
    scripted.ignore_eos = script->words.count == 0;
    return real_generation_create(engine, &scripted, generation, error);
}

// Steps, one at a time, on the engine's thread.

typedef struct {
    Script *script;
    Scheduler *scheduler;
    uint64_t due_step;
    double due_time;
} Hold;

static Hold *holds;
static size_t hold_count;
static size_t hold_capacity;
static const Plan *plan;
static const Plan empty_plan;
static StepBatch batch;
static StepResult *results;
static size_t result_capacity;
static uint64_t steps;

static void hold(Generation *generation, uint64_t step_count, double seconds) {
    Script *script = script_of(generation);
    script->held = generation->sequence;
    holds = memory_grow(holds, &hold_capacity, hold_count + 1, sizeof *holds);
    holds[hold_count++] = (Hold){script, generation->model->tracker.scheduler, steps + step_count,
                                 clock_seconds() + seconds};
    scheduler_hold(script->held);
}

static void release_due(double now) {
    size_t kept = 0;
    for (size_t i = 0; i < hold_count; i++) {
        if (steps < holds[i].due_step || now < holds[i].due_time) {
            holds[kept++] = holds[i];
        } else if (holds[i].script->held != NULL) {
            scheduler_release(holds[i].scheduler, holds[i].script->held);
        }
    }
    hold_count = kept;
}

void scripted_scheduler_cancel(Scheduler *scheduler, Sequence *sequence) {
    script_of(sequence->owner)->held = NULL;
    real_scheduler_cancel(scheduler, sequence);
}

void scripted_tracker_add(GenerationTracker *tracker, Generation *generation) {
    int32_t step_count = (generation->sequence->prompt_count - 1) / PROMPT_TOKENS_A_STEP;
    bool stays = script_of(generation)->act == ACT_HOLD;
    if (generation->leader == NULL && (stays || step_count > 0)) {
        hold(generation, step_count, stays ? INFINITY : 0);
    }
    real_tracker_add(tracker, generation);
}

// While all generations are held, the engine takes empty steps, or it would seem to be stuck.
const Plan *scripted_scheduler_plan(Scheduler *scheduler, double now) {
    SchedulerLoad load = scheduler_stats(scheduler).load;
    if (load.running + load.waiting == 0) {
        return real_scheduler_plan(scheduler, now);
    }
    release_due(now);
    plan = real_scheduler_plan(scheduler, now);
    plan = plan != NULL ? plan : &empty_plan;
    steps++;
    return plan;
}

void scripted_runner_plan(Runner *runner, const StepBatch *planned) {
    (void)runner;
    batch = *planned;
}

void scripted_runner_forward(Runner *runner) {
    (void)runner;
}

// `mask` may be NULL. Where it forbids a token of the prompt, the next that it allows is chosen.
static int32_t choose(const Sequence *sequence, int32_t index, const uint32_t *mask,
                      int32_t vocabulary) {
    Script *script = script_of(sequence->owner);
    if (script->words.count > 0) {
        int32_t word = script->words.ids[MIN((size_t)index, script->words.count - 1)];
        script->is_forbidden = mask != NULL && !STEP_MASK_ALLOWS(mask, word);
        return word;
    }
    int32_t token = sequence->tokens[index % sequence->prompt_count];
    while (mask != NULL && !STEP_MASK_ALLOWS(mask, token)) {
        token = (token + 1) % vocabulary;
    }
    return token;
}

void scripted_runner_sample(Runner *runner, int32_t sample_count, const uint32_t *masks,
                            int32_t mask_count) {
    (void)mask_count;
    int32_t vocabulary = runner->limits.vocabulary;
    results = memory_grow(results, &result_capacity, (size_t)sample_count, sizeof *results);
    const PlanItem *item = plan->items;
    for (int32_t i = 0; i < sample_count; i++) {
        const StepSample *sample = &batch.samples[i];
        results[i] = (StepResult){.chosen = {MAX(sample->scored_token, 0), -30}};
        for (int32_t top = 0; top < sample->top_logprobs; top++) {
            results[i].top[top] = (TokenLogprob){1000 + top, -1.0f - (float)top};
        }
        if (sample->scored_token != STEP_NO_TOKEN) {
            continue;
        }
        while (!item->chooses) {
            item++;
        }
        if (item->sequence->owner != NULL && !item->is_retracted) {
            const uint32_t *mask =
                sample->has_mask ? masks + sample->mask_index * STEP_MASK_WORDS(vocabulary) : NULL;
            results[i].chosen.token =
                choose(item->sequence, sample->output_index, mask, vocabulary);
        }
        item++;
    }
}

static Status act_on_device(Generation *generation, Error *error) {
    Script *script = script_of(generation);
    GenerationTracker *tracker = &generation->model->tracker;
    if (script->act == ACT_FAIL) {
        return error_set(error, STATUS_SYSTEM, "as the test asked");
    }
    if (script->act == ACT_HANG) {
        script->act = ACT_REPEAT;
        for (double end = clock_seconds() + script->seconds; clock_seconds() < end;) {
            usleep(1000);
        }
    } else if (script->act == ACT_AGAIN && generation->leader != NULL) {
        generation->sequence->cached -= generation->sequence->prompt_count;
    } else if (script->act == ACT_MAZE && generation->usage.output_tokens > 0) {
        tracker_refuse(tracker, generation);
    } else if (script->is_forbidden) {
        tracker_end(tracker, generation, FINISH_LENGTH);
    }
    return STATUS_OK;
}

// A step takes a millisecond, so that an endless reply lasts, unless it has words to say or a
// prompt.
Status scripted_runner_wait(Runner *runner, const StepResult **sampled, Error *error) {
    (void)runner;
    bool hurries = plan->row_count > plan->item_count;
    for (int32_t i = 0; i < plan->item_count; i++) {
        Generation *generation = plan->items[i].sequence->owner;
        if (generation != NULL) {
            hurries = hurries || script_of(generation)->words.count > 0;
            TRY(act_on_device(generation, error));
        }
    }
    if (!hurries) {
        usleep(1000);
    }
    *sampled = results;
    return STATUS_OK;
}

void scripted_scheduler_commit(Scheduler *scheduler, const ItemOutcome *outcomes, double now) {
    for (int32_t i = 0; i < plan->item_count; i++) {
        Generation *generation = plan->items[i].sequence->owner;
        const Script *script = generation != NULL ? script_of(generation) : NULL;
        if (script != NULL && plan->items[i].chooses && script->seconds > 0 &&
            script->words.count == 0 && generation->grammar == NULL) {
            hold(generation, 0, script->seconds);
        }
    }
    if (plan != &empty_plan) {
        real_scheduler_commit(scheduler, outcomes, now);
    } else {
        scheduler->stats.steps++;
    }
}

int main(int count, char **arguments) {
    INVARIANT(count > 2); // After the program's name comes "serve".
    Settings settings;
    Error error;
    Status status = settings_read(arguments + 2, environ, &settings, &error);
    if (status == STATUS_OK) {
        settings.enable_prefix_caching = getenv("PARROT_CACHES") != NULL;
        status = server_run(&settings, &error);
    }
    settings_free(&settings);
    if (status != STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    return status == STATUS_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
