#include <math.h>

#include "engine/models/gguf_config.h"
#include "engine/quantize/describe.h"

#define STILL_DIVISOR 1e30f // Of a pair that does not turn.

// As gguf_config_write takes them.
typedef struct {
    json_t *fields;
    json_t *entries;
} Description;

// A size of 0 is that of a part which the model does not have.
static void add_size(json_t *object, const char *name, int32_t size) {
    if (size > 0) {
        json_object_set_new(object, name, json_integer(size));
    }
}

static bool has_own_betas(const RopeRecipe *recipe) {
    return recipe->beta_fast != YARN_BETA_FAST || recipe->beta_slow != YARN_BETA_SLOW;
}

// llama.cpp reads no entry for the ends of YaRN's ramp.
static bool has_own_ramp(const Rope *rope) {
    return rope_has_type(rope, "yarn") &&
           (has_own_betas(&rope->recipe) || !rope->recipe.whole_pairs);
}

// Divisors can describe any ramp, but llama.cpp takes them only in some architectures.
static bool needs_divisors(const Architecture *architecture) {
    const Rope *rope = &architecture->rope;
    return rope_has_type(rope, "llama3") || rope_has_type(rope, "proportional") ||
           (has_own_ramp(rope) && architecture->family->gguf.takes_divisors);
}

bool describe_rope_divisors(const Architecture *architecture, float *divisors) {
    const Rope *rope = &architecture->rope;
    for (int32_t pair = 0; pair < rope->pairs; pair++) {
        float divisor = rope_unscaled_frequency(rope, pair) / rope->frequencies[pair];
        divisors[pair] = fminf(divisor, STILL_DIVISOR);
    }
    return needs_divisors(architecture);
}

// Or 0, if the file is to have none.
static double yarn_weight(const Architecture *architecture) {
    return architecture->family->gguf.yarn_unit * architecture->rope.recipe.all_weight;
}

json_t *describe_rope_gain(const Architecture *architecture) {
    const Rope *rope = &architecture->rope;
    float usual = yarn_weight(architecture) > 0 ? 1 : (float)rope_yarn_gain(rope, 1);
    return rope->pairs == 0 || rope->scale == usual ? NULL : json_real((double)rope->scale / usual);
}

static Status add_yarn(const Architecture *architecture, const Log *log, json_t *config,
                       Error *error) {
    const Rope *rope = &architecture->rope;
    const RopeRecipe *recipe = &rope->recipe;
    if (architecture->family->gguf.untruncated_yarn) {
        json_object_set_new(config, "truncate", json_boolean(recipe->whole_pairs));
    } else if (!recipe->whole_pairs) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "GGUF cannot describe YaRN without truncate in this family");
    }
    json_object_update_new(config, json_pack("{s:s, s:f, s:i, s:o*}", "rope_type", "yarn", "factor",
                                             recipe->factor, "original_max_position_embeddings",
                                             recipe->trained_context, GGUF_ROPE_GAIN,
                                             describe_rope_gain(architecture)));
    if (yarn_weight(architecture) > 0) {
        json_object_set_new(config, GGUF_YARN_WEIGHT, json_real(yarn_weight(architecture)));
    }
    if (has_own_betas(recipe)) {
        json_object_update_new(config, json_pack("{s:f, s:f}", "beta_fast", recipe->beta_fast,
                                                 "beta_slow", recipe->beta_slow));
        log_warning(log,
                    "llama.cpp ignores a file's beta_fast and beta_slow: give it "
                    "--yarn-beta-fast %g --yarn-beta-slow %g",
                    recipe->beta_fast, recipe->beta_slow);
    }
    return STATUS_OK;
}

static Status add_rope(const Architecture *architecture, const Log *log, json_t *config,
                       Error *error) {
    const Rope *rope = &architecture->rope;
    json_object_set_new(config, "rope_theta", json_real(rope->recipe.theta));
    bool is_long = rope_has_type(rope, "longrope");
    if ((is_long || rope_has_type(rope, "proportional")) &&
        !architecture->family->gguf.takes_divisors) {
        return error_set(error, STATUS_UNSUPPORTED, "GGUF cannot describe %s RoPE in this family",
                         rope->recipe.type);
    }
    if (rope_has_type(rope, "linear")) {
        json_object_update_new(
            config, json_pack("{s:s, s:f}", "rope_type", "linear", "factor", rope->recipe.factor));
    } else if (is_long) {
        json_object_update_new(config, json_pack("{s:s, s:i, s:f}", "rope_type", "longrope",
                                                 "original_max_position_embeddings",
                                                 rope->recipe.trained_context, GGUF_ROPE_GAIN,
                                                 rope->scale));
    } else if (rope_has_type(rope, "yarn") && needs_divisors(architecture)) {
        json_object_set_new(config, GGUF_ROPE_GAIN, json_real(rope->scale));
    } else if (rope_has_type(rope, "yarn")) {
        return add_yarn(architecture, log, config, error);
    }
    return STATUS_OK;
}

