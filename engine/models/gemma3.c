// Gemma 3 (arXiv 2503.19786): five layers with a sliding window to each one without, and a RoPE for
// either kind. Each half of a layer has a norm before it and another after, the MLP is gated by
// GELU, and the embedding is scaled by the root of its size.
#include "engine/models/gemma3.h"

#include <math.h>
#include <string.h>

#define WINDOW_THETA 1e4

enum {
    // GGUF has no key for query_pre_attn_scalar. It is a head's size, but in the model of so many
    // layers a head's share of the hidden size.
    LARGEST_MODEL_LAYERS = 62,
};

const ConfigKey GEMMA_KEYS[] = {
    {"attention_bias", "attn_output.bias", TO_BOOLEAN(shape.attention_bias), KEY_IS_TENSOR},
    {"rope_local_base_freq", "rope.freq_base_swa", NAMED_ONLY(KEY_POSITIVE), 0},
    {"final_logit_softcapping", "final_logit_softcapping", TO_POSITIVE(logit_cap),
     KEY_ZERO_IS_ABSENT},
    {0},
};

static const ConfigKey KEYS[] = {
    {"sliding_window_pattern", NULL, TO_INTEGER(shape.window_period, 1, INT32_MAX), 0},
    {0},
};

// clang-format off
const TensorSpec GEMMA_TENSORS[] = {
    {ROLE_MIXER_OUTPUT_NORM, "post_attention_layernorm.", "post_attention_norm.",
     {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_FEED_FORWARD_NORM, "pre_feedforward_layernorm.", "ffn_norm.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_FEED_FORWARD_OUTPUT_NORM, "post_feedforward_layernorm.", "post_ffw_norm.",
     {DIM_HIDDEN}, DIM_NONE, 0},
    {0},
};
// clang-format on

// The configuration as it would be if all layers were of one type. The caller releases it.
static json_t *config_of_type(const json_t *config, const char *type) {
    json_t *own = json_copy((json_t *)config);
    json_t *sections = field_get(config, "rope_parameters");
    json_t *section = json_is_object(sections) ? field_get(sections, type) : sections;
    json_object_set_new(own, "rope_parameters",
                        section != NULL ? json_copy(section) : json_object());
    return own;
}

Status gemma_repeat(const json_t *config, LayerShape layer, Architecture *architecture,
                    Error *error) {
    double theta = WINDOW_THETA;
    TRY(field_only(config, "hidden_activation", GEMMA_ACTIVATION, error));
    TRY(field_positive(config, "rope_local_base_freq", &theta, error));
    layer.input_bias = layer.output_bias = architecture->shape.attention_bias;
    layer.qk_norm = layer.norms_outputs = true;
    layer.glu = GLU_GEGLU;
    architecture->shape.outgrows_f16 = true;
    json_t *own = config_of_type(config, "sliding_attention");
    json_object_set_new(own, "rope_theta", json_real(theta));
    json_object_del(own, "rope_scaling");
    Status status = decoder_repeat_gqa(own, layer, architecture, error);
    json_decref(own);
    TRY(status);
    architecture->window_rope = architecture->rope;
    architecture->embedding_scale = sqrt(architecture->shape.hidden);
    return decoder_add_windows(config, architecture, error);
}

// Older files have these layers' scaling in rope_scaling.
Status gemma_read_full_rope(const json_t *config, int32_t head_size, Architecture *architecture,
                            Error *error) {
    json_t *own = config_of_type(config, "full_attention");
    json_t *section = field_get(own, "rope_parameters");
    if (json_object_update(section, field_get(config, "rope_scaling")) == 0) {
        json_object_del(own, "rope_scaling");
    }
    Status status = rope_read(own, &architecture->shape, head_size, &architecture->rope, error);
    json_decref(own);
    architecture->shape.context = architecture->rope.context;
    return status;
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    double scalar = 256;
    if (json_is_true(field_get(config, "use_bidirectional_attention"))) {
        return error_set(error, STATUS_UNSUPPORTED, "use_bidirectional_attention must be false");
    }
    TRY(field_positive(config, "query_pre_attn_scalar", &scalar, error));
    architecture->shape.attention_scale = 1 / sqrt(scalar);
    TRY(gemma_repeat(config, (LayerShape){.sees_ahead = true}, architecture, error));
    return gemma_read_full_rope(config, architecture->shape.head_size, architecture, error);
}

// The file's scaling is that of the layers with no window, and a file with no window has none.
void gemma_read_gguf(json_t *config) {
    json_object_set_new(config, "rope_parameters",
                        json_pack("{s:O}", "full_attention", field_get(config, "rope_parameters")));
    if (field_get(config, "sliding_window") == NULL) {
        json_object_set_new(config, "sliding_window", json_null());
    }
}

static double gguf_scalar(double layers, double hidden, double heads, double head_size) {
    return layers == LARGEST_MODEL_LAYERS ? floor(hidden / heads) : head_size;
}

static double number_in(const json_t *config, const char *name) {
    return json_number_value(field_get(config, name));
}

static Status read_gguf(const Checkpoint *checkpoint, Error *error) {
    json_t *config = checkpoint->config;
    double scalar =
        gguf_scalar(number_in(config, "num_hidden_layers"), number_in(config, "hidden_size"),
                    number_in(config, "num_attention_heads"), number_in(config, "head_dim"));
    json_object_set_new(config, "query_pre_attn_scalar", json_real(scalar));
    gemma_read_gguf(config);
    (void)error;
    return STATUS_OK;
}

void gemma_describe(const Architecture *architecture, json_t *fields, json_t *entries) {
    (void)entries;
    json_object_set_new(fields, "rope_local_base_freq",
                        json_real(architecture->window_rope.recipe.theta));
}

Status gemma_check_gguf(const Architecture *architecture, Error *error) {
    if (strcmp(architecture->window_rope.recipe.type, "default") != 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "GGUF cannot describe a scaled RoPE for sliding_attention");
    }
    return STATUS_OK;
}

static Status check_gguf(const Architecture *architecture, Error *error) {
    const ModelShape *shape = &architecture->shape;
    double scalar = gguf_scalar(shape->layers, shape->hidden, shape->query_heads, shape->head_size);
    if (shape->attention_scale != 1 / sqrt(scalar)) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "GGUF cannot describe a query_pre_attn_scalar other than %g", scalar);
    }
    return gemma_check_gguf(architecture, error);
}

// clang-format off
const Family gemma3_text_family = {
    .name = "gemma3_text",
    .defaults = {
        .layers = 26, .hidden = 2304, .feed_forward = 9216, .query_heads = 8, .kv_heads = 4,
        .head_size = 256,
        .vocabulary = 262208, .context = 131072, .norm_epsilon = 1e-6, .rope_theta = 1e6,
        .uses_window = true, .window = 4096, .window_period = 6, .offset_norms = true,
    },
    .is_tied = true,
    .activation = GEMMA_ACTIVATION,
    .keys = {DECODER_KEYS, WINDOW_KEYS, ROPE_KEYS, GEMMA_KEYS, KEYS},
    .tensors = {GEMMA_TENSORS, DECODER_TENSORS},
    .list_layers = list_layers,
    .gguf = {"gemma3", .read = read_gguf, .describe = gemma_describe, .check = check_gguf},
};
// clang-format on
