// Gemma 4: Gemma 3, with a norm on values and a gain at each layer's end. The layers with no window
// have larger heads, of which a quarter turns, and their keys may serve as values. The small models
// have per-layer embeddings, and their last layers read the KV of earlier ones. Another has experts
// beside each MLP.
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/models/gemma3.h"
#include "engine/models/gguf_config.h"

#define WINDOW_HEAD_SIZE "sliding_head_dim" // Only GGUF has it apart from head_dim.

extern const Family gemma4_unified_text_family;

static const ConfigKey KEYS[] = {
    {WINDOW_HEAD_SIZE, "attention.key_length_swa", NAMED_ONLY(KEY_INTEGER), KEY_REQUIRED},
    {"num_kv_shared_layers", "attention.shared_kv_layers",
     TO_INTEGER(shape.shared_kv_layers, 0, ARCHITECTURE_MAX_LAYERS), 0},
    {"hidden_size_per_layer_input", "embedding_length_per_layer_input",
     TO_INTEGER(shape.layer_embedding_size, 0, ARCHITECTURE_MAX_WIDTH), KEY_REQUIRED},
    {"enable_moe_block", "ffn_gate_inp.weight", NAMED_ONLY(KEY_BOOLEAN), KEY_IS_TENSOR},
    {"num_experts", "expert_count", TO_COUNT(shape.experts, 0, LAYER_MAX_EXPERTS),
     KEY_ZERO_IS_ABSENT},
    {"top_k_experts", "expert_used_count",
     TO_COUNT(shape.experts_per_token, 0, LAYER_MAX_EXPERTS_PER_TOKEN), KEY_BY_LAYER},
    {"moe_intermediate_size", "expert_feed_forward_length",
     TO_INTEGER(shape.expert_width, 0, ARCHITECTURE_MAX_WIDTH), KEY_BY_LAYER},
    {0},
};

// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_GAIN, "layer_scalar", "layer_output_scale.weight", {DIM_ONE}, DIM_NONE, 0},

    {ROLE_SHARED_GATE, "mlp.gate_proj.", "ffn_gate.", {DIM_MLP, DIM_HIDDEN}, DIM_MLP, 0},
    {ROLE_SHARED_UP, "mlp.up_proj.", "ffn_up.", {DIM_MLP, DIM_HIDDEN}, DIM_MLP, 0},
    {ROLE_SHARED_DOWN, "mlp.down_proj.", "ffn_down.", {DIM_HIDDEN, DIM_MLP}, DIM_MLP, 0},
    {ROLE_SHARED_OUTPUT_NORM, "post_feedforward_layernorm_1.", "post_ffw_norm_1.",
     {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_ROUTER_NORM, "router.scale", "ffn_gate_inp.scale", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_EXPERT_SCALES, "router.per_expert_scale", "ffn_down_exps.scale",
     {DIM_EXPERTS}, DIM_NONE, 0},
    {ROLE_EXPERTS_NORM, "pre_feedforward_layernorm_2.", "pre_ffw_norm_2.",
     {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_EXPERTS_OUTPUT_NORM, "post_feedforward_layernorm_2.", "post_ffw_norm_2.",
     {DIM_HIDDEN}, DIM_NONE, 0},

    {ROLE_PLE_TABLE, "embed_tokens_per_layer.", "per_layer_token_embd.",
     {DIM_VOCABULARY, DIM_ALL_PLE}, DIM_VOCABULARY, 0},
    {ROLE_PLE_PROJECTION, "per_layer_model_projection.", "per_layer_model_proj.",
     {DIM_ALL_PLE, DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_PLE_NORM, "per_layer_projection_norm.", "per_layer_proj_norm.", {DIM_PLE}, DIM_NONE, 0},
    {ROLE_PLE_GATE, "per_layer_input_gate.", "inp_gate.",
     {DIM_PLE, DIM_HIDDEN}, DIM_NONE, TENSOR_UNROUNDED},
    {ROLE_PLE_OUTPUT, "per_layer_projection.", "proj.",
     {DIM_HIDDEN, DIM_PLE}, DIM_NONE, TENSOR_UNROUNDED},
    {ROLE_PLE_OUTPUT_NORM, "post_per_layer_input_norm.", "post_norm.", {DIM_HIDDEN}, DIM_NONE, 0},
    {0},
};
// clang-format on

static const TensorAlias ALIASES[] = {
    {"mlp.experts.#.", "experts.#."},
    {"mlp.experts.", "experts."},
    {"mlp.gate.", "router.proj."},
    {0},
};

// transformers saves the full layers' heads as an entry for each of them, by its number.
static Status read_layer_configs(json_t *configs, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    const json_t *first = json_object_iter_value(json_object_iter(configs));
    size_t known = (field_get(first, "head_dim") != NULL) +
                   (size_t)(field_get(first, "num_key_value_heads") != NULL);
    bool is_listed[ARCHITECTURE_MAX_LAYERS] = {0};
    bool is_plain = json_is_object(configs) && json_object_size(first) == known;
    const char *key;
    json_t *entry;
    json_object_foreach(configs, key, entry) {
        unsigned long layer = strtoul(key, NULL, 10);
        is_plain = is_plain && layer < (unsigned long)shape->layers && json_equal(entry, first);
        is_listed[is_plain ? layer : 0] = true;
    }
    for (int32_t i = 0; i < shape->layers && first != NULL; i++) {
        is_plain = is_plain && is_listed[i] == (architecture->layers[i].window == 0);
    }
    if (!is_plain) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "may only give head_dim and num_key_value_heads, the same to every layer "
                         "of full_attention");
    }
    shape->full_head_size = shape->head_size;
    TRY(field_width(first, "head_dim", BACKEND_MAX_HEAD_SIZE, &shape->full_head_size, error));
    return field_integer(first, "num_key_value_heads", 1, ARCHITECTURE_MAX_HEADS,
                         &shape->full_kv_heads, error);
}

