// A field that is absent takes the value that transformers gives it, and one that the family does
// not have is ignored, as it is there.
#include "engine/models/architecture.h"

#include <math.h>
#include <string.h>

#include "config/base/field.h"
#include "engine/load/gguf/config.h"
#include "engine/load/gguf/tensors.h"
#include "engine/models/family.h"

enum {
    MAX_WIDTH = 1 << 18,
    MAX_HEADS = 1024,
    MAX_VOCABULARY = 1 << 24,
};

// Where most fields take null to mean the default, a few take it to mean "none".
static bool is_null(const json_t *config, const char *name) {
    return json_is_null(json_object_get(config, name));
}

static Status read_family(const json_t *config, const Family **family, Error *error) {
    const char *model_type = "";
    const char *activation = "silu";
    TRY(field_string(config, "model_type", &model_type, error));
    TRY(family_find(model_type, family, error));
    TRY(field_string(config, "hidden_act", &activation, error));
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "hidden_act \"%.64s\" is not supported: only silu is", activation);
    }
    return STATUS_OK;
}

// Checks the default too, which may have been worked out from other fields.
static Status read_width(const json_t *config, const char *name, int32_t most, int32_t *width,
                         Error *error) {
    TRY(field_integer(config, name, 1, MAX_WIDTH, width, error));
    if (*width == 0 || *width > most || *width % BACKEND_WIDTH_UNIT != 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "%s is %d, but must be a multiple of %d, at most %d", name, *width,
                         BACKEND_WIDTH_UNIT, most);
    }
    return STATUS_OK;
}

static Status read_heads(const json_t *config, const Family *family, ModelShape *shape,
                         Error *error) {
    shape->query_heads = 32;
    TRY(field_integer(config, "num_attention_heads", 1, MAX_HEADS, &shape->query_heads, error));
    bool ungrouped = family->kv_heads == 0 || is_null(config, "num_key_value_heads");
    shape->kv_heads = ungrouped ? shape->query_heads : family->kv_heads;
    TRY(field_integer(config, "num_key_value_heads", 1, MAX_HEADS, &shape->kv_heads, error));
    if (shape->query_heads % shape->kv_heads != 0) {
        return error_set(error, STATUS_INVALID,
                         "num_key_value_heads (%d) must divide num_attention_heads (%d)",
                         shape->kv_heads, shape->query_heads);
    }
    shape->head_size =
        family->head_size > 0 ? family->head_size : shape->hidden / shape->query_heads;
    return read_width(config, "head_dim", BACKEND_MAX_HEAD_SIZE, &shape->head_size, error);
}

static Status read_shape(const json_t *config, const Family *family, ModelShape *shape,
                         Error *error) {
    *shape = (ModelShape){
        .family = family->name,
        .layers = 32,
        .hidden = 4096,
        .feed_forward = family->feed_forward,
        .vocabulary = family->vocabulary,
        .context = family->context,
    };
    TRY(field_integer(config, "num_hidden_layers", 1, ARCHITECTURE_MAX_LAYERS, &shape->layers,
                      error));
    TRY(read_width(config, "hidden_size", MAX_WIDTH, &shape->hidden, error));
    TRY(read_width(config, "intermediate_size", MAX_WIDTH, &shape->feed_forward, error));
    TRY(field_integer(config, "vocab_size", 1, MAX_VOCABULARY, &shape->vocabulary, error));
    TRY(field_integer(config, "max_position_embeddings", 2, MODEL_MAX_CONTEXT, &shape->context,
                      error));
    return read_heads(config, family, shape, error);
}

static Status read_parts(const json_t *config, unsigned features, Architecture *architecture,
                         Error *error) {
    if (features & FAMILY_ATTENTION_BIAS) {
        TRY(field_boolean(config, "attention_bias", &architecture->output_bias, error));
    }
    if (features & FAMILY_MLP_BIAS) {
        TRY(field_boolean(config, "mlp_bias", &architecture->mlp_bias, error));
    }
    architecture->qkv_bias = architecture->output_bias || (features & FAMILY_QKV_BIAS);
    architecture->qk_norm = features & FAMILY_QK_NORM;
    return field_boolean(config, "tie_word_embeddings", &architecture->tied_embeddings, error);
}

static Status read_scales(const json_t *config, unsigned features, Architecture *architecture,
                          Error *error) {
    architecture->norm_epsilon = 1e-6;
    architecture->embedding_scale = 1;
    architecture->attention_scale = 1 / sqrt(architecture->shape.head_size);
    architecture->residual_scale = 1;
    architecture->logits_divisor = 1;
    if (features & FAMILY_MULTIPLIERS) {
        architecture->attention_scale = 1;
        TRY(field_positive(config, "embedding_multiplier", &architecture->embedding_scale, error));
        TRY(field_positive(config, "attention_multiplier", &architecture->attention_scale, error));
        TRY(field_positive(config, "residual_multiplier", &architecture->residual_scale, error));
        TRY(field_positive(config, "logits_scaling", &architecture->logits_divisor, error));
    }
    return field_positive(config, "rms_norm_eps", &architecture->norm_epsilon, error);
}

