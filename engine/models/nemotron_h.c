// Nemotron-H (arXiv 2504.03624) and its successors. Each layer is one thing alone: Mamba-2,
// attention with no positions, an MLP with a squared ReLU and no gate, or experts of that kind,
// which may work in a narrower latent. The files may also hold a head that predicts a further token
// (MTP), which is not loaded.
#include <string.h>

#include "config/base/memory.h"
#include "engine/models/decoder.h"
#include "engine/models/gguf_config.h"

// As hybrid_override_pattern spells them.
enum {
    MAMBA = 'M',
    ATTENTION = '*',
    MLP = '-',
    EXPERTS = 'E',
};

// Files differ in which of GGUF's two keys has the norms' epsilon.
static const ConfigKey EPSILON_KEYS[] = {
    {"rms_norm_eps", "attention.layer_norm_epsilon", NAMED_ONLY(KEY_POSITIVE), 0},
    {0},
};

static const ConfigKey KEYS[] = {
    {"layer_norm_epsilon", NULL, TO_POSITIVE(shape.norm_epsilon), 0},
    {"conv_kernel", "ssm.conv_kernel", TO_COUNT(shape.taps, 2, LAYER_MAX_TAPS), 0},
    {"use_conv_bias", "ssm_conv1d.bias", TO_BOOLEAN(shape.convolution_bias), KEY_IS_TENSOR},
    {"ssm_state_size", "ssm.state_size", TO_WIDTH(shape.linear.key_size, LAYER_MAX_MAMBA_KEY_SIZE),
     0},
    {"mamba_head_dim", NULL, TO_WIDTH(shape.linear.value_size, LAYER_MAX_DELTA_SIZE), 0},
    {"n_groups", "ssm.group_count", TO_INTEGER(shape.linear.groups, 1, ARCHITECTURE_MAX_HEADS), 0},
    {"mamba_num_heads", "ssm.time_step_rank", TO_WIDTH(shape.linear.heads, ARCHITECTURE_MAX_HEADS),
     0},
    LINEAR_WIDTH_KEY,
    // Older names, which prevail in transformers.
    {"mamba_d_conv", NULL, TO_COUNT(shape.taps, 2, LAYER_MAX_TAPS), 0},
    {"mamba_conv_bias", NULL, TO_BOOLEAN(shape.convolution_bias), 0},
    {"mamba_n_groups", NULL, TO_INTEGER(shape.linear.groups, 1, ARCHITECTURE_MAX_HEADS), 0},
    {"n_routed_experts", NULL, TO_COUNT(shape.experts, 1, LAYER_MAX_EXPERTS), 0},
    {"moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length",
     TO_WIDTH(shape.shared_width, ARCHITECTURE_MAX_WIDTH), 0},
    {"moe_latent_size", "moe_latent_size", TO_WIDTH(shape.expert_latent, ARCHITECTURE_MAX_WIDTH),
     KEY_ZERO_IS_ABSENT},
    {0},
};

// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_EMBEDDING, "embeddings.", "token_embd.", {DIM_VOCABULARY, DIM_HIDDEN}, DIM_VOCABULARY, 0},
    {ROLE_FINAL_NORM, "norm_f.", "output_norm.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_MIXER_NORM, "norm.", "attn_norm.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_FEED_FORWARD_NORM, "norm.", "attn_norm.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_SHARED_UP, "mixer.shared_experts.up_proj.", "ffn_up_shexp.",
     {DIM_MLP, DIM_HIDDEN}, DIM_MLP, 0},
    {ROLE_SHARED_DOWN, "mixer.shared_experts.down_proj.", "ffn_down_shexp.",
     {DIM_HIDDEN, DIM_MLP}, DIM_MLP, 0},
    {ROLE_TO_LATENT, "mixer.fc1_latent_proj.", "ffn_latent_down.",
     {DIM_EXPERT_INPUT, DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_FROM_LATENT, "mixer.fc2_latent_proj.", "ffn_latent_up.",
     {DIM_HIDDEN, DIM_EXPERT_INPUT}, DIM_NONE, 0},
    {0},
};
// clang-format on

static const TensorAlias ALIASES[] = {
    {"mamba.", "mixer."},
    {"self_attn.", "mixer."},
    {"mlp.experts.#.", "mixer.experts.#."},
    {"mlp.", "mixer."},
    {0},
};

// 0 for a word that is none of them.
static char kind_of(const json_t *word) {
    static const struct {
        const char *word;
        char kind;
    } kinds[] = {
        {"mamba", MAMBA},         {"linear_attention", MAMBA},   {"mlp", MLP},
        {"attention", ATTENTION}, {"full_attention", ATTENTION}, {"moe", EXPERTS},
    };
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (field_is_text(word, kinds[i].word)) {
            return kinds[i].kind;
        }
    }
    return 0;
}

// The list or the pattern also says how many layers there are.
static Status read_kinds(const json_t *config, int32_t *layers, char *kinds, Error *error) {
    const char *name = field_either(config, "layers_block_type", "hybrid_override_pattern");
    const json_t *field = field_get(config, name);
    Slice pattern = field_slice(field);
    size_t count = json_is_array(field) ? json_array_size(field) : pattern.length;
    if (count == 0 || count > ARCHITECTURE_MAX_LAYERS) {
        return error_set(error, STATUS_INVALID, "%s must list from 1 to %d layers", name,
                         ARCHITECTURE_MAX_LAYERS);
    }
    for (size_t i = 0; i < count; i++) {
        kinds[i] = json_is_array(field) ? kind_of(json_array_get(field, i)) : pattern.data[i];
        if (memchr((char[]){MAMBA, ATTENTION, MLP, EXPERTS}, kinds[i], 4) == NULL) {
            return error_set(error, STATUS_UNSUPPORTED,
                             "%s[%zu] must be mamba (M), attention (*), mlp (-) or moe (E)", name,
                             i);
        }
    }
    *layers = (int32_t)count;
    return STATUS_OK;
}