static Status read_full_heads(const json_t *config, bool keys_are_values,
                              Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    json_t *configs = field_get(config, "per_layer_config");
    shape->full_kv_heads = shape->kv_heads;
    if (configs != NULL) {
        TRY(error_wrap(error, read_layer_configs(configs, architecture, error),
                       "per_layer_config"));
    } else {
        TRY(field_width(config, "global_head_dim", BACKEND_MAX_HEAD_SIZE, &shape->full_head_size,
                        error));
        TRY(field_integer(keys_are_values ? config : NULL, "num_global_key_value_heads", 1,
                          ARCHITECTURE_MAX_HEADS, &shape->full_kv_heads, error));
    }
    if (shape->query_heads % shape->full_kv_heads != 0) {
        return error_set(error, STATUS_INVALID,
                         "num_global_key_value_heads (%d) must divide num_attention_heads (%d)",
                         shape->full_kv_heads, shape->query_heads);
    }
    return STATUS_OK;
}

static Status read_full_rope(const json_t *config, Architecture *architecture, Error *error) {
    json_t *own = json_pack("{s:{s:{s:s, s:f}}}", "rope_parameters", "full_attention", "rope_type",
                            "proportional", "partial_rotary_factor", 0.25);
    bool is_given = field_get(config, "rope_parameters") != NULL;
    Status status = gemma_read_full_rope(is_given ? config : own,
                                         architecture->shape.full_head_size, architecture, error);
    json_decref(own);
    return status;
}

static Status add_full_layers(const json_t *config, Architecture *architecture, Error *error) {
    const ModelShape *shape = &architecture->shape;
    bool keys_are_values = false;
    architecture->layers[shape->layers - 1].window = 0; // Whatever layer_types says.
    TRY(field_boolean(config, "attention_k_eq_v", &keys_are_values, error));
    TRY(read_full_heads(config, keys_are_values, architecture, error));
    for (int32_t i = 0; i < shape->layers; i++) {
        LayerShape *layer = &architecture->layers[i];
        if (layer->window == 0) {
            layer->kv_heads = shape->full_kv_heads;
            layer->head_size = layer->value_size = shape->full_head_size;
            layer->kv_source = keys_are_values ? KV_KEYS_AS_VALUES : KV_PROJECTED;
        }
    }
    return read_full_rope(config, architecture, error);
}

