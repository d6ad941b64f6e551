#include "engine/models/architecture.h"

#include <criterion/criterion.h>

#include "config/base/memory.h"
#include "tests/unit/load/model_folder.h"

TestSuite(architecture, .fini = scratch_remove, .timeout = 60);

static Architecture architecture_of(const char *config) {
    Checkpoint checkpoint = {.config = model_folder_parse(config)};
    Architecture architecture;
    Error error = {0};
    Status status = architecture_read(&checkpoint, &architecture, &error);
    cr_assert_eq(status, STATUS_OK, "%s", error.message);
    checkpoint_close(&checkpoint);
    return architecture;
}

static void expect_refusal(const char *changes, const char *words) {
    ModelFolder folder = model_folder_create();
    model_folder_configure(&folder, changes);
    model_folder_expect_refusal(words);
    model_folder_destroy(&folder);
}

Test(architecture, names_a_field_with_a_senseless_size) {
    static const char *const fields[] = {
        "num_hidden_layers", "hidden_size",         "intermediate_size",
        "vocab_size",        "num_attention_heads", "num_key_value_heads",
        "head_dim",          "rope_theta",          "max_position_embeddings",
    };
    static const char *const values[] = {"0", "-8", "0.5", "1e300", "9223372036854775807", "'8'"};
    for (size_t field = 0; field < COUNT_OF(fields); field++) {
        for (size_t value = 0; value < COUNT_OF(values); value++) {
            char *change = memory_format("{'%s': %s}", fields[field], values[value]);
            expect_refusal(change, fields[field]);
            free(change);
        }
    }
}

Test(architecture, names_what_it_cannot_run) {
    static const char *const faults[][2] = {
        {"{'model_type': 'gpt2'}", "config.json: model_type \"gpt2\" is not one of llama, mistral"},
        {"{'model_type': null}", "model_type"},
        {"{'model_type': 3}", "model_type must be a string"},
        {"{'hidden_act': 'gelu'}", "hidden_act \"gelu\""},
        {"{'quantization_config': {'quant_method': 'awq'}}", "quantization_config"},
        {"{'hidden_size': 4294967312}", "hidden_size must be"}, // 16, in 32 bits.
        {"{'hidden_size': 20}", "hidden_size is 20, but must be a multiple of 8"},
        {"{'intermediate_size': 28}", "intermediate_size is 28"},
        {"{'head_dim': 264}", "head_dim is 264"},
        {"{'num_attention_heads': 4}", "head_dim is 4"},
        {"{'num_attention_heads': 32}", "head_dim is 0"},
        {"{'num_key_value_heads': 3}", "num_key_value_heads (3) must divide"},
        {"{'rms_norm_eps': 0}", "rms_norm_eps"},
        {"{'attention_bias': 'no'}", "attention_bias must be true or false"},
        {"{'eos_token_id': ['2']}", "eos_token_id"},
        {"{'partial_rotary_factor': 0.5}", "partial_rotary_factor"},
        {"{'rope_parameters': {'partial_rotary_factor': 0.5}}", "partial_rotary_factor"},
        {"{'rope_parameters': {'full_attention': {}}}", "rope_parameters for each layer type"},
        {"{'rope_parameters': {'rope_type': 'longrope'}}", "rope_type \"longrope\""},
        {"{'rope_scaling': {'type': 'dynamic'}}", "rope_scaling: rope_type \"dynamic\""},
        {"{'rope_scaling': 2}", "rope_scaling must be an object"},
        {"{'rope_scaling': {'type': 'linear'}}", "factor is missing"},
        {"{'rope_scaling': {'type': 'yarn', 'factor': 0}}", "factor must be"},
        {"{'rope_scaling': {'type': 'llama3', 'factor': 8}}", "low_freq_factor"},
        {"{'model_type': 'granite', 'logits_scaling': 0}", "logits_scaling"},
        {"{'model_type': 'mistral', 'sliding_window': 0}", "sliding_window"},
        {"{'model_type': 'qwen2', 'layer_types': []}", "layer_types must list 1"},
        {"{'model_type': 'qwen2', 'layer_types': ['linear_attention']}", "layer_types[0]"},
        {"{'model_type': 'qwen2', 'layer_types': ['sliding_attention']}", "layer_types[0]"},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        expect_refusal(faults[i][0], faults[i][1]);
    }
}

Test(architecture, names_a_tensor_that_does_not_fit_it) {
    expect_refusal("{'num_hidden_layers': 2}", "model.layers.1.input_layernorm.weight is missing");
    expect_refusal("{'tie_word_embeddings': false}", "lm_head.weight is missing");
    expect_refusal("{'model_type': 'qwen2'}", "q_proj.bias is missing");
    expect_refusal("{'vocab_size': 12}", "model.embed_tokens.weight is 11 x 16, but");
    expect_refusal("{'num_key_value_heads': 2}", "k_proj.weight is 8 x 16, but");
}

Test(architecture, tells_null_from_absent) {
    Architecture absent = architecture_of("{'model_type': 'mistral'}");
    cr_expect_eq(absent.layers[0].window, 4096);
    cr_expect_eq(absent.shape.kv_heads, 8);
    Architecture null = architecture_of(
        "{'model_type': 'mistral', 'sliding_window': null, 'num_key_value_heads': null}");
    cr_expect_eq(null.layers[0].window, 0);
    cr_expect_eq(null.shape.kv_heads, 32);
}

Test(architecture, uses_a_window_only_where_the_family_does) {
    cr_expect_eq(architecture_of("{'model_type': 'llama', 'sliding_window': 9}").layers[31].window,
                 0);
    cr_expect_eq(architecture_of("{'model_type': 'qwen2', 'sliding_window': 9}").layers[31].window,
                 0);
    Architecture used = architecture_of("{'model_type': 'qwen2', 'use_sliding_window': true}");
    cr_expect_eq(used.layers[27].window, 0);
    cr_expect_eq(used.layers[28].window, 4096);
}

Test(architecture, lengthens_the_context_by_yarn) {
    Architecture architecture =
        architecture_of("{'model_type': 'qwen2', 'rope_scaling': {'type': 'yarn', 'factor': 4,"
                        " 'original_max_position_embeddings': 32768}}");
    cr_expect_eq(architecture.shape.context, 131072);
}

Test(architecture, gathers_the_end_tokens_of_both_files) {
    ModelFolder folder = model_folder_create();
    model_folder_configure(&folder, "{'eos_token_id': 2}");
    model_folder_write_json("generation_config.json",
                            "{'eos_token_id': [7, 2, -1, 11, 4294967299]}");
    ModelShape shape = model_folder_expect_shape();
    cr_assert_eq(shape.end_token_count, 2);
    cr_expect_eq(shape.end_tokens[0], 2);
    cr_expect_eq(shape.end_tokens[1], 7);
    model_folder_configure(&folder, "{'vocab_size': 99, 'eos_token_id': [10, 11, 12, 13, 14, 15,"
                                    " 16, 17, 18, 19, 20, 21, 22, 23, 24]}");
    model_folder_expect_refusal("generation_config.json: eos_token_id lists more than 16");
    model_folder_destroy(&folder);
}
