// A field that is absent takes the value that transformers gives it, and one that the family does
// not have is ignored, as it is there.
#include "engine/models/config.h"

#include <math.h>

#include "engine/architecture/fields.h"
#include "engine/load/gguf_tensors.h"
#include "engine/models/gguf_config.h"
#include "engine/models/registry.h"

// Stands for any wrapper that has no file here, around a text model that has.
static const Family OTHER_WRAPPER = {.text_type = ""};

static Status read_family(const json_t *config, Architecture *architecture, Error *error) {
    const char *model_type = architecture->wrapper != NULL ? architecture->wrapper->text_type : "";
    TRY(field_string(config, "model_type", &model_type, error));
    TRY(family_find(model_type, &architecture->family, error));
    if (architecture->family->list_layers == NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "model_type \"%s\" is not a text model's",
                         model_type);
    }
    if (architecture->family->is_encoder) {
        return STATUS_OK;
    }
    if (architecture->family->activation != NULL) {
        return field_only(config, "hidden_act", architecture->family->activation, error);
    }
    bool is_swish = field_is_text(field_get(config, "hidden_act"), "swish");
    return is_swish ? STATUS_OK : field_only(config, "hidden_act", "silu", error);
}

static Status read_layers(const json_t *config, Architecture *architecture, Error *error) {
    const Family *family = architecture->family;
    ModelShape *shape = &architecture->shape;
    *shape = family->defaults;
    shape->family = family->name;
    architecture->tied_embeddings = family->is_tied;
    architecture->embedding_scale = architecture->residual_scale = architecture->logits_divisor = 1;
    TRY(keys_read(family->keys, config, architecture, error));
    TRY(family->list_layers(config, architecture, error));
    for (int32_t layer = 0; layer < shape->layers; layer++) {
        shape->mixer_layers[architecture->layers[layer].mixer]++;
    }
    if (!family->is_encoder &&
        shape->mixer_layers[MIXER_ATTENTION] + shape->mixer_layers[MIXER_MLA] == 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "a model with no full_attention among its layer_types is not supported");
    }
    // The keys give sizes even to parts that no layer has.
    shape->experts = shape->expert_layers > 0 ? shape->experts : 0;
    shape->delta_heads = shape->mixer_layers[MIXER_KDA] > 0 ? shape->delta_heads : 0;
    return STATUS_OK;
}

static Status add_end_token(const json_t *value, ModelShape *shape, Error *error) {
    double token = json_number_value(value);
    if (!json_is_number(value) || token != floor(token)) {
        return error_set(error, STATUS_INVALID, "eos_token_id must be an id or a list of ids");
    }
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

// Within the context that the model was trained on, dual chunk attention is plain attention.
static Status read_dual_chunks(const json_t *config, Architecture *architecture, Error *error) {
    const json_t *section = field_get(config, "dual_chunk_attention_config");
    ModelShape *shape = &architecture->shape;
    int32_t trained = shape->context;
    const char *name = field_either(section, "original_max_position_embeddings", "chunk_size");
    Status status = field_integer(section, name, 2, INT32_MAX, &trained, error);
    if (trained < shape->context) {
        architecture->claimed_context = shape->context;
        shape->context = trained;
    }
    return error_wrap(error, status, "dual_chunk_attention_config");
}

// transformers obeys these in every family.
static Status check_common_fields(const json_t *config, const Family *family, Error *error) {
    if (!family->is_encoder && json_is_false(field_get(config, "is_causal"))) {
        return error_set(error, STATUS_UNSUPPORTED, "is_causal must be true");
    }
    if (!family->reads_layer_configs &&
        json_object_size(field_get(config, "per_layer_config")) > 0) {
        return error_set(error, STATUS_UNSUPPORTED, "a per_layer_config is not supported");
    }
    return STATUS_OK;
}

static Status read_text_model(const json_t *config, Architecture *architecture, Error *error) {
    TRY(read_family(config, architecture, error));
    TRY(check_common_fields(config, architecture->family, error));
    TRY(read_layers(config, architecture, error));
    TRY(read_dual_chunks(config, architecture, error));
    return read_end_tokens(config, &architecture->shape, error);
}

static Status read_tying(const json_t *config, Architecture *architecture, Error *error) {
    return field_boolean(config, field_either(config, "tie_embedding", "tie_word_embeddings"),
                         &architecture->tied_embeddings, error);
}

static Status read_wrapped_model(const json_t *config, Architecture *architecture, Error *error) {
    const json_t *text = field_get(config, "text_config");
    if (!json_is_object(text)) {
        return error_set(error, STATUS_INVALID, "text_config must be an object");
    }
    TRY(error_wrap(error, read_text_model(text, architecture, error), "text_config"));
    if (architecture->wrapper == &OTHER_WRAPPER) {
        TRY(error_wrap(error, read_tying(text, architecture, error), "text_config"));
    } else {
        architecture->tied_embeddings = architecture->wrapper->is_tied;
    }
    return read_end_tokens(config, &architecture->shape, error);
}

// Leaves `*wrapper` NULL for a text model.
static Status find_wrapper(const json_t *config, const Family **wrapper, Error *error) {
    const char *model_type = "";
    TRY(field_string(config, "model_type", &model_type, error));
    const Family *family = NULL;
    Status status = family_find(model_type, &family, error);
    const json_t *text_type = field_get(field_get(config, "text_config"), "model_type");
    if (status != STATUS_OK && json_is_string(text_type) &&
        family_find(json_string_value(text_type), &family, &(Error){0}) == STATUS_OK) {
        *wrapper = &OTHER_WRAPPER;
        return STATUS_OK;
    }
    *wrapper = status == STATUS_OK && family->text_type != NULL ? family : NULL;
    return status;
}

static Status read_config(const json_t *config, Architecture *architecture, Error *error) {
    TRY(find_wrapper(config, &architecture->wrapper, error));
    TRY(architecture->wrapper != NULL ? read_wrapped_model(config, architecture, error)
                                      : read_text_model(config, architecture, error));
    TRY(read_tying(config, architecture, error));
    architecture->tied_embeddings &= !architecture->family->is_encoder; // It has no head.
    const json_t *text = field_get(config, "text_config");
    bool is_inside =
        architecture->wrapper != NULL && field_get(text, "quantization_config") != NULL;
    return quantization_read(is_inside ? text : config, &architecture->quantization, error);
}

static Status read_gguf(const Checkpoint *checkpoint, Architecture *architecture, Error *error) {
    double gain = 1;
    Status status = field_positive(checkpoint->config, GGUF_ROPE_GAIN, &gain, error);
    if (status == STATUS_OK) {
        status = read_config(checkpoint->config, architecture, error);
    }
    if (status != STATUS_OK) {
        gguf_config_respell(checkpoint->metadata, error);
        return error_wrap(error, status, "GGUF metadata");
    }
    Rope *rope = &architecture->rope;
    rope->scale *= (float)gain;
    if (rope->pairs == 0 || !checkpoint_has(checkpoint, GGUF_ROPE_DIVISORS)) {
        return STATUS_OK;
    }
    HostTensor divisors;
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

void architecture_log_limits(const Architecture *architecture, const Log *log) {
    if (architecture->wrapper != NULL && architecture->wrapper->vision == NULL) {
        log_warning(log, "the model will take only text: its encoder is not supported");
    }
    if (architecture->claimed_context > 0) {
        log_warning(log,
                    "the context is cut from %d to %d tokens, the original_max_position_embeddings "
                    "of dual_chunk_attention_config: past that, it needs dual chunk attention",
                    architecture->claimed_context, architecture->shape.context);
    }
}
