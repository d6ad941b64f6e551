// A running engine, from the client's side.
#include "engine/engine.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/random.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/core/generation.h"
#include "engine/core/start.h"
#include "engine/core/step_loop.h"
#include "engine/image/vision.h"

enum {
    SHIFT_MAX_TOKENS = 1 << 20, // Of output under --context-shift, unless the context is longer.
};

struct Engine {
    EngineParts parts;
    GenerationRules rules;
    const Settings *settings;
    BlockKey model_key;
    atomic_int cache_resets;
    atomic_uint_least64_t seeds_drawn;
    Mailbox mailbox;
    pthread_t thread;
};

static EndTokens find_end_tokens(const ModelShape *shape, const Tokenizer *tokenizer) {
    EndTokens end = {0};
    for (int32_t i = 0; i < shape->end_token_count; i++) {
        end.ids[end.count++] = shape->end_tokens[i];
    }
    const char *eos = tokenizer_named_tokens(tokenizer)->eos;
    int32_t id = eos != NULL ? tokenizer_find(tokenizer, slice_of(eos)) : -1;
    if (id >= 0) {
        end.ids[end.count++] = id;
    }
    return end;
}

static GenerationRules make_rules(const EngineParts *parts, const Settings *settings) {
    const Runner *runner = &parts->runner;
    const ModelShape *shape = model_shape(runner->model);
    EndTokens end_tokens = find_end_tokens(shape, parts->tokenizer);
    TokenTrie *trie =
        token_trie_create(parts->tokenizer, shape->vocabulary, end_tokens.ids, end_tokens.count);
    EngineInfo info = {
        .tokenizer = parts->tokenizer,
        .chat_template = parts->chat_template,
        .generation_config = runner->model->generation_config,
        .grammars = grammar_cache_create(trie),
        .processor = runner->vision != NULL ? vision_processor(runner->vision) : NULL,
        .vocabulary = shape->vocabulary,
        .max_model_len = runner->max_model_len,
        .max_shifted_tokens =
            settings->context_shift ? MAX(SHIFT_MAX_TOKENS, runner->max_model_len) : 0,
        .max_num_seqs = runner->limits.sequences,
        .block_size = runner->limits.block_size,
        .block_count = runner->block_count,
        .kv_format = format_name(runner->limits.kv_format),
    };
    return (GenerationRules){
        .info = info,
        .end_tokens = end_tokens,
        .enable_prefix_caching = settings->enable_prefix_caching,
        .keep = settings->keep,
        .speculates = runner->weight_rows > 0,
    };
}

static void *run_thread(void *argument) {
    Engine *engine = argument;
    step_loop_run(&engine->parts.runner, &engine->mailbox, engine->settings);
    return NULL;
}

Engine *engine_start(const EngineParts *parts, const Settings *settings, EngineWake *wake,
                     void *context) {
    Engine *engine = memory_allocate(1, sizeof *engine);
    engine->parts = *parts;
    engine->rules = make_rules(parts, settings);
    engine->settings = settings;
    engine->model_key = block_key_random();
    mailbox_init(&engine->mailbox, wake, context);
    INVARIANT(pthread_create(&engine->thread, NULL, run_thread, engine) == 0);
    return engine;
}

void engine_parts_free(EngineParts *parts) {
    runner_close(&parts->runner);
    if (parts->chat_template != NULL) {
        chat_template_free(parts->chat_template);
    }
    if (parts->tokenizer != NULL) {
        tokenizer_free(parts->tokenizer);
    }
}

void engine_close(Engine *engine) {
    mailbox_send(&engine->mailbox, (Message){.kind = MESSAGE_CLOSE});
    pthread_join(engine->thread, NULL);
    mailbox_destroy(&engine->mailbox);
    grammar_cache_free(engine->rules.info.grammars);
    engine_parts_free(&engine->parts);
    free(engine);
}

const EngineInfo *engine_info(const Engine *engine) {
    return &engine->rules.info;
}

const GenerationRules *engine_generation_rules(const Engine *engine) {
    return &engine->rules;
}

// The old blocks are never found again, and are evicted as any others are.
void engine_reset_prefix_cache(Engine *engine) {
    engine->cache_resets++;
}

BlockKey engine_cache_key(const Engine *engine) {
    return block_key_next(&engine->model_key, &(int32_t){engine->cache_resets}, 1);
}

uint64_t engine_draw_seed(Engine *engine) {
    // Far apart, so that one --seed's sequence is not another's, shifted.
    uint64_t seed = (uint64_t)engine->settings->seed + ++engine->seeds_drawn * 0x9E3779B97F4A7C15u;
    if (engine->settings->seed == SETTINGS_NO_SEED) {
        INVARIANT(getrandom(&seed, sizeof seed, 0) == sizeof seed);
    }
    return seed;
}

int32_t engine_tenant_max_tokens(Engine *engine, int32_t tenant) {
    return groups_tokens_for(&engine->parts.runner.groups,
                             mailbox_max_blocks(&engine->mailbox, tenant),
                             engine->rules.info.max_model_len);
}

void engine_set_share(Engine *engine, TenantShare share) {
    int32_t max_blocks =
        (int32_t)(MIN(share.max_kv_share, 1) * runner_pool_blocks(&engine->parts.runner));
    SchedulerPolicy policy = {share.weight, share.max_running, max_blocks};
    mailbox_send(&engine->mailbox, (Message){MESSAGE_POLICY, NULL, share.id, policy});
}

void engine_submit(Engine *engine, Generation *const *generations, size_t count) {
    double now = clock_seconds();
    for (size_t i = 0; i < count; i++) {
        generations[i]->submitted_at = now;
        generation_retain(generations[i]);
    }
    mailbox_submit(&engine->mailbox, generations, count);
}

void engine_cancel(Engine *engine, Generation *generation) {
    generation_retain(generation);
    mailbox_send(&engine->mailbox, (Message){MESSAGE_CANCEL, .generation = generation});
}

size_t engine_take_events(Engine *engine, const EngineEvent **events) {
    return mailbox_take_events(&engine->mailbox, events);
}

SchedulerStats engine_stats(Engine *engine) {
    return mailbox_stats(&engine->mailbox);
}

SchedulerLoad engine_tenant_load(Engine *engine, int32_t tenant) {
    return mailbox_tenant_load(&engine->mailbox, tenant);
}

const char *engine_failure(Engine *engine) {
    return mailbox_failure(&engine->mailbox);
}