// Each of the last layers reads the KV of the last one of its type that has any.
static Status share_kv(const json_t *config, Architecture *architecture, Error *error) {
    const ModelShape *shape = &architecture->shape;
    bool is_wide = false;
    int32_t owners[2] = {-1, -1}; // Without a window, and with one.
    TRY(field_boolean(config, "use_double_wide_mlp", &is_wide, error));
    for (int32_t i = 0; i < shape->layers; i++) {
        LayerShape *layer = &architecture->layers[i];
        int32_t *owner = &owners[layer->window > 0];
        if (i < shape->layers - shape->shared_kv_layers) {
            *owner = i;
            continue;
        }
        if (*owner < 0) {
            return error_set(error, STATUS_INVALID,
                             "num_kv_shared_layers leaves layer %d no earlier one of its type", i);
        }
        layer->kv_source = KV_SHARED;
        layer->kv_layer = *owner;
        layer->mlp_width *= is_wide ? 2 : 1;
    }
    return STATUS_OK;
}

static Status add_experts(const json_t *config, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    bool has_experts = false;
    TRY(field_boolean(config, "enable_moe_block", &has_experts, error));
    if (!has_experts) {
        return STATUS_OK;
    }
    if (shape->experts_per_token == 0 || shape->experts_per_token > shape->experts) {
        return error_set(error, STATUS_INVALID, "top_k_experts must be from 1 to num_experts (%d)",
                         shape->experts);
    }
    shape->router = (RouterShape){SCORING_SOFTMAX, .renormalizes = true, .scale = 1};
    shape->shared_experts = 1;
    shape->expert_layers = shape->layers;
    for (int32_t i = 0; i < shape->layers; i++) {
        architecture->layers[i].feed_forward = FEED_FORWARD_MOE;
        architecture->layers[i].norms_experts = true;
    }
    return field_width(NULL, "moe_intermediate_size", ARCHITECTURE_MAX_WIDTH, &shape->expert_width,
                       error);
}

// Only the layers with a window let a picture's rows see one another.
static void see_pictures(const json_t *config, Architecture *architecture) {
    const json_t *given = json_object_get(config, "use_bidirectional_attention");
    bool sees = given != NULL ? field_is_text(given, "vision")
                              : architecture->family == &gemma4_unified_text_family;
    for (int32_t i = 0; i < architecture->shape.layers; i++) {
        architecture->layers[i].sees_ahead = sees && architecture->layers[i].window > 0;
    }
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    if (field_is_text(field_get(config, "use_bidirectional_attention"), "all")) {
        return error_set(error, STATUS_UNSUPPORTED, "use_bidirectional_attention must not be all");
    }
    if (shape->layer_embedding_size > 0) {
        TRY(field_width(NULL, "hidden_size_per_layer_input", ARCHITECTURE_MAX_WIDTH / shape->layers,
                        &shape->layer_embedding_size, error));
    }
    TRY(gemma_repeat(config, (LayerShape){.norms_values = true, .has_gain = true}, architecture,
                     error));
    TRY(add_full_layers(config, architecture, error));
    TRY(share_kv(config, architecture, error));
    see_pictures(config, architecture);
    return add_experts(config, architecture, error);
}

// That of a layer, from one value or a list of them.
static json_t *value_for(json_t *values, size_t layer) {
    return json_is_array(values) ? json_array_get(values, layer) : values;
}

// The file lists sizes layer by layer. One layer of each kind stands for the rest, whose tensors
// must then have the shapes that follow.
static Status read_gguf(const Checkpoint *checkpoint, Error *error) {
    json_t *config = checkpoint->config;
    json_t *types = field_get(config, "layer_types");
    if (types == NULL) {
        return error_set(error, STATUS_INVALID,
                         "sliding_window and the pattern of its layers must be given");
    }
    json_t *kv_heads = field_get(config, "num_key_value_heads");
    json_t *widths = field_get(config, "intermediate_size");
    json_t *own = json_pack("{s:{}, s:O, s:O*, s:b}", "per_layer_config", "head_dim",
                            field_get(config, WINDOW_HEAD_SIZE), "intermediate_size",
                            value_for(widths, 0), "use_double_wide_mlp", json_is_array(widths));
    for (size_t i = MIN(json_array_size(types), ARCHITECTURE_MAX_LAYERS); i-- > 0;) {
        if (field_is_text(json_array_get(types, i), "sliding_attention")) {
            json_object_set(own, "num_key_value_heads", value_for(kv_heads, i));
            continue;
        }
        char *layer = memory_format("%zu", i);
        json_object_set_new(field_get(own, "per_layer_config"), layer,
                            json_pack("{s:O, s:O*}", "head_dim", field_get(config, "head_dim"),
                                      "num_key_value_heads", value_for(kv_heads, i)));
        free(layer);
        bool has_values = gguf_config_layer_has(checkpoint, i, "attn_v.weight");
        json_object_set_new(own, "attention_k_eq_v", json_boolean(!has_values));
    }
    // No key says so, but the published models that have per-layer embeddings are causal.
    if (json_number_value(field_get(config, "hidden_size_per_layer_input")) == 0) {
        json_object_set_new(own, "use_bidirectional_attention", json_string("vision"));
    }
    json_object_update_new(config, own);
    gemma_read_gguf(config);
    double size = json_number_value(field_get(config, "head_dim"));
    TRY(gguf_config_require(checkpoint->metadata, "attention.value_length_swa", size, error));
    return gguf_config_require(checkpoint->metadata, "rope.dimension_count_swa", size, error);
}

