#include "engine/models/decoder.h"

#include <math.h>

Status decoder_read_numbers(const json_t *config, const char *name, int32_t first, int32_t layers,
                            bool *listed, Error *error) {
    const json_t *list = field_get(config, name);
    bool is_valid = list == NULL || json_is_array(list);
    for (size_t i = 0; i < json_array_size(list) && is_valid; i++) {
        const json_t *item = json_array_get(list, i);
        json_int_t number = json_integer_value(item);
        is_valid = json_is_integer(item) && number >= first;
        if (is_valid && number - first < layers) {
            listed[number - first] = true;
        }
    }
    return is_valid ? STATUS_OK
                    : error_set(error, STATUS_INVALID, "%s must list layers, counted from %d", name,
                                first);
}

Status decoder_read_words(const json_t *config, const char *name, const char *usual,
                          const char *other, int32_t layers, bool *differs, Error *error) {
    const json_t *words = field_get(config, name);
    if (json_array_size(words) != (size_t)layers) {
        return error_set(error, STATUS_INVALID, "%s must list %d layers", name, layers);
    }
    for (int32_t layer = 0; layer < layers; layer++) {
        const json_t *word = json_array_get(words, layer);
        differs[layer] = other != NULL && field_is_text(word, other);
        if (!differs[layer] && !field_is_text(word, usual)) {
            return error_set(error, STATUS_UNSUPPORTED, "%s[%d] must be %s%s%s", name, layer, usual,
                             other != NULL ? " or " : ", since no sliding_window is in use",
                             other != NULL ? other : "");
        }
    }
    return STATUS_OK;
}

Status decoder_repeat(LayerShape layer, Architecture *architecture, Error *error) {
    layer.mlp_width = architecture->shape.feed_forward;
    TRY(field_width(NULL, "intermediate_size", ARCHITECTURE_MAX_WIDTH, &layer.mlp_width, error));
    for (int32_t i = 0; i < architecture->shape.layers; i++) {
        architecture->layers[i] = layer;
    }
    return STATUS_OK;
}

static Status read_heads(const json_t *config, ModelShape *shape, Error *error) {
    if (shape->kv_heads == 0 || field_is_null(config, "num_key_value_heads")) {
        shape->kv_heads = shape->query_heads;
    }
    TRY(field_integer(config, "num_key_value_heads", 1, ARCHITECTURE_MAX_HEADS, &shape->kv_heads,
                      error));
    if (shape->query_heads % shape->kv_heads != 0) {
        return error_set(error, STATUS_INVALID,
                         "num_key_value_heads (%d) must divide num_attention_heads (%d)",
                         shape->kv_heads, shape->query_heads);
    }
    shape->head_size = shape->head_size > 0 ? shape->head_size : shape->hidden / shape->query_heads;
    return field_width(config, "head_dim", BACKEND_MAX_HEAD_SIZE, &shape->head_size, error);
}

Status decoder_repeat_gqa(const json_t *config, LayerShape layer, Architecture *architecture,
                          Error *error) {
    ModelShape *shape = &architecture->shape;
    TRY(read_heads(config, shape, error));
    TRY(rope_read(config, shape, shape->head_size, &architecture->rope, error));
    shape->context = architecture->rope.context;
    layer.query_heads = shape->query_heads;
    layer.kv_heads = shape->kv_heads;
    layer.head_size = layer.value_size = shape->head_size;
    layer.has_rope = true;
    layer.scale = shape->attention_scale > 0 ? shape->attention_scale : 1 / sqrt(shape->head_size);
    return decoder_repeat(layer, architecture, error);
}

Status decoder_list_layers(const json_t *config, Architecture *architecture, Error *error) {
    return decoder_repeat_gqa(config, decoder_biases(&architecture->shape), architecture, error);
}

void decoder_remove_rope(Architecture *architecture) {
    architecture->rope = (Rope){0};
    for (int32_t i = 0; i < architecture->shape.layers; i++) {
        architecture->layers[i].has_rope = false;
    }
}

Status decoder_add_windows(const json_t *config, Architecture *architecture, Error *error) {
    const ModelShape *shape = &architecture->shape;
    int32_t window = 0;
    if (shape->uses_window && !field_is_null(config, "sliding_window")) {
        window = shape->window;
        TRY(field_integer(config, "sliding_window", 1, MODEL_MAX_CONTEXT, &window, error));
    }
    bool slides[ARCHITECTURE_MAX_LAYERS] = {0};
    bool is_listed = field_get(config, "layer_types") != NULL;
    if (is_listed) {
        TRY(decoder_read_words(config, "layer_types", "full_attention",
                               window > 0 ? "sliding_attention" : NULL, shape->layers, slides,
                               error));
    }
    for (int32_t layer = 0; layer < shape->layers; layer++) {
        bool ends_period = shape->window_period > 0 && (layer + 1) % shape->window_period == 0;
        bool has_window =
            is_listed ? slides[layer] : layer >= shape->first_window_layer && !ends_period;
        architecture->layers[layer].window = has_window ? window : 0;
    }
    return STATUS_OK;
}

