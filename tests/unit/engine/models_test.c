// Several tiny models in one engine. What each gives alone is the standard for what it must give
// while its blocks are moved and its weights come and go.
#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <semaphore.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/core/model.h"
#include "kernels/backend.h"
#include "tests/unit/engine/tiny_model.h"
#include "tests/unit/scratch.h"

enum {
    KINDS = 3,
    OUTPUT_TOKENS = 24,
    STREAMS = 6,
};

typedef struct {
    Generation *generation;
    TokenLogprob tokens[OUTPUT_TOKENS];
    int32_t count;
    Finish finish;
    EventKind last_kind;
    int32_t cached;
} Stream;

static Settings settings;
static Engine *engine;
static sem_t woken;
static Error error;

static DeviceOperations mover_operations;
static const DeviceOperations *host_operations;
static atomic_bool is_card_full;
static atomic_bool is_host_full;

static Status commit(Device *device, char *address, size_t bytes, Error *failure) {
    return is_card_full ? error_set(failure, STATUS_TOO_LARGE, "the card is full")
                        : host_operations->commit(device, address, bytes, failure);
}

static Status pin(Device *device, size_t bytes, void **memory, Error *failure) {
    return is_host_full ? error_set(failure, STATUS_TOO_LARGE, "the host is full")
                        : host_operations->pin(device, bytes, memory, failure);
}

static void wake(void *context) {
    sem_post(context);
}

// With a `budget`, the host poses as a card of that size, whose weights can leave.
static void start(size_t budget) {
    sem_init(&woken, 0, 0);
    static ScratchPath folder;
    folder = scratch_path("");
    settings = (Settings){
        .model = folder.text,
        .devices = {{.kind = DEVICE_CPU}},
        .device_count = 1,
        .kv_cache_dtype = PRECISION_FLOAT32,
        .threads = 1,
        .enable_prefix_caching = true,
        .max_num_seqs = 8,
        .max_num_batched_tokens = 64,
        .block_size = 16,
        .kv_cache_tokens = 4096,
        .log.level = LOG_LEVEL_ERROR,
    };
    SharedDevices shared = {0};
    cr_assert_eq(shared_open(&shared, &settings, &error), STATUS_OK);
    if (budget > 0) {
        shared.moves_weights = true;
        shared.budget = budget;
    }
    host_operations = shared.stages[0].device->operations;
    mover_operations = *host_operations;
    mover_operations.commit = commit;
    mover_operations.pin = pin;
    shared.stages[0].device->operations = &mover_operations;
    engine = engine_start(&shared, &settings, wake, &woken);
}

static void clean_up(void) {
    engine_close(engine);
    scratch_remove();
}

TestSuite(several_models, .timeout = 120, .fini = clean_up);

static EngineModel *load(TinyKind kind) {
    tiny_model_write(kind, 1);
    EngineModel *model;
    cr_assert_eq(engine_load(engine, &settings, &model, &error), STATUS_OK, "%s", error.message);
    return model;
}

static void submit(EngineModel *model, int32_t text, Stream *stream) {
    int32_t prompt[TINY_CONTEXT];
    for (int32_t i = 0; i < TINY_CONTEXT; i++) {
        prompt[i] = (i * i / 3 + i * text) % TINY_VOCABULARY;
    }
    GenerationRequest request = {
        .model = model,
        .owner = stream,
        .prompt = prompt,
        .prompt_count = 100 + text,
        .max_tokens = OUTPUT_TOKENS,
        .ignore_eos = true,
        .sampling = {.temperature = 1, .top_p = 1, .repetition_penalty = 1.5f, .seed = 5},
    };
    *stream = (Stream){0};
    cr_assert_eq(generation_create(engine, &request, &stream->generation, &error), STATUS_OK);
    engine_submit(engine, &stream->generation, 1);
}

static void await(const Stream *awaited) {
    while (awaited->finish == FINISH_NONE) {
        sem_wait(&woken);
        const EngineEvent *events;
        size_t count = engine_take_events(engine, &events);
        for (const EngineEvent *event = events; event < events + count; event++) {
            Stream *stream = event->owner;
            if ((stream->last_kind = event->kind) == EVENT_TOKEN) {
                stream->tokens[stream->count++] = event->token;
            }
            if ((stream->finish = event->finish) != FINISH_NONE) {
                stream->cached = generation_usage(stream->generation).cached_tokens;
                generation_free(stream->generation);
            }
        }
    }
}

