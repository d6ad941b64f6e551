// How a model is fitted to a device's memory, and what is said if it cannot be.
#include <criterion/criterion.h>
#include <string.h>

#include "engine/engine.h"
#include "engine/executor/runner.h"
#include "kernels/backend.h"
#include "tests/unit/engine/tiny_model.h"
#include "tests/unit/scratch.h"

enum {
    BLOCK_BYTES = 16 * TINY_TOKEN_BYTES,
};

static Settings settings;
static Runner runner;
static Error error;
static DeviceMemory card; // If it has a total, the backend poses as an accelerator with it.
static DeviceOperations card_operations;

static void set_up(void) {
    tiny_model_write(TINY_DENSE, 1);
    settings = (Settings){
        .devices = {{.kind = DEVICE_CPU}},
        .device_count = 1,
        .kv_cache_dtype = PRECISION_FLOAT32,
        .threads = 1,
        .block_size = 16,
        .log.level = LOG_LEVEL_ERROR,
    };
}

static void clean_up(void) {
    runner_close(&runner);
    scratch_remove();
}

TestSuite(sizing, .timeout = 60, .init = set_up, .fini = clean_up);

static DeviceMemory card_memory(Device *device) {
    (void)device;
    return card;
}

static Status load(void) {
    runner_close(&runner);
    TRY(runner_open(&runner, scratch_path("").text, &settings, &error));
    if (card.total > 0) {
        card_operations = *runner.instance->device->operations;
        card_operations.memory = card_memory;
        runner.instance->device->operations = &card_operations;
        runner.instance->device->is_accelerator = true;
    }
    return runner_load(&runner, &settings, &error);
}

static void expect_refusal(const char *words) {
    cr_assert_neq(load(), STATUS_OK);
    cr_assert(strstr(error.message, words), "%s", error.message);
}

Test(sizing, a_given_pool_is_rounded_up_and_cuts_the_length) {
    settings.kv_cache_tokens = 100;
    cr_assert_eq(load(), STATUS_OK);
    cr_assert_eq(runner_token_bytes(&runner), TINY_TOKEN_BYTES);
    cr_assert_eq(runner.block_count, 7);
    cr_assert_eq(runner.max_model_len, 112);
}

Test(sizing, a_given_length_must_fit_the_pool_and_the_model) {
    settings.kv_cache_tokens = 112;
    settings.max_model_len = 112;
    cr_assert_eq(load(), STATUS_OK);
    settings.max_model_len = 113;
    expect_refusal("--max-model-len is 113, but the KV cache holds 112");
    settings.max_model_len = TINY_CONTEXT + 1;
    expect_refusal("the model's context is 512");
}

Test(sizing, an_accelerator_is_filled_to_its_utilization) {
    card = (DeviceMemory){.total = (size_t)1000 * BLOCK_BYTES, .free = (size_t)600 * BLOCK_BYTES};
    settings.gpu_memory_utilization = 0.75;
    cr_assert_eq(load(), STATUS_OK);
    cr_assert_eq(runner.block_count, 350 - 1, "less the null block");
    settings.gpu_memory_utilization = 0.4;
    expect_refusal("--gpu-memory-utilization");
    settings.kv_cache_tokens = (int64_t)600 * 16;
    expect_refusal("--kv-cache-tokens is 9600, but there is room for 9584");
}

Test(sizing, every_sequence_has_a_row_and_warming_up_keeps_to_the_limits) {
    settings.max_num_seqs = 100;
    settings.max_num_batched_tokens = 30;
    settings.kv_cache_tokens = 16;
    cr_assert_eq(load(), STATUS_OK);
    cr_assert(runner.limits.sequences == 30 && runner.step_rows == 30 && runner.limits.rows == 32);
    cr_assert_eq(runner_warm_up(&runner, INT32_MAX, &error), STATUS_OK);
}

Test(sizing, inspect_says_whether_it_fits) {
    ScratchPath folder = scratch_path("");
    settings.model = folder.text;
    settings.kv_cache_tokens = 160;
    Bytes report = {0};
    cr_assert_eq(engine_inspect(&settings, &report, &error), STATUS_OK, "%s", error.message);
    cr_assert(strstr(report.data, "128 bytes a token") && strstr(report.data, "of 160 tokens"));
    settings.max_model_len = 200;
    cr_assert_eq(engine_inspect(&settings, &report, &error), STATUS_OK);
    cr_assert(strstr(report.data, "no: --max-model-len"), "%s", report.data);
    bytes_free(&report);
}

Test(sizing, opening_names_a_missing_tokenizer) {
    ScratchPath folder = scratch_path("");
    settings.model = folder.text;
    remove(scratch_path("tokenizer.json").text);
    Engine *engine;
    cr_assert_eq(engine_open(&settings, NULL, NULL, &engine, &error), STATUS_OK);
    cr_assert_neq(engine_load(engine, &settings, &(EngineModel *){NULL}, &error), STATUS_OK);
    cr_assert(strstr(error.message, "tokenizer.json"), "%s", error.message);
    engine_close(engine);
}