static Status complete_linear_shape(MixerKind mixer, ModelShape *shape, Error *error) {
    LinearShape *linear = &shape->linear;
    if (linear->heads % linear->groups != 0 || shape->linear_width % linear->heads != 0) {
        return error_set(error, STATUS_INVALID,
                         "linear attention's %d heads must be a multiple of its %d groups, and "
                         "divide its width",
                         linear->heads, linear->groups);
    }
    if (shape->linear_width > 0) {
        linear->value_size = shape->linear_width / linear->heads;
    }
    TRY(field_width(NULL, "the size of linear attention's keys",
                    mixer == MIXER_MAMBA2 ? LAYER_MAX_MAMBA_KEY_SIZE : LAYER_MAX_DELTA_SIZE,
                    &linear->key_size, error));
    TRY(field_width(NULL, "the size of linear attention's values", LAYER_MAX_DELTA_SIZE,
                    &linear->value_size, error));
    shape->linear_width = linear->heads * linear->value_size;
    int32_t group_width = shape->linear_width / linear->groups;
    return mixer == MIXER_MAMBA2 ? field_width(NULL, "the width of a group of Mamba-2's heads",
                                               LINEAR_MAX_NORM_WIDTH, &group_width, error)
                                 : STATUS_OK;
}

Status decoder_add_linear(MixerKind mixer, const bool *attends, Architecture *architecture,
                          Error *error) {
    const LinearShape *linear = &architecture->shape.linear;
    for (int32_t i = 0; i < architecture->shape.layers; i++) {
        LayerShape *layer = &architecture->layers[i];
        if (!attends[i]) {
            TRY(complete_linear_shape(mixer, &architecture->shape, error));
            *layer = (LayerShape){mixer,
                                  .query_heads = linear->heads,
                                  .kv_heads = linear->groups,
                                  .head_size = linear->key_size,
                                  .value_size = linear->value_size,
                                  .mlp_width = layer->mlp_width};
        }
    }
    return STATUS_OK;
}

static Status read_sparse_layers(const json_t *config, const ModelShape *shape, bool *is_sparse,
                                 Error *error) {
    int32_t layers = shape->layers;
    if (field_get(config, "mlp_layer_types") != NULL) {
        return decoder_read_words(config, "mlp_layer_types", "dense", "sparse", layers, is_sparse,
                                  error);
    }
    int32_t first = shape->dense_layers;
    int32_t step = 1;
    bool stays_dense[ARCHITECTURE_MAX_LAYERS] = {0};
    TRY(field_integer(config, field_either(config, "first_k_dense_replace", "num_dense_layers"), 0,
                      INT32_MAX, &first, error));
    TRY(field_integer(config, "decoder_sparse_step", 1, INT32_MAX, &step, error));
    TRY(decoder_read_numbers(config, "mlp_only_layers", 0, layers, stays_dense, error));
    for (int32_t layer = first; layer < layers; layer++) {
        is_sparse[layer] = !stays_dense[layer] && (layer + 1) % step == 0;
    }
    return STATUS_OK;
}

static Status read_groups(const json_t *config, ModelShape *shape, Error *error) {
    const char *name = field_either(config, "num_expert_group", "n_group");
    RouterShape *router = &shape->router;
    if (router->groups == 0) {
        return field_count(config, name, 0, 1, &(int32_t){1}, error);
    }
    TRY(field_count(config, name, 1, LAYER_MAX_EXPERT_GROUPS, &router->groups, error));
    int32_t size = shape->experts / router->groups;
    if (router->groups > 1 && (shape->experts % router->groups != 0 || size < 2 ||
                               router->chosen_groups > router->groups ||
                               router->chosen_groups * size < shape->experts_per_token)) {
        return error_set(error, STATUS_INVALID,
                         "%s must part the experts evenly, two or more to a group, and topk_group "
                         "of those groups must hold num_experts_per_tok",
                         name);
    }
    return STATUS_OK;
}

Status decoder_read_router(const json_t *config, ModelShape *shape, Error *error) {
    if (shape->experts_per_token > shape->experts) {
        return error_set(error, STATUS_INVALID, "%s (%d) is more than %s (%d)",
                         field_either(config, "num_experts_per_token", "num_experts_per_tok"),
                         shape->experts_per_token,
                         field_either(config, "num_local_experts", "num_experts"), shape->experts);
    }
    TRY(read_groups(config, shape, error));
    if (shape->router.scoring != SCORING_SIGMOID) {
        return STATUS_OK;
    }
    TRY(field_only(config, "moe_router_activation_func", "sigmoid", error));
    TRY(field_boolean(config, "use_expert_bias", &shape->router.has_bias, error));
    return field_positive(config, "routed_scaling_factor", &shape->router.scale, error);
}

Status decoder_add_experts(const json_t *config, Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    bool is_sparse[ARCHITECTURE_MAX_LAYERS] = {0};
    TRY(read_sparse_layers(config, shape, is_sparse, error));
    for (int32_t layer = 0; layer < shape->layers; layer++) {
        if (is_sparse[layer]) {
            architecture->layers[layer].feed_forward = FEED_FORWARD_MOE;
            architecture->layers[layer].mlp_width =
                shape->shared_width > 0 ? shape->shared_width
                                        : shape->shared_experts * shape->expert_width;
            shape->expert_layers++;
        }
    }
    return shape->expert_layers > 0 ? decoder_read_router(config, shape, error) : STATUS_OK;
}
