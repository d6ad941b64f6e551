// Granite 4: Granite 3, in which most mixers may be Mamba-2 (arXiv 2405.21060), and attention then
// has no positions. Each layer has a shared MLP, and may have experts beside it.
#include "engine/models/decoder.h"
#include "engine/models/gguf_config.h"

enum {
    EXPANSION = 2,
    MAX_EXPANSION = 64,
};

// A model with no layers of Mamba-2 has its sizes too, so they are judged later.
static const ConfigKey KEYS[] = {
    {"attention_bias", "attn_output.bias", TO_BOOLEAN(shape.attention_bias), KEY_IS_TENSOR},
    {"has_rope", "rope.scaling.finetuned", NAMED_ONLY(KEY_BOOLEAN), 0},
    {"mamba_d_conv", "ssm.conv_kernel", TO_COUNT(shape.taps, 2, LAYER_MAX_TAPS), 0},
    {"mamba_conv_bias", "ssm_conv1d.bias", TO_BOOLEAN(shape.convolution_bias), KEY_IS_TENSOR},
    {"mamba_d_state", "ssm.state_size",
     TO_INTEGER(shape.linear.key_size, 1, ARCHITECTURE_MAX_WIDTH), 0},
    // With more, transformers and llama.cpp would norm unlike sets of heads together.
    {"mamba_n_groups", "ssm.group_count", TO_COUNT(shape.linear.groups, 1, 1), 0},
    {"mamba_n_heads", "ssm.time_step_rank", TO_WIDTH(shape.linear.heads, ARCHITECTURE_MAX_HEADS),
     0},
    LINEAR_WIDTH_KEY,
    {"num_local_experts", "expert_count", TO_COUNT(shape.experts, 0, LAYER_MAX_EXPERTS), 0},
    {"num_experts_per_tok", "expert_used_count",
     TO_COUNT(shape.experts_per_token, 0, LAYER_MAX_EXPERTS_PER_TOKEN), 0},
    {"shared_intermediate_size", "expert_shared_feed_forward_length",
     TO_WIDTH(shape.shared_width, ARCHITECTURE_MAX_WIDTH), 0},
    {0},
};

// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_GATE_UP, "shared_mlp.input_linear.", "ffn_gate_up.",
     {DIM_TWO, DIM_MLP, DIM_HIDDEN}, DIM_MLP, 0},
    {ROLE_DOWN, "shared_mlp.output_linear.", "ffn_down.", {DIM_HIDDEN, DIM_MLP}, DIM_MLP, 0},
    {ROLE_SHARED_GATE, "shared_mlp.gate.", "ffn_gate_shexp.", {DIM_MLP, DIM_HIDDEN}, DIM_MLP, 0},
    {ROLE_SHARED_UP, "shared_mlp.up.", "ffn_up_shexp.", {DIM_MLP, DIM_HIDDEN}, DIM_MLP, 0},
    {ROLE_SHARED_GATE_UP, "shared_mlp.input_linear.", "ffn_gate_up_shexp.",
     {DIM_TWO, DIM_MLP, DIM_HIDDEN}, DIM_MLP, 0},
    {ROLE_SHARED_DOWN, "shared_mlp.output_linear.", "ffn_down_shexp.",
     {DIM_HIDDEN, DIM_MLP}, DIM_MLP, 0},
    {ROLE_ROUTER, "block_sparse_moe.router.", "ffn_gate_inp.",
     {DIM_EXPERTS, DIM_HIDDEN}, DIM_NONE, TENSOR_NEVER_FP8},
    {ROLE_STACKED_GATE_UP, "block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps.",
     {DIM_EXPERTS, DIM_TWO, DIM_EXPERT, DIM_HIDDEN}, DIM_EXPERT, 0},
    {ROLE_STACKED_DOWN, "block_sparse_moe.experts.down_proj", "ffn_down_exps.",
     {DIM_EXPERTS, DIM_HIDDEN, DIM_EXPERT}, DIM_EXPERT, 0},
    {0},
};
// clang-format on

