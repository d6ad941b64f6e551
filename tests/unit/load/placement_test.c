// Where the layers go, and what is left for the pools. CPU devices pose as cards of set sizes.
#include <criterion/criterion.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/executor/runner.h"
#include "kernels/backend.h"
#include "tests/unit/load/model_folder.h"

// A layer has 0.88 MiB of weights in bf16, and as many bytes of KV for 1,792 tokens.
#define DENSE                                                                                      \
    "{'model_type': 'llama', 'num_hidden_layers': 16, 'hidden_size': 128, 'vocab_size': 64, "      \
    "'num_attention_heads': 2, 'intermediate_size': 1024}"
// Only the last four layers have experts, and they hold nearly all of the weights.
#define LOPSIDED                                                                                   \
    "{'model_type': 'lfm2_moe', 'num_hidden_layers': 12, 'hidden_size': 64, 'vocab_size': 64, "    \
    "'num_attention_heads': 8, 'intermediate_size': 64, 'num_dense_layers': 8, "                   \
    "'moe_intermediate_size': 256, 'full_attn_idxs': [1, 11]}"
// Its state takes just over 1 MiB a sequence, far more than its weights.
#define STATEFUL                                                                                   \
    "{'model_type': 'kimi_linear', 'num_hidden_layers': 3, 'hidden_size': 8, 'vocab_size': 64, "   \
    "'num_attention_heads': 1, 'intermediate_size': 8, 'first_k_dense_replace': 3, "               \
    "'linear_num_heads': 8, 'layer_types': ['linear_attention', 'linear_attention', "              \
    "'full_attention']}"

enum {
    HOST = 2,
    MIB = 1 << 20,
};

static Settings settings;
static Runner runner;
static Error error;
static int32_t card_mebibytes[2];
static DeviceOperations card_operations;

static void set_up(void) {
    settings = (Settings){
        .load_format = LOAD_FORMAT_DUMMY,
        .threads = 1,
        .gpu_memory_utilization = 1,
        .max_num_batched_tokens = 32,
        .kv_cache_tokens = 64,
        .log.level = LOG_LEVEL_ERROR,
    };
}

static void clean_up(void) {
    runner_close(&runner);
    scratch_remove();
}

TestSuite(placement, .timeout = 60, .init = set_up, .fini = clean_up);

static DeviceMemory card_memory(Device *device) {
    int32_t card = device->options.index;
    size_t total = (size_t)card_mebibytes[card] * MIB;
    size_t used = device->allocated_bytes;
    cr_assert_leq(used, total, "card %d is overfull", card);
    return (DeviceMemory){.total = total, .free = total - used};
}

// `first` and `second` are cards' numbers, or HOST.
static Status load(const char *config, int32_t first, int32_t second) {
    const int32_t places[] = {first, second};
    runner_close(&runner);
    model_folder_write_json("config.json", config);
    settings.device_count = COUNT_OF(places);
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        settings.devices[i].kind = DEVICE_CPU;
        settings.devices[i].index = places[i];
    }
    TRY(runner_open(&runner, scratch_path("").text, &settings, &error));
    card_operations = *runner.instance->device->operations;
    card_operations.memory = card_memory;
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        if (places[i] != HOST) {
            runner.stages[i].instance->device->operations = &card_operations;
            runner.stages[i].instance->device->is_accelerator = true;
        }
    }
    return runner_load(&runner, &settings, &error);
}

// Returns the first device's layers.
static int32_t place(const char *config, int32_t first, int32_t second) {
    cr_assert_eq(load(config, first, second), STATUS_OK, "%s", error.message);
    for (int32_t i = 0; i < runner.stage_count; i++) {
        device_memory(
            runner.stages[i].instance->device); // With the pools too, no card may be overfull.
    }
    const Weights *rest = &runner.stages[1].weights;
    cr_assert_eq(rest->first_layer, runner.stages[0].weights.layer_count);
    cr_assert_eq(rest->first_layer + rest->layer_count, model_shape(runner.model)->layers);
    return rest->first_layer;
}

static void expect_refusal(const char *config, int32_t first, int32_t second, const char *words) {
    cr_assert_eq(load(config, first, second), STATUS_TOO_LARGE);
    cr_assert(strstr(error.message, words), "%s", error.message);
}

Test(placement, cards_share_the_layers_as_they_do_the_memory) {
    card_mebibytes[0] = 60;
    card_mebibytes[1] = 20;
    cr_expect_eq(place(DENSE, 0, 1), 12);
    cr_expect_eq(place(DENSE, 1, 0), 4);
    cr_expect_eq(place(DENSE, 0, 0), 8);
    cr_expect_eq(place(DENSE, HOST, HOST), 8);
}