static Status read_layer_types(const json_t *types, int32_t window, Architecture *architecture,
                               Error *error) {
    int32_t layers = architecture->shape.layers;
    if (json_array_size(types) != (size_t)layers) {
        return error_set(error, STATUS_INVALID, "layer_types must list %d layers", layers);
    }
    for (int32_t layer = 0; layer < layers; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        if (type != NULL && window > 0 && strcmp(type, "sliding_attention") == 0) {
            architecture->windows[layer] = window;
        } else if (type == NULL || strcmp(type, "full_attention") != 0) {
            return error_set(error, STATUS_UNSUPPORTED,
                             "layer_types[%d] must be full_attention, or sliding_attention with a "
                             "sliding_window in use",
                             layer);
        }
    }
    return STATUS_OK;
}

static Status read_windows(const json_t *config, unsigned features, Architecture *architecture,
                           Error *error) {
    if (!(features & FAMILY_WINDOW)) {
        return STATUS_OK;
    }
    bool in_use = true;
    int32_t first_layer = 0;
    if (features & FAMILY_WINDOW_SWITCH) {
        in_use = false;
        first_layer = 28;
        TRY(field_boolean(config, "use_sliding_window", &in_use, error));
        TRY(field_integer(config, "max_window_layers", 0, INT32_MAX, &first_layer, error));
    }
    int32_t window = 0;
    if (in_use && !is_null(config, "sliding_window")) {
        window = 4096;
        TRY(field_integer(config, "sliding_window", 1, MODEL_MAX_CONTEXT, &window, error));
    }
    const json_t *types = field_get(config, "layer_types");
    if (types != NULL) {
        return read_layer_types(types, window, architecture, error);
    }
    for (int32_t layer = first_layer; layer < architecture->shape.layers; layer++) {
        architecture->windows[layer] = window;
    }
    return STATUS_OK;
}

static Status add_end_token(const json_t *value, ModelShape *shape, Error *error) {
    if (!json_is_integer(value)) {
        return error_set(error, STATUS_INVALID, "eos_token_id must be an id or a list of ids");
    }
    json_int_t token = json_integer_value(value);
    // An id outside the vocabulary is never drawn. Some models write -1 for "none".
    bool is_needed = token >= 0 && token < shape->vocabulary;
    for (int32_t i = 0; i < shape->end_token_count; i++) {
        is_needed = is_needed && shape->end_tokens[i] != token;
    }
    if (!is_needed) {
        return STATUS_OK;
    }
    if (shape->end_token_count == MODEL_MAX_END_TOKENS) {
        return error_set(error, STATUS_UNSUPPORTED, "eos_token_id lists more than %d ids",
                         MODEL_MAX_END_TOKENS);
    }
    shape->end_tokens[shape->end_token_count++] = (int32_t)token;
    return STATUS_OK;
}

static Status read_end_tokens(const json_t *config, ModelShape *shape, Error *error) {
    const json_t *field = field_get(config, "eos_token_id");
    if (field != NULL && !json_is_array(field)) {
        return add_end_token(field, shape, error);
    }
    for (size_t i = 0; i < json_array_size(field); i++) {
        TRY(add_end_token(json_array_get(field, i), shape, error));
    }
    return STATUS_OK;
}

static Status read_config(const json_t *config, Architecture *architecture, Error *error) {
    const Family *family = NULL;
    ModelShape *shape = &architecture->shape;
    TRY(read_family(config, &family, error));
    TRY(quantization_read(config, &architecture->quantization, error));
    TRY(read_shape(config, family, shape, error));
    TRY(read_parts(config, family->features, architecture, error));
    TRY(read_scales(config, family->features, architecture, error));
    TRY(read_windows(config, family->features, architecture, error));
    TRY(rope_read(config, shape->head_size, shape->context, &architecture->rope, error));
    shape->context = architecture->rope.context;
    return read_end_tokens(config, shape, error);
}

static Status read_gguf(const Checkpoint *checkpoint, Architecture *architecture, Error *error) {
    Status status = read_config(checkpoint->config, architecture, error);
    if (status != STATUS_OK) {
        gguf_config_respell(checkpoint, error);
        return error_wrap(error, status, "GGUF metadata");
    }
    if (!checkpoint_has(checkpoint, GGUF_ROPE_DIVISORS)) {
        return STATUS_OK;
    }
    HostTensor divisors;
    Rope *rope = &architecture->rope;
    TRY(checkpoint_tensor(checkpoint, GGUF_ROPE_DIVISORS, 1, rope->pairs, &divisors, error));
    return rope_divide(rope, &divisors, error);
}

Status architecture_read(const Checkpoint *checkpoint, Architecture *architecture, Error *error) {
    *architecture = (Architecture){0};
    if (checkpoint->metadata != NULL) {
        return read_gguf(checkpoint, architecture, error);
    }
    TRY(error_wrap(error, read_config(checkpoint->config, architecture, error), "config.json"));
    Status status = read_end_tokens(checkpoint->generation_config, &architecture->shape, error);
    return error_wrap(error, status, "generation_config.json");
}
