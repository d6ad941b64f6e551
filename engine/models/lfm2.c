// LFM2 (arXiv 2511.23404): most layers mix by a gated short convolution, and the rest by
// grouped-query attention with a norm on queries and keys. LFM2-MoE has experts, chosen by sigmoid
// scores, after its first layers.
#include <math.h>

#include "config/base/numbers.h"
#include "engine/models/decoder.h"

static const ConfigKey KEYS[] = {
    {"norm_eps", NULL, TO_POSITIVE(shape.norm_epsilon), 0},
    {"conv_L_cache", "shortconv.l_cache", TO_COUNT(shape.taps, 2, LAYER_MAX_TAPS), 0},
    {"conv_bias", "shortconv.conv.bias", TO_BOOLEAN(shape.convolution_bias), KEY_IS_TENSOR},
    {0},
};

// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_FINAL_NORM, "embedding_norm.", "token_embd_norm.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_CONV_INPUT, "conv.in_proj.", "shortconv.in_proj.",
     {DIM_THREE, DIM_MIXED, DIM_HIDDEN}, DIM_MIXED, TENSOR_INPUT_BIAS},
    {ROLE_CONV, "conv.conv.", "shortconv.conv.", {DIM_MIXED, DIM_TAPS}, DIM_MIXED, 0},
    {ROLE_CONV_BIAS, "conv.conv.bias", "shortconv.conv.bias", {DIM_MIXED}, DIM_MIXED, 0},
    {ROLE_CONV_OUTPUT, "conv.out_proj.", "shortconv.out_proj.",
     {DIM_HIDDEN, DIM_MIXED}, DIM_MIXED, TENSOR_OUTPUT_BIAS},
    {0},
};
// clang-format on

static const TensorAlias ALIASES[] = {
    {"input_layernorm.", "operator_norm."},
    {"post_attention_layernorm.", "ffn_norm."},
    {"self_attn.q_norm.", "self_attn.q_layernorm."},
    {"self_attn.k_norm.", "self_attn.k_layernorm."},
    {"self_attn.o_proj.", "self_attn.out_proj."},
    {"mlp.gate_proj.", "feed_forward.w1."},
    {"mlp.up_proj.", "feed_forward.w3."},
    {"mlp.down_proj.", "feed_forward.w2."},
    {"mlp.experts.#.gate_proj.", "feed_forward.experts.#.w1."},
    {"mlp.experts.#.up_proj.", "feed_forward.experts.#.w3."},
    {"mlp.experts.#.down_proj.", "feed_forward.experts.#.w2."},
    {"mlp.gate.e_score_correction_bias", "feed_forward.expert_bias"},
    {"mlp.", "feed_forward."},
    {0},
};

static Status list_mixers(const json_t *config, Architecture *architecture, Error *error) {
    const ModelShape *shape = &architecture->shape;
    bool is_typed = field_get(config, "layer_types") != NULL;
    bool all_attend = !is_typed && field_get(config, "full_attn_idxs") == NULL;
    bool attends[ARCHITECTURE_MAX_LAYERS] = {0};
    TRY(is_typed
            ? decoder_read_words(config, "layer_types", "conv", "full_attention", shape->layers,
                                 attends, error)
            : decoder_read_numbers(config, "full_attn_idxs", 0, shape->layers, attends, error));
    TRY(decoder_repeat_gqa(config, (LayerShape){.qk_norm = true}, architecture, error));
    for (int32_t i = 0; i < shape->layers; i++) {
        if (!all_attend && !attends[i]) {
            architecture->layers[i] = (LayerShape){
                MIXER_CONVOLUTION, .input_bias = shape->convolution_bias,
                .output_bias = shape->convolution_bias, .mlp_width = shape->feed_forward};
        }
    }
    return STATUS_OK;
}

// The configuration gives the width that an MLP of the same size would have with no gate.
static Status read_adjusted_width(const json_t *config, int32_t *width, Error *error) {
    const char *name = field_either(config, "block_ff_dim", "intermediate_size");
    bool adjusts = true;
    double multiplier = 1;
    int32_t unit = 256;
    TRY(field_integer(config, name, 1, ARCHITECTURE_MAX_WIDTH, width, error));
    TRY(field_boolean(config, "block_auto_adjust_ff_dim", &adjusts, error));
    TRY(field_positive(config, "block_ffn_dim_multiplier", &multiplier, error));
    TRY(field_integer(config, "block_multiple_of", 1, ARCHITECTURE_MAX_WIDTH, &unit, error));
    if (adjusts) {
        *width = 2 * *width / 3;
    }
    if (adjusts && !field_is_null(config, "block_ffn_dim_multiplier")) {
        *width = ROUND_UP((int32_t)fmin(multiplier * *width, 1 << 30), unit);
    }
    return field_width(NULL, name, ARCHITECTURE_MAX_WIDTH, width, error);
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    TRY(read_adjusted_width(config, &architecture->shape.feed_forward, error));
    return list_mixers(config, architecture, error);
}

static Status list_moe_layers(const json_t *config, Architecture *architecture, Error *error) {
    TRY(list_mixers(config, architecture, error));
    return decoder_add_experts(config, architecture, error);
}

// GGUF has the true width.
static Status read_gguf(const Checkpoint *checkpoint, Error *error) {
    (void)error;
    json_object_set_new(checkpoint->config, "block_auto_adjust_ff_dim", json_false());
    return STATUS_OK;
}

// clang-format off
const Family lfm2_family = {
    .name = "lfm2",
    .defaults = {
        .layers = 32, .hidden = 2560, .feed_forward = 12288, .query_heads = 32, .kv_heads = 8,
        .vocabulary = 65536, .context = 128000, .norm_epsilon = 1e-5, .rope_theta = 1e6, .taps = 3,
    },
    .is_tied = true,
    .keys = {DECODER_KEYS, ROPE_KEYS, KEYS},
    .tensors = {TENSORS, DECODER_TENSORS},
    .aliases = ALIASES,
    .list_layers = list_layers,
    .gguf = {"lfm2", .recurrent_type = "conv", .read = read_gguf},
};

const Family lfm2_moe_family = {
    .name = "lfm2_moe",
    .defaults = {
        .layers = 32, .hidden = 2048, .feed_forward = 7168, .query_heads = 32, .kv_heads = 8,
        .vocabulary = 65536, .context = 128000, .norm_epsilon = 1e-5, .rope_theta = 1e6, .taps = 3,
        .experts = 32, .experts_per_token = 4, .expert_width = 1792, .dense_layers = 2,
        .router = {SCORING_SIGMOID, .has_bias = true, .renormalizes = true,
                   .epsilon = 1e-6, .scale = 1},
    },
    .is_tied = true,
    .keys = {DECODER_KEYS, ROPE_KEYS, EXPERT_KEYS, KEYS},
    .tensors = {TENSORS, DECODER_TENSORS, EXPERT_TENSORS},
    .aliases = ALIASES,
    .list_layers = list_moe_layers,
    .gguf = {"lfm2moe", .recurrent_type = "conv"},
};
// clang-format on
