#include "engine/architecture/architecture.h"

#include <criterion/criterion.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/models/config.h"
#include "tests/unit/load/model_folder.h"

TestSuite(architecture, .fini = scratch_remove, .timeout = 60);

static Architecture architecture_of(const char *config) {
    Checkpoint checkpoint = {.config = quoted_json_parse(config)};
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
        {"{'model_type': 'gpt2'}", "config.json: model_type \"gpt2\" is not one of llama, "},
        {"{'model_type': null}", "model_type"},
        {"{'model_type': 3}", "model_type must be a string"},
        {"{'hidden_act': 'gelu'}", "hidden_act \"gelu\""},
        {"{'quantization_config': {'quant_method': 'bitsandbytes'}}", "quantization_config"},
        {"{'hidden_size': 4294967312}", "hidden_size must be"}, // 16, in 32 bits.
        {"{'hidden_size': 20}", "hidden_size is 20, but must be a multiple of 8"},
        {"{'intermediate_size': 28}", "intermediate_size is 28"},
        {"{'head_dim': 520}", "head_dim is 520"},
        {"{'num_attention_heads': 4}", "head_dim is 4"},
        {"{'num_attention_heads': 32}", "head_dim is 0"},
        {"{'num_key_value_heads': 3}", "num_key_value_heads (3) must divide"},
        {"{'rms_norm_eps': 0}", "rms_norm_eps"},
        {"{'attention_bias': 'no'}", "attention_bias must be true or false"},
        {"{'eos_token_id': ['2']}", "eos_token_id"},
        {"{'partial_rotary_factor': 0.5}", "partial_rotary_factor"},
        {"{'rope_parameters': {'partial_rotary_factor': 0.5}}", "partial_rotary_factor"},
        {"{'rope_parameters': {'full_attention': {}}}", "rope_parameters for each layer type"},
        {"{'rope_parameters': {'rope_type': 'mrope'}}", "rope_type \"mrope\""},
        {"{'rope_scaling': {'type': 'su'}}", "rope_scaling: short_factor must list"},
        {"{'rope_scaling': 2}", "rope_scaling must be an object"},
        {"{'rope_scaling': {'type': 'linear'}}", "factor is missing"},
        {"{'rope_scaling': {'type': 'yarn', 'factor': 0}}", "factor must be"},
        {"{'rope_scaling': {'type': 'llama3', 'factor': 8}}", "low_freq_factor"},
        {"{'model_type': 'granite', 'logits_scaling': 0}", "logits_scaling"},
        {"{'model_type': 'mistral', 'sliding_window': 0}", "sliding_window"},
        {"{'model_type': 'smollm3', 'no_rope_layers': []}", "no_rope_layers must have a 0 or a 1"},
        {"{'model_type': 'smollm3', 'no_rope_layer_interval': 0}", "no_rope_layer_interval"},
        {"{'model_type': 'qwen2', 'layer_types': []}", "layer_types must list 1"},
        {"{'model_type': 'qwen2', 'layer_types': ['linear_attention']}", "layer_types[0]"},
        {"{'model_type': 'qwen2', 'layer_types': ['sliding_attention']}", "layer_types[0]"},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        expect_refusal(faults[i][0], faults[i][1]);
    }
}

static void expect_family_refusal(const char *family, const char *fields, const char *words) {
    char *config = memory_format("{'model_type': '%s', %s}", family, fields);
    Checkpoint checkpoint = {.config = quoted_json_parse(config)};
    Architecture architecture;
    Error error = {0};
    cr_expect_neq(architecture_read(&checkpoint, &architecture, &error), STATUS_OK, "%s", config);
    cr_expect(strstr(error.message, words), "%s: %s", config, error.message);
    checkpoint_close(&checkpoint);
    free(config);
}

