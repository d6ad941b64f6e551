// Phi-3 (arXiv 2404.14219) and Phi-4 (arXiv 2412.08905): Llama, in files that hold attention's
// three matrices in one tensor and the MLP's first two in another. Some have LongRoPE, on only a
// part of each head.
#include "engine/models/decoder.h"

// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_QKV, "self_attn.qkv_proj.", "attn_qkv.",
     {DIM_QKV_HEADS, DIM_HEAD, DIM_HIDDEN}, DIM_QKV_HEADS, 0},
    {ROLE_GATE_UP, "mlp.gate_up_proj.", "ffn_up.", {DIM_TWO, DIM_MLP, DIM_HIDDEN}, DIM_MLP, 0},
    {0},
};
// clang-format on

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    TRY(decoder_repeat_gqa(config, (LayerShape){.fuses_qkv = true}, architecture, error));
    // In this family alone, transformers takes it to mean LongRoPE.
    if (rope_has_type(&architecture->rope, "yarn")) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "rope_type \"yarn\" is not supported in this family");
    }
    // Phi-4-mini's window is longer than its context.
    json_int_t window = json_integer_value(field_get(config, "sliding_window"));
    architecture->shape.uses_window = window < architecture->shape.context;
    return decoder_add_windows(config, architecture, error);
}

// clang-format off
const Family phi3_family = {
    .name = "phi3",
    .defaults = {
        .layers = 32, .hidden = 3072, .feed_forward = 8192, .query_heads = 32,
        .vocabulary = 32064, .context = 4096, .norm_epsilon = 1e-5, .rope_theta = 1e4,
        .rotated_share = 1,
    },
    .keys = {DECODER_KEYS, WINDOW_KEYS, ROPE_KEYS},
    .tensors = {TENSORS, DECODER_TENSORS},
    .list_layers = list_layers,
    .gguf = {"phi3", .takes_divisors = true, .joins_gate_up = true},
};
// clang-format on