static const TensorAlias ALIASES[] = {
    {"block_sparse_moe.router.", "block_sparse_moe.router.layer."},
    {"block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"},
    {"block_sparse_moe.experts.down_proj", "block_sparse_moe.output_linear.weight"},
    {0},
};

// JSON has no number for the upper limit, which is infinite in every published model.
static Status check_step_limits(const json_t *config, Error *error) {
    const json_t *limits = field_get(config, "time_step_limit");
    if (json_number_value(json_array_get(limits, 0)) != 0 ||
        json_is_number(json_array_get(limits, 1))) {
        return error_set(error, STATUS_UNSUPPORTED, "time_step_limit must be from 0 to Infinity");
    }
    return STATUS_OK;
}

static Status add_mamba(const json_t *config, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    bool attends[ARCHITECTURE_MAX_LAYERS] = {0};
    const json_t *first = json_array_get(field_get(config, "layer_types"), 0);
    bool is_as_published = field_is_text(first, "mamba") || field_is_text(first, "attention");
    TRY(decoder_read_words(config, "layer_types", is_as_published ? "mamba" : "linear_attention",
                           is_as_published ? "attention" : "full_attention", shape->layers, attends,
                           error));
    TRY(field_off(config, "mamba_proj_bias", error));
    TRY(check_step_limits(config, error));
    int32_t expansion = EXPANSION;
    TRY(field_integer(config, "mamba_expand", 1, MAX_EXPANSION, &expansion, error));
    shape->linear_width = shape->linear_width > 0 ? shape->linear_width : expansion * shape->hidden;
    return decoder_add_linear(MIXER_MAMBA2, attends, architecture, error);
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    shape->expert_width = shape->feed_forward;
    shape->feed_forward = shape->experts > 0 ? shape->feed_forward : shape->shared_width;
    TRY(decoder_repeat_gqa(config, decoder_biases(shape), architecture, error));
    if (!field_is_text(field_get(config, "position_embedding_type"), "rope")) {
        decoder_remove_rope(architecture);
    }
    TRY(add_mamba(config, architecture, error));
    if (shape->experts > 0 && shape->experts_per_token == 0) {
        return error_set(error, STATUS_INVALID, "num_experts_per_tok must be at least 1");
    }
    return shape->experts > 0 ? decoder_add_experts(config, architecture, error) : STATUS_OK;
}

static Status read_gguf(const Checkpoint *checkpoint, Error *error) {
    (void)error;
    bool has_rope = !json_is_false(field_get(checkpoint->config, "has_rope"));
    json_object_set_new(checkpoint->config, "position_embedding_type",
                        json_string(has_rope ? "rope" : "nope"));
    return STATUS_OK;
}

static void describe(const Architecture *architecture, json_t *fields, json_t *entries) {
    (void)entries;
    json_object_set_new(fields, "has_rope", json_boolean(architecture->rope.pairs > 0));
}

// clang-format off
const Family granite_hybrid_family = {
    .name = "granitemoehybrid",
    .defaults = {
        .layers = 32, .hidden = 4096, .feed_forward = 11008, .query_heads = 32,
        .vocabulary = 32000, .context = 2048, .norm_epsilon = 1e-6, .rope_theta = 1e4,
        .attention_scale = 1,
        .linear = {.heads = 128, .groups = 1, .key_size = 256}, .taps = 4, .convolution_bias = true,
        .experts = 8, .experts_per_token = 2, .shared_experts = 1, .shared_width = 1024,
        .router = {SCORING_SOFTMAX, .renormalizes = true, .scale = 1},
    },
    .keys = {DECODER_KEYS, MULTIPLIER_KEYS, ROPE_KEYS, KEYS},
    .tensors = {TENSORS, MAMBA2_TENSORS, DECODER_TENSORS, EXPERT_TENSORS},
    .aliases = ALIASES,
    .list_layers = list_layers,
    .gguf = {"granitehybrid", .recurrent_type = "linear_attention", .interleaves_pairs = true,
             .read = read_gguf, .describe = describe},
};
// clang-format on