Test(architecture, names_a_senseless_size_of_experts_or_state) {
    static const char *const fields[][2] = {
        {"mixtral", "num_local_experts"},
        {"qwen3_moe", "num_experts"},
        {"qwen3_moe", "num_experts_per_tok"},
        {"qwen3_moe", "moe_intermediate_size"},
        {"qwen3_moe", "decoder_sparse_step"},
        {"lfm2", "block_ff_dim"},
        {"lfm2", "block_multiple_of"},
        {"lfm2", "block_ffn_dim_multiplier"},
        {"lfm2_moe", "num_dense_layers"},
        {"lfm2_moe", "routed_scaling_factor"},
        {"kimi_linear", "num_experts_per_token"},
        {"kimi_linear", "num_shared_experts"},
        {"kimi_linear", "kv_lora_rank"},
        {"kimi_linear", "qk_nope_head_dim"},
        {"kimi_linear", "qk_rope_head_dim"},
        {"kimi_linear", "v_head_dim"},
        {"kimi_linear", "linear_num_heads"},
        {"kimi_linear", "linear_head_dim"},
        {"kimi_linear", "linear_conv_kernel_dim"},
        {"kimi_linear", "model_max_length"},
    };
    static const char *const values[] = {"-8", "1e300", "9223372036854775807", "'8'", "[8]"};
    for (size_t field = 0; field < COUNT_OF(fields); field++) {
        for (size_t value = 0; value < COUNT_OF(values); value++) {
            char *change = memory_format("'%s': %s", fields[field][1], values[value]);
            expect_family_refusal(fields[field][0], change, fields[field][1]);
            free(change);
        }
    }
}

Test(architecture, names_experts_or_state_that_it_cannot_run) {
    static const char *const faults[][3] = {
        {"mixtral", "'num_local_experts': 1", "num_experts_per_tok (2) is more than"},
        {"mixtral", "'num_local_experts': 513", "more than 512 is not supported"},
        {"qwen3_moe", "'num_experts_per_tok': 25", "more than 24 is not supported"},
        {"qwen3_moe", "'moe_intermediate_size': 12", "must be a multiple of 8"},
        {"qwen3_moe", "'mlp_only_layers': [-1]", "mlp_only_layers must list layers"},
        {"lfm2", "'full_attn_idxs': []", "no full_attention"},
        {"lfm2", "'full_attn_idxs': 2", "full_attn_idxs must list layers, counted from 0"},
        {"lfm2", "'full_attn_idxs': [1], 'conv_L_cache': 1", "conv_L_cache must be"},
        {"lfm2", "'full_attn_idxs': [1], 'conv_L_cache': 5", "more than 4 is not supported"},
        {"lfm2", "'layer_types': ['conv']", "layer_types must list 32 layers"},
        {"lfm2", "'block_ff_dim': 1", "block_ff_dim is 0"},
        {"lfm2", "'block_ffn_dim_multiplier': 1e9", "intermediate_size is"},
        {"deepseek_v3", "'n_group': 3", "n_group must part the experts evenly"},
        {"deepseek_v3", "'topk_group': 9", "n_group must part the experts evenly"},
        {"deepseek_v3", "'n_group': 64", "more than 32 is not supported"},
        {"deepseek_v3", "'scoring_func': 'softmax'", "only sigmoid is"},
        {"glm4_moe_lite", "'rope_interleave': false", "rope_interleave must be true"},
        {"kimi_linear", "'q_lora_rank': 1536", "q_lora_rank is not supported"},
        {"kimi_linear", "'mla_use_nope': false", "mla_use_nope must be true"},
        {"kimi_linear", "'num_expert_group': 8", "num_expert_group is 8"},
        {"kimi_linear", "'moe_router_activation_func': 'softmax'", "only sigmoid is"},
        {"kimi_linear", "'num_shared_experts': 257", "more than 256 is not supported"},
        {"kimi_linear", "'kv_lora_rank': 64", "qk_nope_head_dim is 128"},
        {"kimi_linear", "'linear_attn_config': 4", "linear_attn_config must be an object"},
        {"kimi_linear", "'linear_attn_config': {'head_dim': 256}", "config: head_dim is 256"},
        {"kimi_linear", "'linear_attn_config': {'full_attn_layers': [0]}", "counted from 1"},
        {"kimi_linear", "'linear_attn_config': {'full_attn_layers': [2], 'kda_layers': [1, 2]}",
         "layer 2 must be in just one of"},
        {"kimi_linear", "'linear_attn_config': {'full_attn_layers': [2], 'kda_layers': [1]}",
         "layer 3 must be in just one of"},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        expect_family_refusal(faults[i][0], faults[i][1], faults[i][2]);
    }
}