Test(placement, the_host_takes_what_the_card_has_no_room_for) {
    card_mebibytes[0] = 10; // Seven eighths of it hold nine layers, and not ten.
    cr_expect_eq(place(DENSE, 0, HOST), 9);
    cr_expect_eq(place(DENSE, HOST, 0), 16 - 9);
    settings.gpu_memory_utilization = 0.5;
    cr_expect_eq(place(DENSE, 0, HOST), 4);
    card_mebibytes[0] = 1000;
    cr_expect_eq(place(DENSE, 0, HOST), 15, "every device has a layer");
}

Test(placement, layers_that_share_kv_or_embeddings_stay_together) {
    static const char *const configs[] = {
        "{'model_type': 'gemma4_text'}",
        "{'model_type': 'gemma4_unified_text', 'num_kv_shared_layers': 6}",
    };
    for (size_t i = 0; i < COUNT_OF(configs); i++) {
        cr_expect_eq(load(configs[i], HOST, HOST), STATUS_UNSUPPORTED);
        cr_expect(strstr(error.message, "--device must name one device"), "%s", error.message);
    }
}

Test(placement, a_layer_brings_its_kv) {
    card_mebibytes[0] = 10;
    settings.kv_cache_tokens = 1792;
    cr_expect_eq(place(DENSE, 0, HOST), 4);
}

Test(placement, layers_count_by_their_size) {
    card_mebibytes[0] = card_mebibytes[1] = 100;
    cr_expect_eq(place(LOPSIDED, 0, 1), 10);
}

Test(placement, a_given_split_is_kept_if_it_fits) {
    card_mebibytes[0] = 10;
    settings.layer_split_count = 2;
    memcpy(settings.layer_split, (int32_t[]){3, 13}, 2 * sizeof(int32_t));
    cr_expect_eq(place(DENSE, 0, HOST), 3);
    expect_refusal(DENSE, HOST, 0, "list more devices in --device");
    expect_refusal(DENSE, 0, 0, "list more devices in --device");
}

Test(placement, stages_on_one_card_share_its_room_for_kv) {
    card_mebibytes[0] = 30;
    settings.kv_cache_tokens = 0;
    place(DENSE, 0, 0);
    size_t block_bytes = runner.limits.block_size * runner_token_bytes(&runner);
    cr_expect_lt(card_memory(runner.instance->device).free, block_bytes);
}

Test(placement, state_takes_at_most_half_of_a_card_unless_told) {
    card_mebibytes[0] = 50;
    settings.enable_prefix_caching = true;
    place(STATEFUL, 0, 0);
    cr_expect_lt(runner.limits.sequences, settings.max_num_batched_tokens);
    cr_expect_gt(runner.state_slots, runner.limits.sequences);
    cr_expect_gt(runner.state_slots * runner.state_bytes, (size_t)18 * MIB);
    cr_expect_leq(runner.state_slots * runner.state_bytes, (size_t)25 * MIB);
    settings.max_num_seqs = 32;
    place(STATEFUL, 0, 0);
    cr_expect_eq(runner.limits.sequences, 32);
    settings.state_snapshots = 32;
    expect_refusal(STATEFUL, 0, 0, "the state of 32 sequences and 32 snapshots");
}

Test(placement, weights_that_no_machine_holds_are_refused_before_any_is_made) {
    static const char vast[] = "{'model_type': 'qwen3_moe', 'num_hidden_layers': 1024, "
                               "'hidden_size': 262144, 'moe_intermediate_size': 262144, "
                               "'num_experts': 512, 'head_dim': 256, 'vocab_size': 16777216}";
    char types[][8] = {"BF16", "F32", "Q4_K_M"};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        settings.weight_type = types[i];
        expect_refusal(vast, HOST, HOST, "the weights for cpu");
    }
}

Test(placement, fp8_on_the_host_is_counted_as_it_is_widened) {
    static const char vast[] = "{'model_type': 'llama', 'num_hidden_layers': 1024, "
                               "'hidden_size': 32768, 'intermediate_size': 262144, "
                               "'num_attention_heads': 256}";
    double sizes[2];
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        settings.quantization = i == 0 ? settings.quantization : PRECISION_FP8;
        expect_refusal(vast, HOST, HOST, " take ");
        sizes[i] = strtod(strstr(error.message, " take ") + strlen(" take "), NULL);
    }
    cr_expect(sizes[1] >= sizes[0] && sizes[1] < 1.01 * sizes[0], "%g, %g", sizes[0], sizes[1]);
}
