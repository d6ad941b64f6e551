// Grouped-query attention (GQA), with RoPE or none, over all of a sequence or a sliding window of
// it.
#include "config/base/numbers.h"
#include "engine/layers/layer.h"

// Its place in StepLimits.attention.
static int32_t place_kv(WeightLoader *loader) {
    const LayerShape *shape = loader_layer(loader);
    // No later step reads a bidirectional layer's keys and values, so all such layers share theirs.
    if (shape->is_bidirectional) {
        return 0;
    }
    if (shape->kv_source != KV_SHARED) {
        return loader->needs.kv_layers++;
    }
    int32_t place = 0; // Such a model is one stage.
    for (int32_t i = 0; i < shape->kv_layer; i++) {
        place += layer_has_kv(&loader->architecture->layers[i]);
    }
    return place;
}

static Status load_head_norms(WeightLoader *loader, Attention *attention) {
    const LayerShape *shape = loader_layer(loader);
    TRY(loader_norm(loader, ROLE_QUERY_NORM, &attention->query_norm));
    if (shape->kv_source == KV_SHARED) {
        return STATUS_OK;
    }
    TRY(loader_norm(loader, ROLE_KEY_NORM, &attention->key_norm));
    return shape->norms_values
               ? loader_even_norm(loader, shape->head_size, 1, &attention->value_norm)
               : STATUS_OK;
}

static Status load_attention(WeightLoader *loader, Layer *layer) {
    static const int32_t parts[] = {[KV_PROJECTED] = 3, [KV_KEYS_AS_VALUES] = 2, [KV_SHARED] = 1};
    const LayerShape *shape = loader_layer(loader);
    Attention *attention = &layer->attention;
    *attention = (Attention){
        .layer = place_kv(loader),
        .kv_source = shape->kv_source,
        .scale = (float)shape->scale,
        .is_bidirectional = shape->is_bidirectional,
        .sees_ahead = shape->sees_ahead,
        .query_growth = (float)loader->architecture->shape.query_growth,
        .growth_period = loader->architecture->rope.recipe.trained_context,
    };
    layer->gates_output = shape->gates_output;
    loader->needs.has_gates |= shape->gates_output;
    loader->needs.projected = MAX(loader->needs.projected, shape->query_heads * shape->head_size);
    TRY(shape->fuses_qkv && loader_has(loader, ROLE_QKV)
            ? loader_linear(loader, ROLE_QKV, &layer->input)
            : loader_matrix(loader, MATRIX_STACKED, ROLE_QUERY, parts[shape->kv_source],
                            &layer->input));
    TRY(shape->qk_norm ? load_head_norms(loader, attention) : STATUS_OK);
    TRY(shape->has_sinks ? loader_vector(loader, ROLE_SINKS, &attention->sinks) : STATUS_OK);
    return layer_load_output(loader, ROLE_OUTPUT, layer);
}

static Attention bind_attention(const Layer *layer, const Activations *activations) {
    Attention attention = layer->attention;
    attention.queries = activations->projected;
    attention.gates = layer->gates_output ? activations->head_gates : (View){0};
    return attention;
}

void attention_store(Instance *instance, const Layer *layer, const Activations *activations) {
    Attention attention = bind_attention(layer, activations);
    op_project_qkv(instance, activations->normed, layer->input, &attention);
}

static void run_attention(Instance *instance, const Layer *layer, const Activations *activations) {
    Attention attention = bind_attention(layer, activations);
    attention_store(instance, layer, activations);
    op_attend(instance, &attention, activations->mixed);
}

const Mixer attention_mixer = {load_attention, run_attention};
