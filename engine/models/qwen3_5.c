// Qwen3-Next, and Qwen3.5 and its successors: three layers of Gated DeltaNet (arXiv 2412.06464) to
// one of attention with a gate on its output (arXiv 2505.06708), in which a quarter of each head is
// rotated. Beside any experts there is a shared one, with a gate of its own. The files also hold a
// head that predicts a further token (MTP).
#include "engine/models/decoder.h"
#include "engine/models/gguf_config.h"
#include "engine/models/qwen3_vl.h"

enum {
    ATTENTION_INTERVAL = 4,
};

static const ConfigKey KEYS[] = {
    {"attention_bias", "attn_output.bias", TO_BOOLEAN(shape.attention_bias), KEY_IS_TENSOR},
    {"full_attention_interval", "full_attention_interval", NAMED_ONLY(KEY_INTEGER), 0},
    {"linear_conv_kernel_dim", "ssm.conv_kernel", TO_COUNT(shape.taps, 2, LAYER_MAX_TAPS), 0},
    {"linear_key_head_dim", "ssm.state_size", TO_WIDTH(shape.linear.key_size, LAYER_MAX_DELTA_SIZE),
     0},
    {"linear_value_head_dim", NULL, TO_WIDTH(shape.linear.value_size, LAYER_MAX_DELTA_SIZE), 0},
    {"linear_num_key_heads", "ssm.group_count",
     TO_INTEGER(shape.linear.groups, 1, ARCHITECTURE_MAX_HEADS), 0},
    {"linear_num_value_heads", "ssm.time_step_rank",
     TO_WIDTH(shape.linear.heads, ARCHITECTURE_MAX_HEADS), 0},
    LINEAR_WIDTH_KEY,
    {"shared_expert_intermediate_size", "expert_shared_feed_forward_length",
     TO_WIDTH(shape.shared_width, ARCHITECTURE_MAX_WIDTH), 0},
    {0},
};

// Only GGUF has the two tensors that join others.
// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_FEED_FORWARD_NORM, "post_attention_layernorm.", "post_attention_norm.",
     {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_LINEAR_INPUTS, "linear_attn.in_proj_qkv_z.", "attn_qkv_gate.",
     {DIM_INPUTS, DIM_HIDDEN}, DIM_INPUTS, 0},
    {ROLE_LINEAR_QKV, "linear_attn.in_proj_qkv.", "attn_qkv.",
     {DIM_CONVOLVED, DIM_HIDDEN}, DIM_CONVOLVED, 0},
    {ROLE_LINEAR_GATES, "linear_attn.in_proj_z.", "attn_gate.",
     {DIM_MIXED, DIM_HIDDEN}, DIM_MIXED, 0},
    {ROLE_LINEAR_BETAS_STEPS, "linear_attn.in_proj_b_a.", "ssm_beta_alpha.",
     {DIM_INPUTS, DIM_HIDDEN}, DIM_INPUTS, TENSOR_UNROUNDED},
    {ROLE_LINEAR_BETAS, "linear_attn.in_proj_b.", "ssm_beta.",
     {DIM_HEADS, DIM_HIDDEN}, DIM_HEADS, TENSOR_UNROUNDED},
    {ROLE_LINEAR_STEPS, "linear_attn.in_proj_a.", "ssm_alpha.",
     {DIM_HEADS, DIM_HIDDEN}, DIM_HEADS, TENSOR_UNROUNDED},
    {ROLE_LINEAR_CONV, "linear_attn.conv1d.", "ssm_conv1d.",
     {DIM_CONVOLVED, DIM_TAPS}, DIM_CONVOLVED, 0},
    {ROLE_LINEAR_STEP_BIAS, "linear_attn.dt_bias", "ssm_dt.bias", {DIM_HEADS}, DIM_HEADS, 0},
    {ROLE_LINEAR_RATES, "linear_attn.A_log", "ssm_a", {DIM_HEADS}, DIM_HEADS, 0},
    {ROLE_LINEAR_NORM, "linear_attn.norm.", "ssm_norm.", {DIM_VALUE}, DIM_NONE, 0},
    {ROLE_LINEAR_OUTPUT, "linear_attn.out_proj.", "ssm_out.",
     {DIM_HIDDEN, DIM_MIXED}, DIM_MIXED, 0},
    {ROLE_SHARED_GATE, "mlp.shared_expert.gate_proj.", "ffn_gate_shexp.",
     {DIM_MLP, DIM_HIDDEN}, DIM_MLP, 0},
    {ROLE_SHARED_UP, "mlp.shared_expert.up_proj.", "ffn_up_shexp.",
     {DIM_MLP, DIM_HIDDEN}, DIM_MLP, 0},
    {ROLE_SHARED_DOWN, "mlp.shared_expert.down_proj.", "ffn_down_shexp.",
     {DIM_HIDDEN, DIM_MLP}, DIM_MLP, 0},
    {0},
};

