// GLM-4.5 (arXiv 2508.06471), 4.6 and 4.7: grouped-query attention that rotates half of each head,
// and DeepSeek-V3's experts. The files may also hold a head that predicts a further token (MTP).
#include "engine/models/deepseek_v3.h"

static const ConfigKey KEYS[] = {
    {"attention_bias", "attn_q.bias", TO_BOOLEAN(shape.attention_bias), KEY_IS_TENSOR},
    {"use_qk_norm", "attn_q_norm.weight", NAMED_ONLY(KEY_BOOLEAN), KEY_IS_TENSOR},
    {0},
};

// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_FEED_FORWARD_NORM, "post_attention_layernorm.", "post_attention_norm.",
     {DIM_HIDDEN}, DIM_NONE, 0},
    {0},
};
// clang-format on

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    LayerShape layer = {.input_bias = architecture->shape.attention_bias};
    TRY(field_boolean(config, "use_qk_norm", &layer.qk_norm, error));
    TRY(decoder_repeat_gqa(config, layer, architecture, error));
    return deepseek_add_experts(config, architecture, error);
}

// clang-format off
#define DEFAULTS \
    .layers = 46, .hidden = 4096, .feed_forward = 10944, .query_heads = 96, .kv_heads = 8, \
    .norm_epsilon = 1e-5, .rope_theta = 1e4, .rotated_share = 0.5, \
    .experts = 128, .experts_per_token = 8, .expert_width = 1408, .shared_experts = 1, \
    .dense_layers = 1, .router = {DEEPSEEK_ROUTER, .scale = 1, .groups = 1, .chosen_groups = 1}
#define TABLES \
    .keys = {DECODER_KEYS, ROPE_KEYS, EXPERT_KEYS, DEEPSEEK_ROUTER_KEYS, KEYS}, \
    .tensors = {TENSORS, DEEPSEEK_TENSORS, DECODER_TENSORS, EXPERT_TENSORS}, \
    .list_layers = list_layers, .mtp = &DEEPSEEK_MTP

const Family glm4_moe_family = {
    .name = "glm4_moe",
    .defaults = {DEFAULTS, .vocabulary = 151552, .context = 131072},
    TABLES,
    .gguf = {"glm4moe", .has_mtp = true},
};

// That inside GLM-4.5V and 4.6V. No file has its marker, since GGUF leaves it no defaults to
// differ in.
const Family glm4v_moe_text_family = {
    .name = "glm4v_moe_text",
    .defaults = {DEFAULTS, .vocabulary = 151424, .context = 65536, .attention_bias = true},
    TABLES,
    .gguf = {"glm4moe", "vision", .has_mtp = true},
};
// clang-format on