Test(architecture, names_what_it_cannot_run_of_gemma_or_gpt_oss) {
    static const char *const faults[][3] = {
        {"gemma3_text", "'hidden_activation': 'silu'", "hidden_activation \"silu\""},
        {"gemma3_text", "'use_bidirectional_attention': true", "must be false"},
        {"gemma3_text", "'query_pre_attn_scalar': 0", "query_pre_attn_scalar must be"},
        {"gemma3_text", "'sliding_window_pattern': 0", "sliding_window_pattern must be"},
        {"gemma4_text", "'use_bidirectional_attention': 'all'", "must not be all"},
        {"gemma4_text", "'global_head_dim': 520", "global_head_dim is 520"},
        {"gemma4_text", "'attention_k_eq_v': true, 'num_global_key_value_heads': 3", "must divide"},
        {"gemma4_text", "'per_layer_config': [5]", "per_layer_config: may only give"},
        {"gemma4_text", "'per_layer_config': {'5': {'head_dim': 64}}", "the same to every layer"},
        {"gemma4_text", "'num_kv_shared_layers': 26", "leaves layer 5 no earlier one"},
        {"gemma4_text", "'num_kv_shared_layers': 31", "leaves layer 0 no earlier one"},
        {"gemma4_text", "'hidden_size_per_layer_input': 12", "must be a multiple of 8"},
        {"gemma4_text", "'hidden_size_per_layer_input': 16384", "hidden_size_per_layer_input is"},
        {"gemma4_text", "'enable_moe_block': true, 'num_experts': 4", "top_k_experts must be"},
        {"gemma4_text", "'enable_moe_block': true, 'num_experts': 4, 'top_k_experts': 2",
         "moe_intermediate_size is 0"},
        {"gpt_oss", "'swiglu_limit': 8", "swiglu_limit other than 7"},
        {"gpt_oss", "'num_local_experts': 2", "num_experts_per_tok (4) is more than"},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        expect_family_refusal(faults[i][0], faults[i][1], faults[i][2]);
    }
}

// The tiny models, which transformers 5 saves, have other spellings.
Test(architecture, reads_gemma_as_it_was_published) {
    Architecture third = architecture_of(
        "{'model_type': 'gemma3_text', 'query_pre_attn_scalar': 64, 'sliding_window': 1024,"
        " 'rope_scaling': {'rope_type': 'linear', 'factor': 8}}");
    cr_expect_eq(third.layers[4].window, 1024);
    cr_expect_eq(third.layers[5].window, 0);
    cr_expect_eq(third.layers[5].scale, 0.125);
    cr_expect_eq(third.rope.frequencies[0], 0.125f);
    cr_expect_eq(third.window_rope.frequencies[0], 1);
    Architecture fourth =
        architecture_of("{'model_type': 'gemma4_text', 'attention_k_eq_v': true,"
                        " 'num_global_key_value_heads': 2, 'global_head_dim': 384}");
    cr_expect_eq(fourth.layers[4].kv_heads, 4);
    cr_expect_eq(fourth.layers[4].kv_source, KV_PROJECTED);
    cr_expect_eq(fourth.layers[5].kv_heads, 2);
    cr_expect_eq(fourth.layers[5].head_size, 384);
    cr_expect_eq(fourth.layers[5].kv_source, KV_KEYS_AS_VALUES);
    cr_expect_gt(fourth.rope.frequencies[47], 0);
    cr_expect_eq(fourth.rope.frequencies[48], 0);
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
                            "{'eos_token_id': [7.0, 2, -1, 11, 4294967299]}");
    ModelShape shape = model_folder_expect_shape();
    cr_assert_eq(shape.end_token_count, 2);
    cr_expect_eq(shape.end_tokens[0], 2);
    cr_expect_eq(shape.end_tokens[1], 7);
    model_folder_configure(&folder, "{'vocab_size': 99, 'eos_token_id': [10, 11, 12, 13, 14, 15,"
                                    " 16, 17, 18, 19, 20, 21, 22, 23, 24]}");
    model_folder_expect_refusal("generation_config.json: eos_token_id lists more than 16");
    model_folder_destroy(&folder);
}
