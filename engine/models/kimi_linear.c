// Kimi Linear (arXiv 2510.26692): three layers of Kimi Delta Attention to one of multi-head latent
// attention with no positions. After the first layer come experts, chosen by sigmoid scores, and a
// shared one.
#include "engine/models/deepseek_v3.h"

static const ConfigKey KEYS[] = {
    {"model_max_length", NULL, TO_INTEGER(shape.context, 2, MODEL_MAX_CONTEXT), 0},
    {"num_experts_per_token", NULL,
     TO_COUNT(shape.experts_per_token, 1, LAYER_MAX_EXPERTS_PER_TOKEN), 0},
    {"moe_renormalize", NULL, TO_BOOLEAN(shape.router.renormalizes), 0},
    {"linear_num_heads", NULL, TO_INTEGER(shape.delta_heads, 1, ARCHITECTURE_MAX_HEADS), 0},
    {"linear_conv_kernel_dim", "ssm.conv_kernel", TO_COUNT(shape.taps, 2, LAYER_MAX_TAPS), 0},
    {"linear_head_dim", "kda.head_dim", TO_WIDTH(shape.delta_size, LAYER_MAX_DELTA_SIZE), 0},
    {0},
};

// Published configurations have these in linear_attn_config, and there they win.
static const ConfigKey SECTION_KEYS[] = {
    {"num_heads", NULL, TO_INTEGER(shape.delta_heads, 1, ARCHITECTURE_MAX_HEADS), 0},
    {"head_dim", NULL, TO_WIDTH(shape.delta_size, LAYER_MAX_DELTA_SIZE), 0},
    {"short_conv_kernel_size", NULL, TO_COUNT(shape.taps, 2, LAYER_MAX_TAPS), 0},
    {0},
};

// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_KDA_CONV, "self_attn.conv1d.", "ssm_conv1d.",
     {DIM_THREE, DIM_MIXED, DIM_TAPS}, DIM_MIXED, 0},
    {ROLE_KDA_QUERY_CONV, "self_attn.q_conv1d.", "ssm_conv1d_q.",
     {DIM_MIXED, DIM_TAPS}, DIM_MIXED, 0},
    {ROLE_KDA_KEY_CONV, "self_attn.k_conv1d.", "ssm_conv1d_k.",
     {DIM_MIXED, DIM_TAPS}, DIM_MIXED, 0},
    {ROLE_KDA_VALUE_CONV, "self_attn.v_conv1d.", "ssm_conv1d_v.",
     {DIM_MIXED, DIM_TAPS}, DIM_MIXED, 0},
    {ROLE_KDA_DECAY_IN, "self_attn.forget_gate.f_a_proj.", "ssm_f_a.",
     {DIM_HEAD, DIM_HIDDEN}, DIM_NONE, TENSOR_UNROUNDED},
    {ROLE_KDA_DECAY_OUT, "self_attn.forget_gate.f_b_proj.", "ssm_f_b.",
     {DIM_MIXED, DIM_HEAD}, DIM_MIXED, TENSOR_UNROUNDED},
    {ROLE_KDA_DECAY_BIAS, "self_attn.forget_gate.dt_bias", "ssm_dt.bias",
     {DIM_MIXED}, DIM_MIXED, 0},
    {ROLE_KDA_RATES, "self_attn.forget_gate.A_log", "ssm_a",
     {DIM_HEADS}, DIM_HEADS, TENSOR_ANY_SHAPE},
    {ROLE_KDA_BETA, "self_attn.b_proj.", "ssm_beta.",
     {DIM_HEADS, DIM_HIDDEN}, DIM_HEADS, TENSOR_UNROUNDED},
    {ROLE_KDA_GATE_IN, "self_attn.g_a_proj.", "ssm_g_a.",
     {DIM_HEAD, DIM_HIDDEN}, DIM_NONE, TENSOR_UNROUNDED},
    {ROLE_KDA_GATE_OUT, "self_attn.g_b_proj.", "ssm_g_b.",
     {DIM_MIXED, DIM_HEAD}, DIM_MIXED, TENSOR_UNROUNDED},
    {ROLE_KDA_NORM, "self_attn.o_norm.", "ssm_norm.", {DIM_HEAD}, DIM_NONE, 0},
    {0},
};
// clang-format on

static const TensorAlias ALIASES[] = {
    {"mlp.experts.#.gate_proj.", "block_sparse_moe.experts.#.w1."},
    {"mlp.experts.#.up_proj.", "block_sparse_moe.experts.#.w3."},
    {"mlp.experts.#.down_proj.", "block_sparse_moe.experts.#.w2."},
    {"mlp.", "block_sparse_moe."},
    {"self_attn.forget_gate.", "self_attn."},
    {0},
};