static const TensorSpec NEXT_TENSORS[] = {
    {ROLE_LINEAR_INPUTS, "linear_attn.in_proj_qkvz.", "ssm_in.",
     {DIM_INPUTS, DIM_HIDDEN}, DIM_INPUTS, TENSOR_BY_GROUP},
    {ROLE_LINEAR_BETAS_STEPS, "linear_attn.in_proj_ba.", "ssm_ba.",
     {DIM_INPUTS, DIM_HIDDEN}, DIM_INPUTS, TENSOR_BY_GROUP | TENSOR_UNROUNDED},
    {0},
};

static const TensorSpec MTP_TENSORS[] = {
    {ROLE_DRAFT_EMBEDDING_NORM, "pre_fc_norm_embedding.", "nextn.enorm.",
     {DIM_HIDDEN}, DIM_NONE, TENSOR_OFFSET},
    {ROLE_DRAFT_HIDDEN_NORM, "pre_fc_norm_hidden.", "nextn.hnorm.",
     {DIM_HIDDEN}, DIM_NONE, TENSOR_OFFSET},
    {ROLE_DRAFT_PROJECTION, "fc.", "nextn.eh_proj.",
     {DIM_HIDDEN, DIM_PAIR}, DIM_NONE, TENSOR_UNROUNDED},
    {ROLE_DRAFT_FINAL_NORM, "norm.", "nextn.shared_head_norm.",
     {DIM_HIDDEN}, DIM_NONE, TENSOR_OFFSET},
    {0},
};
// clang-format on

static const MtpLayout MTP = {"mtp.", MTP_TENSORS};

static Status read_attending_layers(const json_t *config, int32_t layers, bool *attends,
                                    Error *error) {
    if (field_get(config, "layer_types") != NULL) {
        return decoder_read_words(config, "layer_types", "linear_attention", "full_attention",
                                  layers, attends, error);
    }
    int32_t interval = ATTENTION_INTERVAL;
    TRY(field_integer(config, "full_attention_interval", 1, INT32_MAX, &interval, error));
    for (int32_t layer = 0; layer < layers; layer++) {
        attends[layer] = (layer + 1) % interval == 0;
    }
    return STATUS_OK;
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    if (!field_is_text(field_get(config, "output_gate_type"), "swish")) {
        TRY(field_only(config, "output_gate_type", "silu", error));
    }
    bool attends[ARCHITECTURE_MAX_LAYERS] = {0};
    TRY(read_attending_layers(config, architecture->shape.layers, attends, error));
    LayerShape layer = decoder_biases(&architecture->shape);
    layer.qk_norm = layer.gates_output = true;
    TRY(decoder_repeat_gqa(config, layer, architecture, error));
    TRY(qwen3_vl_read_sections(config, (int32_t[]){11, 11, 10}, &architecture->rope, error));
    return decoder_add_linear(MIXER_GATED_DELTA, attends, architecture, error);
}

static Status list_next_layers(const json_t *config, Architecture *architecture, Error *error) {
    TRY(list_layers(config, architecture, error));
    for (int32_t layer = 0; layer < architecture->shape.layers; layer++) {
        architecture->layers[layer].gates_shared = true;
    }
    return decoder_add_experts(config, architecture, error);
}

static Status list_moe_layers(const json_t *config, Architecture *architecture, Error *error) {
    architecture->shape.router.renormalizes = true; // Whatever norm_topk_prob says.
    return list_next_layers(config, architecture, error);
}

