// DeepSeek-V3 (arXiv 2412.19437), and Kimi K2 and GLM-4.7-Flash, which are the same in other sizes:
// multi-head latent attention with RoPE on the shared key, and queries of a low rank. After the
// first layers come a shared expert and others, chosen by sigmoid scores within the best groups.
#include "engine/models/deepseek_v3.h"

#include <math.h>

#include "engine/models/gguf_config.h"

const ConfigKey DEEPSEEK_KEYS[] = {
    {"attention_bias", "attn_output.bias", TO_BOOLEAN(shape.attention_bias), KEY_IS_TENSOR},
    {"q_lora_rank", "attention.q_lora_rank", TO_WIDTH(shape.query_rank, ARCHITECTURE_MAX_WIDTH),
     KEY_ZERO_IS_ABSENT},
    {"kv_lora_rank", "attention.kv_lora_rank", TO_WIDTH(shape.latent_size, LAYER_MAX_LATENT_SIZE),
     0},
    {"v_head_dim", "attention.value_length_mla", NAMED_ONLY(KEY_INTEGER), 0},
    {0},
};

const ConfigKey DEEPSEEK_ROUTER_KEYS[] = {
    {"n_routed_experts", NULL, TO_COUNT(shape.experts, 1, LAYER_MAX_EXPERTS), 0},
    {"topk_group", "expert_group_used_count",
     TO_COUNT(shape.router.chosen_groups, 1, LAYER_MAX_EXPERT_GROUPS), KEY_ZERO_IS_ABSENT},
    {0},
};

// clang-format off
static const TensorSpec MTP_TENSORS[] = {
    {ROLE_DRAFT_EMBEDDING_NORM, "enorm.", "nextn.enorm.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_DRAFT_HIDDEN_NORM, "hnorm.", "nextn.hnorm.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_DRAFT_PROJECTION, "eh_proj.", "nextn.eh_proj.",
     {DIM_HIDDEN, DIM_PAIR}, DIM_NONE, TENSOR_UNROUNDED},
    {ROLE_DRAFT_FINAL_NORM, "shared_head.norm.", "nextn.shared_head_norm.",
     {DIM_HIDDEN}, DIM_NONE, 0},
    {0},
};

const MtpLayout DEEPSEEK_MTP = {NULL, MTP_TENSORS};

const TensorSpec DEEPSEEK_TENSORS[] = {
    {ROLE_MLA_QUERY, "self_attn.q_proj.", "attn_q.",
     {DIM_HEADS, DIM_MLA_QUERY, DIM_HIDDEN}, DIM_HEADS, 0},
    {ROLE_MLA_QUERY_DOWN, "self_attn.q_a_proj.", "attn_q_a.",
     {DIM_QUERY_RANK, DIM_HIDDEN}, DIM_NONE, TENSOR_INPUT_BIAS},
    {ROLE_MLA_QUERY_NORM, "self_attn.q_a_layernorm.", "attn_q_a_norm.",
     {DIM_QUERY_RANK}, DIM_NONE, 0},
    {ROLE_MLA_QUERY_UP, "self_attn.q_b_proj.", "attn_q_b.",
     {DIM_HEADS, DIM_MLA_QUERY, DIM_QUERY_RANK}, DIM_HEADS, 0},
    {ROLE_MLA_LATENT, "self_attn.kv_a_proj_with_mqa.", "attn_kv_a_mqa.",
     {DIM_HEAD, DIM_HIDDEN}, DIM_NONE, TENSOR_INPUT_BIAS},
    {ROLE_MLA_NORM, "self_attn.kv_a_layernorm.", "attn_kv_a_norm.", {DIM_LATENT}, DIM_NONE, 0},
    {ROLE_MLA_MAPS, "self_attn.kv_b_proj.", "attn_kv_b.",
     {DIM_HEADS, DIM_KEY_VALUE, DIM_LATENT}, DIM_HEADS, TENSOR_UNROUNDED},
    {ROLE_MLA_KEY_MAPS, "self_attn.k_b_proj.", "attn_k_b.",
     {DIM_HEADS, DIM_LATENT, DIM_OWN_KEY}, DIM_HEADS, TENSOR_UNROUNDED},
    {ROLE_MLA_VALUE_MAPS, "self_attn.v_b_proj.", "attn_v_b.",
     {DIM_HEADS, DIM_VALUE, DIM_LATENT}, DIM_HEADS, TENSOR_UNROUNDED},
    {ROLE_SHARED_GATE, "mlp.shared_experts.gate_proj.", "ffn_gate_shexp.",
     {DIM_MLP, DIM_HIDDEN}, DIM_MLP, 0},
    {ROLE_SHARED_UP, "mlp.shared_experts.up_proj.", "ffn_up_shexp.",
     {DIM_MLP, DIM_HIDDEN}, DIM_MLP, 0},
    {ROLE_SHARED_DOWN, "mlp.shared_experts.down_proj.", "ffn_down_shexp.",
     {DIM_HIDDEN, DIM_MLP}, DIM_MLP, 0},
    {0},
};
// clang-format on