static Status check_options(const json_t *config, const ModelShape *shape, Error *error) {
    TRY(field_only(config, "mamba_hidden_act", "silu", error));
    TRY(field_only(config, "mlp_hidden_act", "relu2", error));
    TRY(field_off(config, "use_bias", error));
    if (shape->expert_latent > shape->hidden) {
        return error_set(error, STATUS_UNSUPPORTED, "moe_latent_size must be at most hidden_size");
    }
    return field_off(config, "mlp_bias", error);
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    char kinds[ARCHITECTURE_MAX_LAYERS];
    bool is_other[ARCHITECTURE_MAX_LAYERS] = {0};
    TRY(check_options(config, shape, error));
    TRY(read_kinds(config, &shape->layers, kinds, error));
    for (int32_t i = 0; i < shape->layers; i++) {
        is_other[i] = kinds[i] != MAMBA;
    }
    TRY(decoder_repeat_gqa(config, (LayerShape){0}, architecture, error));
    decoder_remove_rope(architecture);
    TRY(decoder_add_linear(MIXER_MAMBA2, is_other, architecture, error));
    for (int32_t i = 0; i < shape->layers; i++) {
        LayerShape *layer = &architecture->layers[i];
        bool has_experts = kinds[i] == EXPERTS;
        if (kinds[i] == MAMBA || kinds[i] == ATTENTION) {
            layer->feed_forward = FEED_FORWARD_NONE;
            layer->mlp_width = 0;
            continue;
        }
        *layer = (LayerShape){MIXER_NONE,
                              .feed_forward = has_experts ? FEED_FORWARD_MOE : FEED_FORWARD_MLP,
                              .mlp_width = has_experts ? shape->shared_width : shape->feed_forward,
                              .activation = ACTIVATION_RELU2};
        shape->expert_layers += has_experts;
    }
    return shape->expert_layers > 0 ? decoder_read_router(config, shape, error) : STATUS_OK;
}

static Status read_gguf(const Checkpoint *checkpoint, Error *error) {
    (void)error;
    char pattern[ARCHITECTURE_MAX_LAYERS];
    size_t layers = json_integer_value(field_get(checkpoint->config, "num_hidden_layers"));
    for (size_t i = 0; i < layers; i++) {
        pattern[i] = gguf_config_layer_has(checkpoint, i, "ssm_in.weight")         ? MAMBA
                     : gguf_config_layer_has(checkpoint, i, "ffn_gate_inp.weight") ? EXPERTS
                     : gguf_config_layer_has(checkpoint, i, "ffn_down.weight")     ? MLP
                                                                                   : ATTENTION;
    }
    json_object_set_new(checkpoint->config, "hybrid_override_pattern",
                        json_stringn(pattern, layers));
    return STATUS_OK;
}

static Status check_gguf(const Architecture *architecture, Error *error) {
    for (int32_t i = 0; i < architecture->shape.layers && architecture->shape.experts > 0; i++) {
        if (architecture->layers[i].feed_forward == FEED_FORWARD_MLP) {
            return error_set(error, STATUS_UNSUPPORTED,
                             "GGUF cannot describe layers of mlp beside layers of moe");
        }
    }
    return STATUS_OK;
}

// A layer with no feed-forward has a width of 0.
static void describe(const Architecture *architecture, json_t *fields, json_t *entries) {
    (void)entries;
    const ModelShape *shape = &architecture->shape;
    json_t *widths = json_array();
    for (int32_t i = 0; i < shape->layers; i++) {
        const LayerShape *layer = &architecture->layers[i];
        bool has_experts = layer->feed_forward == FEED_FORWARD_MOE;
        json_array_append_new(widths,
                              json_integer(has_experts ? shape->expert_width : layer->mlp_width));
    }
    json_object_set_new(fields, "intermediate_size", widths);
}

// clang-format off
const Family nemotron_h_family = {
    .name = "nemotron_h",
    .defaults = {
        .hidden = 4096, .feed_forward = 21504, .query_heads = 32, .kv_heads = 8, .head_size = 128,
        .vocabulary = 131072, .context = 4096, .norm_epsilon = 1e-5, .rope_theta = 1e4,
        .linear = {.heads = 128, .groups = 8, .key_size = 128, .value_size = 64},
        .taps = 4, .convolution_bias = true,
        .experts = 8, .experts_per_token = 2, .expert_width = 7688,
        .shared_experts = 1, .shared_width = 7688,
        .router = {SCORING_SIGMOID, .has_bias = true, .renormalizes = true,
                   .epsilon = 1e-20, .scale = 1},
    },
    .keys = {EPSILON_KEYS, DECODER_KEYS, EXPERT_KEYS, KEYS},
    .tensors = {TENSORS, MAMBA2_TENSORS, DECODER_TENSORS, EXPERT_TENSORS},
    .aliases = ALIASES,
    .list_layers = list_layers,
    .gguf = {"nemotron_h", .moe_name = "nemotron_h_moe", .recurrent_type = "linear_attention",
             .interleaves_pairs = true, .has_mtp = true, .read = read_gguf, .describe = describe,
             .check = check_gguf},
};
// clang-format on