static void describe(const Architecture *architecture, json_t *fields, json_t *entries) {
    const ModelShape *shape = &architecture->shape;
    json_t *kv_heads = json_array();
    json_t *widths = json_array();
    for (int32_t i = 0; i < shape->layers; i++) {
        json_array_append_new(kv_heads, json_integer(architecture->layers[i].kv_heads));
        json_array_append_new(widths, json_integer(architecture->layers[i].mlp_width));
    }
    json_object_update_new(fields,
                           json_pack("{s:o, s:o, s:i, s:i, s:i}", "num_key_value_heads", kv_heads,
                                     "intermediate_size", widths, "head_dim", shape->full_head_size,
                                     WINDOW_HEAD_SIZE, shape->head_size,
                                     "hidden_size_per_layer_input", shape->layer_embedding_size));
    json_object_update_new(entries, json_pack("{s:i, s:i, s:i}", "attention.value_length",
                                              shape->full_head_size, "attention.value_length_swa",
                                              shape->head_size, "rope.dimension_count_swa",
                                              shape->head_size));
    gemma_describe(architecture, fields, entries);
}

static Status check_gguf(const Architecture *architecture, Error *error) {
    for (int32_t i = 0; i < architecture->shape.layers; i++) {
        if (architecture->layers[i].window > 0) {
            return gemma_check_gguf(architecture, error);
        }
    }
    return error_set(error, STATUS_UNSUPPORTED,
                     "GGUF cannot describe a Gemma 4 with no layer of sliding_attention");
}

// clang-format off
#define SHARED_DEFAULTS \
    .layers = 30, .hidden = 2304, .feed_forward = 9216, .query_heads = 8, .kv_heads = 4, \
    .head_size = 256, .full_head_size = 512, .attention_scale = 1, .vocabulary = 262144, \
    .norm_epsilon = 1e-6, .rope_theta = 1e6, .uses_window = true, .window_period = 6
#define SHARED_MEMBERS(gguf_marker) \
    .is_tied = true, \
    .activation = GEMMA_ACTIVATION, \
    .reads_layer_configs = true, \
    .keys = {DECODER_KEYS, WINDOW_KEYS, ROPE_KEYS, GEMMA_KEYS, KEYS}, \
    .tensors = {TENSORS, GEMMA_TENSORS, DECODER_TENSORS, EXPERT_TENSORS}, \
    .aliases = ALIASES, \
    .list_layers = list_layers, \
    .gguf = {"gemma4", gguf_marker, .takes_divisors = true, .joins_gate_up = true, \
             .keeps_lists = true, .read = read_gguf, .describe = describe, .check = check_gguf}

const Family gemma4_text_family = {
    .name = "gemma4_text",
    .defaults = {SHARED_DEFAULTS, .context = 131072, .window = 512, .layer_embedding_size = 256},
    SHARED_MEMBERS(NULL),
};

// That of the 12B model. No file has its marker, since GGUF leaves it no defaults to differ in.
const Family gemma4_unified_text_family = {
    .name = "gemma4_unified_text",
    .defaults = {SHARED_DEFAULTS, .context = 262144, .window = 1024},
    SHARED_MEMBERS("unified"),
};
// clang-format on
