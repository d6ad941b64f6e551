// gpt-oss (arXiv 2508.10925): every other layer has a short sliding window, and each head an
// attention sink. The experts and their router have biases, and their SwiGLU is clamped.
#include "engine/models/decoder.h"

// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_SINKS, "self_attn.sinks", "attn_sinks.weight", {DIM_HEADS}, DIM_HEADS, 0},
    {ROLE_FEED_FORWARD_NORM, "post_attention_layernorm.", "post_attention_norm.",
     {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_ROUTER, "mlp.router.", "ffn_gate_inp.",
     {DIM_EXPERTS, DIM_HIDDEN}, DIM_NONE, TENSOR_BIAS | TENSOR_NEVER_FP8},
    {ROLE_STACKED_GATE_UP, "mlp.experts.gate_up_proj", "ffn_gate_up_exps.",
     {DIM_EXPERTS, DIM_TWO, DIM_EXPERT, DIM_HIDDEN}, DIM_EXPERT, TENSOR_WOVEN},
    {ROLE_STACKED_DOWN, "mlp.experts.down_proj", "ffn_down_exps.",
     {DIM_EXPERTS, DIM_HIDDEN, DIM_EXPERT}, DIM_EXPERT, TENSOR_WOVEN},
    {ROLE_GATE_UP_BIASES, "mlp.experts.gate_up_proj_bias", "ffn_gate_up_exps.bias",
     {DIM_EXPERTS, DIM_EXPERT, DIM_TWO}, DIM_EXPERT, TENSOR_ANY_SHAPE},
    {ROLE_GATE_BIASES, "mlp.experts.gate_proj_bias", "ffn_gate_exps.bias",
     {DIM_EXPERTS, DIM_EXPERT}, DIM_EXPERT, 0},
    {ROLE_UP_BIASES, "mlp.experts.up_proj_bias", "ffn_up_exps.bias",
     {DIM_EXPERTS, DIM_EXPERT}, DIM_EXPERT, 0},
    {ROLE_DOWN_BIASES, "mlp.experts.down_proj_bias", "ffn_down_exps.bias",
     {DIM_EXPERTS, DIM_HIDDEN}, DIM_NONE, 0},
    {0},
};
// clang-format on

// A configuration that says nothing of RoPE has the published models' YaRN.
static Status repeat_with_yarn(const json_t *config, LayerShape layer, Architecture *architecture,
                               Error *error) {
    json_t *own =
        field_default(config, "rope_parameters",
                      json_pack("{s:s, s:i, s:i, s:b}", "rope_type", "yarn", "factor", 32,
                                "original_max_position_embeddings", 4096, "truncate", false));
    Status status = decoder_repeat_gqa(own, layer, architecture, error);
    json_decref(own);
    return status;
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    double limit = LAYER_GLU_LIMIT;
    TRY(field_positive(config, "swiglu_limit", &limit, error));
    if (limit != LAYER_GLU_LIMIT) {
        return error_set(error, STATUS_UNSUPPORTED, "a swiglu_limit other than %g is not supported",
                         LAYER_GLU_LIMIT);
    }
    // Whatever the keys that other families have for these may say.
    shape->expert_width = shape->feed_forward;
    shape->router = (RouterShape){SCORING_SOFTMAX, .renormalizes = true, .scale = 1};
    LayerShape layer = decoder_biases(shape);
    layer.has_sinks = layer.expert_bias = true;
    layer.glu = GLU_CLAMPED;
    TRY(repeat_with_yarn(config, layer, architecture, error));
    TRY(decoder_add_windows(config, architecture, error));
    return decoder_add_experts(config, architecture, error);
}

// clang-format off
const Family gpt_oss_family = {
    .name = "gpt_oss",
    .defaults = {
        .layers = 36, .hidden = 2880, .feed_forward = 2880, .query_heads = 64, .kv_heads = 8,
        .head_size = 64, .attention_bias = true,
        .vocabulary = 201088, .context = 131072, .norm_epsilon = 1e-5, .rope_theta = 150000,
        .uses_window = true, .window = 128, .window_period = 2,
        .experts = 128, .experts_per_token = 4,
    },
    .keys = {DECODER_KEYS, BIAS_KEYS, WINDOW_KEYS, ROPE_KEYS, EXPERT_KEYS},
    .tensors = {TENSORS, DECODER_TENSORS, EXPERT_TENSORS},
    .list_layers = list_layers,
    .gguf = {"gpt-oss", .untruncated_yarn = true},
};
// clang-format on