static Status read_mla(const json_t *config, ModelShape *shape, LayerShape *layer, Error *error) {
    bool is_unrotated = true;
    TRY(field_boolean(config, "mla_use_nope", &is_unrotated, error));
    if (!is_unrotated) {
        return error_set(error, STATUS_UNSUPPORTED, "mla_use_nope must be true");
    }
    if (field_get(config, "q_lora_rank") != NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "a q_lora_rank is not supported");
    }
    return deepseek_read_mla(config, shape, layer, error);
}

// A published configuration lists both kinds of layer, counted from 1.
static Status read_layer_lists(const json_t *section, int32_t layers, bool *attends, Error *error) {
    if (section != NULL && !json_is_object(section)) {
        return error_set(error, STATUS_INVALID, "linear_attn_config must be an object");
    }
    if (field_get(section, "full_attn_layers") == NULL) {
        for (int32_t layer = 4; layer < layers; layer += 4) {
            attends[layer] = true;
        }
        return STATUS_OK;
    }
    bool is_delta[ARCHITECTURE_MAX_LAYERS] = {0};
    TRY(decoder_read_numbers(section, "full_attn_layers", 1, layers, attends, error));
    TRY(decoder_read_numbers(section, "kda_layers", 1, layers, is_delta, error));
    for (int32_t layer = 0; layer < layers && field_get(section, "kda_layers") != NULL; layer++) {
        if (is_delta[layer] == attends[layer]) {
            return error_set(error, STATUS_INVALID,
                             "layer %d must be in just one of kda_layers and full_attn_layers",
                             layer + 1);
        }
    }
    return STATUS_OK;
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    const json_t *section = field_get(config, "linear_attn_config");
    bool attends[ARCHITECTURE_MAX_LAYERS] = {0};
    TRY(field_get(config, "layer_types") != NULL
            ? decoder_read_words(config, "layer_types", "linear_attention", "full_attention",
                                 shape->layers, attends, error)
            : read_layer_lists(section, shape->layers, attends, error));
    Status status = keys_read((KeyTables){SECTION_KEYS}, section, architecture, error);
    TRY(error_wrap(error, status, "linear_attn_config"));
    LayerShape mla;
    TRY(read_mla(config, shape, &mla, error));
    TRY(decoder_repeat(mla, architecture, error));
    for (int32_t i = 0; i < shape->layers; i++) {
        if (!attends[i]) {
            architecture->layers[i] = (LayerShape){MIXER_KDA,
                                                   .query_heads = shape->delta_heads,
                                                   .kv_heads = shape->delta_heads,
                                                   .head_size = shape->delta_size,
                                                   .value_size = shape->delta_size,
                                                   .mlp_width = shape->feed_forward};
        }
    }
    return deepseek_add_experts(config, architecture, error);
}

// GGUF has one count of heads for both kinds of layer.
static Status read_gguf(const Checkpoint *checkpoint, Error *error) {
    (void)error;
    json_object_set(checkpoint->config, "linear_num_heads",
                    field_get(checkpoint->config, "num_attention_heads"));
    return STATUS_OK;
}

static Status check_gguf(const Architecture *architecture, Error *error) {
    const ModelShape *shape = &architecture->shape;
    if (shape->delta_heads > 0 && shape->delta_heads != shape->query_heads) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "GGUF cannot describe %d delta heads beside %d attention heads",
                         shape->delta_heads, shape->query_heads);
    }
    return STATUS_OK;
}

// clang-format off
const Family kimi_linear_family = {
    .name = "kimi_linear",
    .defaults = {
        .layers = 27, .hidden = 2304, .feed_forward = 9216, .query_heads = 32, .kv_heads = 1,
        .latent_size = 512, .own_key_size = 128, .value_size = 128,
        .delta_heads = 32, .delta_size = 128, .taps = 4,
        .vocabulary = 163840, .context = 1048576, .norm_epsilon = 1e-5,
        .experts = 256, .experts_per_token = 8, .expert_width = 1024, .shared_experts = 1,
        .dense_layers = 1,
        .router = {SCORING_SIGMOID, .has_bias = true, .renormalizes = true,
                   .epsilon = 1e-20, .scale = 2.446},
    },
    .keys = {DECODER_KEYS, EXPERT_KEYS, KEYS, DEEPSEEK_KEYS},
    .tensors = {TENSORS, DEEPSEEK_TENSORS, DECODER_TENSORS, EXPERT_TENSORS},
    .aliases = ALIASES,
    .list_layers = list_layers,
    .gguf = {"kimi-linear", .recurrent_type = "linear_attention", .read = read_gguf,
             .check = check_gguf},
};
// clang-format on
