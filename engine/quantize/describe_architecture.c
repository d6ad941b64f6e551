#include <string.h>

#include "config/base/memory.h"
#include "engine/load/gguf/config.h"
#include "engine/quantize/describe.h"

static bool has_type(const Rope *rope, const char *type) {
    return strcmp(rope->recipe.type, type) == 0;
}

bool describe_rope_divisors(const Rope *rope, float *divisors) {
    for (int32_t pair = 0; pair < rope->pairs; pair++) {
        divisors[pair] = rope_unscaled_frequency(rope, pair) / rope->frequencies[pair];
    }
    return has_type(rope, "llama3");
}

static Status add_rope(const Rope *rope, json_t *config, Error *error) {
    const RopeRecipe *recipe = &rope->recipe;
    json_object_set_new(config, "rope_theta", json_real(recipe->theta));
    if (has_type(rope, "linear")) {
        json_object_update_new(
            config, json_pack("{s:s, s:f}", "rope_type", "linear", "factor", recipe->factor));
    } else if (has_type(rope, "yarn") && !recipe->whole_pairs) {
        return error_set(error, STATUS_UNSUPPORTED, "GGUF cannot describe YaRN without truncate");
    } else if (has_type(rope, "yarn")) {
        json_object_update_new(
            config, json_pack("{s:s, s:f, s:i, s:f, s:f, s:f}", "rope_type", "yarn", "factor",
                              recipe->factor, "original_max_position_embeddings",
                              recipe->trained_context, "attention_factor", rope->scale, "beta_fast",
                              recipe->fast_turns, "beta_slow", recipe->slow_turns));
    }
    return STATUS_OK;
}

static void add_windows(const Architecture *architecture, json_t *config) {
    json_t *pattern = json_array();
    for (int32_t layer = 0; layer < architecture->shape.layers; layer++) {
        json_array_append_new(pattern, json_boolean(architecture->layers[layer].window > 0));
        if (architecture->layers[layer].window > 0) {
            json_object_set_new(config, "sliding_window",
                                json_integer(architecture->layers[layer].window));
            json_object_set(config, "layer_types", pattern);
        }
    }
    json_decref(pattern);
}

static void add_multipliers(const Architecture *architecture, json_t *config) {
    json_object_update_new(config, json_pack("{s:f, s:f, s:f, s:f}", "embedding_multiplier",
                                             architecture->embedding_scale, "attention_multiplier",
                                             architecture->attention_scale, "residual_multiplier",
                                             architecture->residual_scale, "logits_scaling",
                                             architecture->logits_divisor));
}

// It starts from what was read, not from config.json, so that every default is written out.
Status describe_architecture(const Architecture *architecture, GgufHeader *header,
                             bool *interleaves_pairs, Error *error) {
    const ModelShape *shape = &architecture->shape;
    const struct {
        const char *field;
        int32_t value;
    } sizes[] = {
        {"num_hidden_layers", shape->layers},
        {"max_position_embeddings", shape->context},
        {"hidden_size", shape->hidden},
        {"intermediate_size", shape->feed_forward},
        {"num_attention_heads", shape->query_heads},
        {"num_key_value_heads", shape->kv_heads},
        {"head_dim", shape->head_size},
        {"vocab_size", shape->vocabulary},
    };
    json_t *fields = json_pack("{s:f}", "rms_norm_eps", architecture->norm_epsilon);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        json_object_set_new(fields, sizes[i].field, json_integer(sizes[i].value));
    }
    if (architecture->family->features & FAMILY_MULTIPLIERS) {
        add_multipliers(architecture, fields);
    }
    add_windows(architecture, fields);
    Status status = add_rope(&architecture->rope, fields, error);
    *interleaves_pairs = gguf_config_write(shape->family, fields, header);
    json_decref(fields);
    return status;
}