static Stream complete(EngineModel *model, int32_t text) {
    Stream stream;
    submit(model, text, &stream);
    await(&stream);
    return stream;
}

static void expect_same(const Stream *found, const Stream *wanted) {
    await(found);
    cr_assert_eq(found->count, OUTPUT_TOKENS);
    for (int32_t i = 0; i < OUTPUT_TOKENS; i++) {
        cr_assert(found->tokens[i].token == wanted->tokens[i].token &&
                  found->tokens[i].logprob == wanted->tokens[i].logprob);
    }
}

// Each model is heard alone before the next is loaded, and then all at once, twice.
static void mix_all_kinds(EngineModel **models) {
    Stream alone[KINDS][STREAMS];
    Stream mixed[KINDS][STREAMS];
    for (int32_t kind = 0; kind < KINDS; kind++) {
        models[kind] = load(kind);
        for (int32_t i = 0; i < STREAMS; i++) {
            alone[kind][i] = complete(models[kind], i);
            cr_assert_eq(alone[kind][i].cached, 0);
        }
    }
    for (int32_t round = 0; round < 2; round++) {
        for (int32_t i = 0; i < KINDS * STREAMS; i++) {
            submit(models[i % KINDS], i / KINDS, &mixed[i % KINDS][i / KINDS]);
        }
        for (int32_t i = 0; i < KINDS * STREAMS; i++) {
            expect_same(&mixed[i % KINDS][i / KINDS], &alone[i % KINDS][i / KINDS]);
        }
    }
}

Test(several_models, each_gives_what_it_gives_alone) {
    start(0);
    EngineModel *models[KINDS];
    mix_all_kinds(models);
    cr_expect_gt(engine_stats(engine).prefix_hit_tokens, 0);
    cr_expect_eq(engine_stats(engine).load.kv_usage, 0);
    cr_expect_gt(engine_model_stats(models[0]).device_seconds, 0);
}

Test(several_models, weights_that_have_waited_on_the_host_give_the_same) {
    start(1);
    EngineModel *models[KINDS];
    mix_all_kinds(models);
    int32_t on_device = 0;
    for (int32_t i = 0; i < KINDS; i++) {
        cr_expect_gt(engine_model_stats(models[i]).fetches, 0);
        on_device += engine_model_stats(models[i]).is_on_device;
    }
    cr_expect_eq(on_device, 1);
}

Test(several_models, memory_that_cannot_be_had_fails_only_who_asked, .init = cr_redirect_stderr) {
    start(1);
    EngineModel *first = load(TINY_DENSE);
    Stream alone = complete(first, 1);
    is_host_full = true;
    cr_assert_neq(engine_load(engine, &settings, &(EngineModel *){NULL}, &error), STATUS_OK);
    cr_assert(strstr(error.message, "the host is full"), "%s", error.message);
    is_host_full = false;
    Stream again = complete(first, 1);
    expect_same(&again, &alone);

    load(TINY_DENSE);
    is_card_full = true;
    again = complete(first, 1);
    cr_assert(again.finish == FINISH_FAILED && again.last_kind == EVENT_NO_MEMORY);
    cr_assert_null(engine_failure(engine));
    is_card_full = false;
    again = complete(first, 1);
    expect_same(&again, &alone);
}

Test(several_models, a_failed_load_or_a_replacement_disturbs_no_stream) {
    start(0);
    EngineModel *old = load(TINY_DENSE);
    Stream alone = complete(old, 1);
    for (int32_t i = 0; i < 10; i++) {
        Stream running;
        submit(old, 1, &running);
        remove(scratch_path("tokenizer.json").text);
        cr_assert_neq(engine_load(engine, &settings, &(EngineModel *){NULL}, &error), STATUS_OK);
        EngineModel *next = load(TINY_DENSE);
        Stream fresh = complete(next, 1);
        expect_same(&fresh, &alone);
        expect_same(&running, &alone);
        cr_assert(running.cached > 0 && fresh.cached == 0);
        engine_unload(old);
        old = next;
    }
    cr_expect_eq(engine_stats(engine).prefix_hit_tokens, 10 * 96, "those unloaded still count");
}
