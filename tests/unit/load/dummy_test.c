// Dummy weights must load the experts as a trained model's would, or timings flatter. These have
// the published depths and experts, and a narrow width.
#include <criterion/criterion.h>
#include <math.h>

#include "config/base/memory.h"
#include "engine/executor/runner.h"
#include "kernels/backend.h"
#include "tests/unit/quoted_json.h"
#include "tests/unit/scratch.h"

enum {
    STREAMS = 64,
    PROMPT = 8,
    STEPS = 24,
    BLOCK = PROMPT + STEPS,
    VOCABULARY = 8192,
};

static Fusions watched;
static const Fusions *inner;
static const StepLimits *limits;
static View router_logits;
static bool is_decoding;
static double shares_used; // Summed over the steps and layers.
static double least_share = 1;
static int32_t routings;

TestSuite(dummy, .fini = scratch_remove, .timeout = 300);

// The biases are 0, so the highest logits choose.
static double share_used(float *logits) {
    bool is_used[LAYER_MAX_EXPERTS] = {0};
    int32_t count = 0;
    for (int32_t pick = 0; pick < STREAMS * limits->experts_per_token; pick++) {
        float *row = logits + (size_t)(pick % STREAMS) * limits->experts;
        int32_t best = 0;
        for (int32_t expert = 0; expert < limits->experts; expert++) {
            best = row[expert] > row[best] ? expert : best;
        }
        row[best] = -INFINITY;
        count += !is_used[best];
        is_used[best] = true;
    }
    return (double)count / limits->experts;
}

static void watch_experts(Instance *instance, View input, const Moe *experts,
                          const ResidualUpdate *update) {
    if (is_decoding) {
        static float packed[STREAMS * LAYER_MAX_EXPERTS];
        static float logits[STREAMS * LAYER_MAX_EXPERTS];
        size_t count = (size_t)STREAMS * limits->experts;
        inner->project(instance, input, experts->router, ACTIVATION_NONE, router_logits);
        instance_download(instance, router_logits, packed,
                          format_bytes(instance->activation_format, count));
        format_unpack(instance->activation_format, packed, count, logits);
        double share = share_used(logits);
        shares_used += share;
        least_share = fmin(least_share, share);
        routings++;
    }
    inner->run_moe(instance, input, experts, update);
}

// Runs `rows` tokens of each stream, which then is `length` long. Each gets its greedy next token.
static void run_step(Runner *runner, int32_t *tokens, int32_t rows, int32_t length) {
    StepSequence sequences[STREAMS];
    StepSample samples[STREAMS];
    int32_t blocks[STREAMS];
    for (int32_t i = 0; i < STREAMS; i++) {
        blocks[i] = i + 1;
        sequences[i] = (StepSequence){i * rows, rows, length, {&blocks[i]}, .state_slot = i + 1};
        samples[i] = (StepSample){
            .row = (i + 1) * rows - 1,
            .scored_token = STEP_NO_TOKEN,
            .top_logprobs = -1,
            .slot = i,
            .sampling = {.top_p = 1, .repetition_penalty = 1},
        };
    }
    StepBatch batch = {
        .tokens = tokens,
        .sequences = sequences,
        .samples = samples,
        .row_count = STREAMS * rows,
        .sequence_count = STREAMS,
        .sample_count = STREAMS,
    };
    runner_plan(runner, &batch);
    runner_forward(runner);
    runner_sample(runner, STREAMS, NULL, 0);
    const StepResult *results;
    cr_assert_eq(runner_wait(runner, &results, &(Error){0}), STATUS_OK);
    for (int32_t i = 0; i < STREAMS; i++) {
        cr_assert_not(results[i].is_nan);
        tokens[i] = results[i].chosen.token;
    }
}