// Newer files list the layers, those of the MTP head too.
static Status read_gguf(const Checkpoint *checkpoint, Error *error) {
    TRY(qwen3_vl_read_gguf(checkpoint, error));
    const json_t *recurs = gguf_config_get(checkpoint->metadata, "attention.recurrent_layers");
    size_t layers = json_integer_value(field_get(checkpoint->config, "num_hidden_layers"));
    if (recurs != NULL) {
        json_t *types = json_array();
        for (size_t i = 0; i < layers && i < json_array_size(recurs); i++) {
            bool attends = !json_is_true(json_array_get(recurs, i));
            json_array_append_new(types,
                                  json_string(attends ? "full_attention" : "linear_attention"));
        }
        json_object_set_new(checkpoint->config, "layer_types", types);
    }
    return STATUS_OK;
}

static Status check_gguf(const Architecture *architecture, Error *error) {
    if (architecture->shape.linear.key_size != architecture->shape.linear.value_size) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "GGUF cannot describe a linear_value_head_dim other than the keys'");
    }
    return STATUS_OK;
}

static void describe_next(const Architecture *architecture, json_t *fields, json_t *entries) {
    json_t *recurs = json_array();
    for (int32_t layer = architecture->shape.layers - 1; layer >= 0; layer--) {
        bool attends = layer_has_kv(&architecture->layers[layer]);
        json_array_insert_new(recurs, 0, json_boolean(!attends));
        if (attends) {
            json_object_set_new(fields, "full_attention_interval", json_integer(layer + 1));
        }
    }
    json_object_set_new(entries, "attention.recurrent_layers", recurs);
}

static void describe(const Architecture *architecture, json_t *fields, json_t *entries) {
    qwen3_vl_describe_sections(architecture, entries);
    describe_next(architecture, fields, entries);
}

// clang-format off
#define SHARED_DEFAULTS \
    .query_heads = 16, .head_size = 256, .context = 32768, .norm_epsilon = 1e-6, \
    .offset_norms = true, .rope_theta = 1e4, .rotated_share = 0.25, \
    .linear = {.heads = 32, .groups = 16, .key_size = 128, .value_size = 128}, .taps = 4
#define EXPERT_DEFAULTS \
    .hidden = 2048, .feed_forward = 5632, .kv_heads = 2, .expert_width = 512, \
    .shared_experts = 1, .shared_width = 512, .router = {.renormalizes = true, .scale = 1}

const Family qwen3_next_family = {
    .name = "qwen3_next",
    .defaults = {SHARED_DEFAULTS, EXPERT_DEFAULTS,
                 .layers = 48, .vocabulary = 151936, .experts = 512, .experts_per_token = 10},
    .keys = {DECODER_KEYS, ROPE_KEYS, EXPERT_KEYS, KEYS},
    .tensors = {NEXT_TENSORS, TENSORS, DECODER_TENSORS, EXPERT_TENSORS},
    .list_layers = list_next_layers,
    .mtp = &MTP,
    .gguf = {"qwen3next", .has_mtp = true, .read = read_gguf, .describe = describe_next,
             .check = check_gguf},
};

const Family qwen3_5_text_family = {
    .name = "qwen3_5_text",
    .defaults = {SHARED_DEFAULTS,
                 .layers = 32, .vocabulary = 248320, .hidden = 4096, .feed_forward = 12288,
                 .kv_heads = 4},
    .keys = {DECODER_KEYS, ROPE_KEYS, KEYS},
    .tensors = {TENSORS, DECODER_TENSORS},
    .list_layers = list_layers,
    .mtp = &MTP,
    .gguf = {"qwen35", .tiles_heads = true, .has_mtp = true, .read = read_gguf,
             .describe = describe, .check = check_gguf},
};

const Family qwen3_5_moe_text_family = {
    .name = "qwen3_5_moe_text",
    .defaults = {SHARED_DEFAULTS, EXPERT_DEFAULTS,
                 .layers = 40, .vocabulary = 248320, .experts = 256, .experts_per_token = 8},
    .keys = {DECODER_KEYS, ROPE_KEYS, EXPERT_KEYS, KEYS},
    .tensors = {TENSORS, DECODER_TENSORS, EXPERT_TENSORS},
    .list_layers = list_moe_layers,
    .mtp = &MTP,
    .gguf = {"qwen35moe", .tiles_heads = true, .has_mtp = true, .read = read_gguf,
             .describe = describe, .check = check_gguf},
};
// clang-format on

const Family qwen3_5_family = {"qwen3_5", .text_type = "qwen3_5_text", .vision = &qwen3_vl_vision};
const Family qwen3_5_moe_family = {"qwen3_5_moe", .text_type = "qwen3_5_moe_text",
                                   .vision = &qwen3_vl_vision};