Status deepseek_read_mla(const json_t *config, ModelShape *shape, LayerShape *layer, Error *error) {
    int32_t latent = shape->latent_size;
    int32_t shared_size = 64;
    *layer = (LayerShape){MIXER_MLA,
                          .query_heads = shape->query_heads,
                          .kv_heads = 1,
                          .value_size = shape->value_size,
                          .latent_size = latent,
                          .own_key_size = shape->own_key_size};
    TRY(field_width(config, "qk_rope_head_dim", LAYER_MAX_SHARED_KEY_SIZE, &shared_size, error));
    TRY(field_width(config, "qk_nope_head_dim", latent, &layer->own_key_size, error));
    TRY(field_width(config, "v_head_dim", latent, &layer->value_size, error));
    layer->head_size = shape->head_size = latent + shared_size;
    layer->scale = 1 / sqrt(layer->own_key_size + shared_size);
    layer->input_bias = layer->output_bias = shape->attention_bias;
    shape->query_rank = field_is_null(config, "q_lora_rank") ? 0 : shape->query_rank;
    return STATUS_OK;
}

Status deepseek_add_experts(const json_t *config, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    TRY(field_count(config, field_either(config, "num_shared_experts", "n_shared_experts"), 0,
                    ARCHITECTURE_MAX_WIDTH / shape->expert_width, &shape->shared_experts, error));
    return decoder_add_experts(config, architecture, error);
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    Rope *rope = &architecture->rope;
    if (json_is_false(field_get(config, "rope_interleave"))) {
        return error_set(error, STATUS_UNSUPPORTED, "rope_interleave must be true");
    }
    TRY(field_only(config, "scoring_func", "sigmoid", error));
    LayerShape layer;
    TRY(deepseek_read_mla(config, shape, &layer, error));
    TRY(rope_read(config, shape, layer.head_size - layer.latent_size, rope, error));
    shape->context = rope->context;
    layer.has_rope = true;
    layer.scale *= pow(rope_yarn_gain(rope, rope->recipe.all_weight), 2);
    TRY(decoder_repeat(layer, architecture, error));
    return deepseek_add_experts(config, architecture, error);
}

// DeepSeek-V2's files have the same name, and a softmax in the router.
static Status read_gguf(const Checkpoint *checkpoint, Error *error) {
    json_t *config = checkpoint->config;
    json_object_update_missing_new(
        config, json_pack("{s:n, s:i, s:i, s:i, s:b}", "q_lora_rank", "n_group", 1, "topk_group", 1,
                          "n_shared_experts", 0, "norm_topk_prob", false));
    if (field_get(config, "num_experts") != NULL &&
        !json_is_true(field_get(config, "use_expert_bias")) &&
        gguf_config_get(checkpoint->metadata, "expert_gating_func") == NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "DeepSeek-V2's router is not supported");
    }
    return STATUS_OK;
}

static Status check_gguf(const Architecture *architecture, Error *error) {
    if (architecture->rope.scale != 1) {
        return error_set(
            error, STATUS_UNSUPPORTED,
            "GGUF cannot describe YaRN whose mscale is not its mscale_all_dim in this family");
    }
    return STATUS_OK;
}

// clang-format off
#define DEFAULTS .kv_heads = 1, .latent_size = 512, .rope_theta = 1e4, .shared_experts = 1
#define TABLES \
    .keys = {DECODER_KEYS, ROPE_KEYS, EXPERT_KEYS, DEEPSEEK_KEYS, DEEPSEEK_ROUTER_KEYS}, \
    .tensors = {DEEPSEEK_TENSORS, DECODER_TENSORS, EXPERT_TENSORS}, \
    .list_layers = list_layers, .mtp = &DEEPSEEK_MTP
#define IN_GGUF .has_mtp = true, .yarn_unit = 0.1, .read = read_gguf, .check = check_gguf

const Family deepseek_v3_family = {
    .name = "deepseek_v3",
    .other_name = "kimi_k2",
    .defaults = {
        DEFAULTS, .layers = 61, .hidden = 7168, .feed_forward = 18432, .query_heads = 128,
        .query_rank = 1536, .own_key_size = 128, .value_size = 128,
        .vocabulary = 129280, .context = 4096, .norm_epsilon = 1e-6,
        .experts = 256, .experts_per_token = 8, .expert_width = 2048, .dense_layers = 3,
        .router = {DEEPSEEK_ROUTER, .scale = 2.5, .groups = 8, .chosen_groups = 4},
    },
    TABLES,
    .gguf = {"deepseek2", IN_GGUF},
};

const Family glm4_moe_lite_family = {
    .name = "glm4_moe_lite",
    .defaults = {
        DEFAULTS, .layers = 47, .hidden = 2048, .feed_forward = 10240, .query_heads = 20,
        .query_rank = 768, .own_key_size = 192, .value_size = 256,
        .vocabulary = 154880, .context = 202752, .norm_epsilon = 1e-5,
        .experts = 64, .experts_per_token = 4, .expert_width = 1536, .dense_layers = 1,
        .router = {DEEPSEEK_ROUTER, .scale = 1.8, .groups = 1, .chosen_groups = 1},
    },
    TABLES,
    .gguf = {"deepseek2", "nextn_predict_layers", IN_GGUF},
};
// clang-format on