static void add_windows(const Architecture *architecture, Description description) {
    json_t *pattern = json_array();
    for (int32_t layer = 0; layer < architecture->shape.layers; layer++) {
        json_array_append_new(pattern, json_boolean(architecture->layers[layer].window > 0));
        if (architecture->layers[layer].window > 0) {
            add_size(description.fields, "sliding_window", architecture->layers[layer].window);
            json_object_set(description.entries, "attention.sliding_window_pattern", pattern);
        }
    }
    json_decref(pattern);
}

// GGUF has one kind of head, so any layer that has KV stands for all.
static void add_heads(const Architecture *architecture, Description description) {
    const LayerShape *layer = architecture->layers;
    while (!layer_has_kv(layer)) {
        layer++;
    }
    int32_t latent = layer->latent_size;
    add_size(description.fields, "num_key_value_heads", layer->kv_heads);
    add_size(description.fields, "head_dim", layer->head_size);
    add_size(description.entries, "attention.value_length", latent > 0 ? latent : layer->head_size);
    add_size(description.entries, "rope.dimension_count",
             latent > 0 ? layer->head_size - latent : 2 * architecture->rope.pairs);
    if (latent > 0) {
        add_size(description.fields, "v_head_dim", layer->value_size);
        add_size(description.entries, "attention.key_length_mla",
                 layer->own_key_size + layer->head_size - latent);
    }
}

static void add_state(const Architecture *architecture, json_t *fields) {
    json_t *counts = json_array();
    for (int32_t i = 0; i < architecture->shape.layers; i++) {
        const LayerShape *layer = &architecture->layers[i];
        json_array_append_new(counts, json_integer(layer_has_kv(layer) ? layer->kv_heads : 0));
    }
    json_object_set_new(fields, "num_key_value_heads", counts);
}

static void add_experts(const Architecture *architecture, Description description) {
    const ModelShape *shape = &architecture->shape;
    json_object_set_new(description.fields, "n_shared_experts",
                        json_integer(shape->shared_experts));
    if (shape->router.scoring == SCORING_SIGMOID) {
        json_object_set_new(description.fields, "routed_scaling_factor",
                            json_real(shape->router.scale));
        add_size(description.entries, "expert_gating_func", GGUF_GATING_SIGMOID);
    }
    add_size(description.fields, "n_group", shape->router.groups);
    int32_t dense_layers = 0;
    while (architecture->layers[dense_layers].feed_forward != FEED_FORWARD_MOE) {
        dense_layers++;
    }
    add_size(description.entries, "leading_dense_block_count", dense_layers);
}

static Status add_parts(const Architecture *architecture, const Log *log, Description description,
                        Error *error) {
    const GgufFamily *gguf = &architecture->family->gguf;
    TRY(gguf->check != NULL ? gguf->check(architecture, error) : STATUS_OK);
    add_heads(architecture, description);
    add_windows(architecture, description);
    if (gguf->recurrent_type != NULL) {
        add_state(architecture, description.fields);
    }
    if (architecture->shape.expert_layers > 0) {
        add_experts(architecture, description);
    }
    if (gguf->describe != NULL) {
        gguf->describe(architecture, description.fields, description.entries);
    }
    return architecture->rope.pairs > 0 ? add_rope(architecture, log, description.fields, error)
                                        : STATUS_OK;
}

// It starts from what was read, not from config.json, so that every default is written out.
Status describe_architecture(const Architecture *architecture, const Log *log, GgufHeader *header,
                             Error *error) {
    Description description = {
        .fields = keys_describe(architecture->family->keys, architecture),
        .entries = json_pack("{s:i}", "vocab_size", architecture->shape.vocabulary),
    };
    Status status = add_parts(architecture, log, description, error);
    gguf_config_write(architecture->family, description.fields, description.entries, header);
    json_decref(description.fields);
    json_decref(description.entries);
    return status;
}