static void load(Runner *runner, const char *config) {
    json_t *fields = quoted_json_parse(config);
    json_object_update_new(fields, json_pack("{si si si}", "vocab_size", VOCABULARY, "hidden_size",
                                             128, "intermediate_size", 64));
    scratch_write_json("config.json", fields);
    json_decref(fields);
    Settings settings = {
        .devices = {{DEVICE_CPU, 0}},
        .device_count = 1,
        .load_format = LOAD_FORMAT_DUMMY,
        .threads = 1,
        .max_num_seqs = STREAMS,
        .max_num_batched_tokens = STREAMS * PROMPT,
        .max_model_len = BLOCK,
        .block_size = BLOCK,
        .kv_cache_tokens = (int64_t)STREAMS * BLOCK,
    };
    Error error;
    cr_assert_eq(runner_open(runner, scratch_path("").text, &settings, &error), STATUS_OK, "%s",
                 error.message);
    cr_assert_eq(runner_load(runner, &settings, &error), STATUS_OK, "%s", error.message);
    limits = &runner->limits;
    inner = runner->instance->fusions;
    watched = *inner;
    watched.run_moe = watch_experts;
    runner->instance->fusions = &watched;
    size_t bytes = sizeof(float) * STREAMS * LAYER_MAX_EXPERTS;
    cr_assert_eq(instance_allocate(runner->instance, bytes, &router_logits, &error), STATUS_OK);
}

// What `draws` even draws of `each` different things reach of `count`.
static double even_share(int32_t draws, int32_t each, int32_t count) {
    return 1 - pow(1 - (double)each / count, draws);
}

static void expect_spread(const char *config) {
    Runner runner = {0};
    load(&runner, config);
    int32_t tokens[STREAMS * PROMPT];
    unsigned seed = 1;
    for (size_t i = 0; i < COUNT_OF(tokens); i++) {
        tokens[i] = rand_r(&seed) % VOCABULARY;
    }
    run_step(&runner, tokens, PROMPT, PROMPT);
    is_decoding = true;
    bool is_seen[VOCABULARY] = {0};
    int32_t seen = 0;
    for (int32_t step = 1; step <= STEPS; step++) {
        run_step(&runner, tokens, 1, PROMPT + step);
        for (int32_t i = 0; i < STREAMS; i++) {
            seen += !is_seen[tokens[i]];
            is_seen[tokens[i]] = true;
        }
    }
    double even_tokens = VOCABULARY * even_share(STREAMS * STEPS, 1, VOCABULARY);
    cr_log_info("%d different tokens, where even draws give %.0f", seen, even_tokens);
    cr_expect_gt(seen, 0.75 * even_tokens);
    if (limits->experts > 0) {
        double even = even_share(STREAMS, limits->experts_per_token, limits->experts);
        cr_log_info("a step uses %.3f of a layer's experts, and at least %.3f; even draws use %.3f",
                    shares_used / routings, least_share, even);
        cr_expect_gt(shares_used / routings, 0.95 * even);
        cr_expect_gt(least_share, 0.85 * even);
    }
    runner_close(&runner);
}

Test(dummy, spreads_softmax_routing) {
    expect_spread("{'model_type': 'qwen3_moe', 'num_hidden_layers': 48, 'num_attention_heads': 4, "
                  "'moe_intermediate_size': 8, 'norm_topk_prob': true}");
}

Test(dummy, spreads_sigmoid_routing_among_delta_layers) {
    expect_spread("{'model_type': 'kimi_linear', 'num_attention_heads': 4, 'kv_lora_rank': 32, "
                  "'qk_nope_head_dim': 16, 'qk_rope_head_dim': 8, 'v_head_dim': 16, "
                  "'linear_num_heads': 8, 'linear_head_dim': 16, 'moe_intermediate_size': 8}");
}

Test(dummy, does_not_repeat_itself_through_a_tied_head) {
    expect_spread("{'model_type': 'lfm2', 'num_hidden_layers': 16, 'num_attention_heads': 8, "
                  "'full_attn_idxs': [2, 5, 8, 10, 12, 14]}");
}
