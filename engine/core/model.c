#include "engine/core/model.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "config/base/numbers.h"
#include "engine/executor/host_copies.h"
#include "engine/image/vision.h"

static_assert((int)GROUPS_MAX <= STEP_MAX_GROUPS, "a table a group");
static_assert((int)GENERATION_MAX_STOP_TOKENS <= RUNNER_BANS_PER_SEQUENCE, "each may be banned");

enum {
    SHIFT_MAX_TOKENS = 1 << 20, // Of output under --context-shift, unless the context is longer.
    // A snapshot of state may cost a prompt one more step, in which a GPU could have computed about
    // this many rows.
    SNAPSHOT_SPACING = 64,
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
        .pooler = runner_pooler(runner),
        .vocabulary = shape->vocabulary,
        .max_model_len = runner->max_model_len,
        .max_shifted_tokens =
            settings->context_shift ? MAX(SHIFT_MAX_TOKENS, runner->max_model_len) : 0,
        .max_num_seqs = runner->limits.sequences,
        .max_loras = runner->limits.adapters,
        .max_lora_rank = runner->limits.adapter_rank,
        .block_size = runner->limits.block_size,
        .block_count = shape_is_encoder(shape) ? 0 : runner->block_count,
        .kv_format = format_name(runner->limits.kv_format),
    };
    bool needs_all_rows =
        shape_is_encoder(shape) || (info.pooler != NULL && info.pooler->type != POOLING_LAST);
    return (GenerationRules){
        .info = info,
        .end_tokens = end_tokens,
        .enable_prefix_caching = settings->enable_prefix_caching && !needs_all_rows,
        .keep = settings->keep,
        .speculates = runner->speculates,
        .has_drafter = runner->drafter != NULL,
    };
}

static SchedulerLimits choose_limits(const Runner *runner, const Settings *settings) {
    SchedulerLimits limits = {
        .rows = runner->step_rows,
        .slots = runner->limits.sequences,
        .block_size = runner->limits.block_size,
        .block_count = runner_pool_blocks(runner),
        .more_groups = runner->groups.count - 1,
        .is_shared = runner->is_shared,
        .weight_rows = runner->weight_rows,
        .drafts = runner->drafts,
        .is_pipelined = runner->steps_in_flight > 1,
        .recomputes_shifts = settings->deterministic,
        .given_rows = runner->limits.given_rows / (1 + runner->stages[0].inner_rows),
        .is_encoder = shape_is_encoder(model_shape(runner->model)),
        .adapters = runner->limits.adapters,
        .has_state = runner->state_slots > 0,
        .snapshot_count = MAX(runner->state_slots - runner->limits.sequences, 0),
        .snapshot_spacing = SNAPSHOT_SPACING,
    };
    memcpy(limits.windows, runner->groups.windows, sizeof limits.windows);
    return limits;
}

EngineModel *engine_model_create(Engine *engine, const EngineParts *parts,
                                 const Settings *settings) {
    const Runner *runner = &parts->runner;
    EngineModel *model = memory_allocate(1, sizeof *model);
    model->engine = engine;
    model->settings = settings;
    model->name = memory_format("%s", settings->served_model_names[0] != NULL
                                          ? settings->served_model_names[0]
                                          : "the model");
    model->parts = *parts;
    model->rules = make_rules(parts, settings);
    model->limits = choose_limits(runner, settings);
    model->memory = (ModelMemory){
        .weight_bytes = movable_bytes(runner->instance->device),
        .slab_blocks = runner->slab_blocks,
        .slab_bytes = runner->slab_blocks > 0 ? shared_slab_bytes(runner->shared) : 0,
        .block_bytes = host_copies_bytes(runner, false),
        .state_bytes = host_copies_bytes(runner, true),
    };
    model->key = block_key_random();
    model->seed = settings->seed;
    model->mask_finder = mask_finder_create(&model->tracker, &runner->instance->limits);
    model->buffers = batch_buffers_create(&runner->instance->limits, 1 + runner->state_slots);
    model->outcomes = memory_allocate(model->limits.slots, sizeof *model->outcomes);
    return model;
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

void engine_model_free(EngineModel *model) {
    free(model->outcomes);
    batch_buffers_free(&model->buffers);
    mask_finder_free(&model->mask_finder);
    event_list_free(&model->tracker.events);
    grammar_cache_free(model->rules.info.grammars);
    engine_parts_free(&model->parts);
    free(model->name);
    free(model);
}

const EngineInfo *engine_info(const EngineModel *model) {
    return &model->rules.info;
}

uint64_t engine_model_draw_seed(EngineModel *model) {
    // Far apart, so that one --seed's sequence is not another's, shifted.
    uint64_t seed = (uint64_t)model->seed + ++model->seeds_drawn * 0x9E3779B97F4A7C15u;
    if (model->seed == SETTINGS_NO_SEED) {
        INVARIANT(getrandom(&seed, sizeof seed, 0) == sizeof seed);
    }
    return seed;
}
