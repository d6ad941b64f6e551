#include "engine/layers/layer.h"

#include <math.h>

#include "config/base/numbers.h"

const Mixer *mixer_of(MixerKind kind) {
    static const Mixer *const mixers[MIXER_COUNT] = {
        [MIXER_ATTENTION] = &attention_mixer,     [MIXER_MLA] = &mla_mixer,
        [MIXER_CONVOLUTION] = &convolution_mixer, [MIXER_KDA] = &kda_mixer,
        [MIXER_GATED_DELTA] = &gated_delta_mixer, [MIXER_MAMBA2] = &mamba2_mixer,
        [MIXER_ENCODER] = &encoder_mixer,
    };
    return mixers[kind];
}

const FeedForward *feed_forward_of(const LayerShape *shape) {
    static const FeedForward *const feed_forwards[] = {
        [FEED_FORWARD_MLP] = &mlp_feed_forward,
        [FEED_FORWARD_MOE] = &moe_feed_forward,
    };
    return feed_forwards[shape->feed_forward];
}

Status layer_load_post_norm(WeightLoader *loader, int32_t index, Norm *norm) {
    int32_t entered = loader->layer;
    loader_enter(loader, index);
    Status status =
        loader_norm(loader, index == LOADER_NO_LAYER ? ROLE_EMBEDDING_NORM : ROLE_POST_NORM, norm);
    loader_enter(loader, entered);
    norm->is_post = true;
    return status;
}

// A post norm serves as the norm before whatever follows it.
static Status load_mixer_norm(WeightLoader *loader, Norm *norm) {
    if (loader->layer == 0 && tensors_find(loader->tables, ROLE_EMBEDDING_NORM) != NULL) {
        return layer_load_post_norm(loader, LOADER_NO_LAYER, norm);
    }
    return loader_layer(loader)->has_post_norms
               ? layer_load_post_norm(loader, loader->layer - 1, norm)
               : loader_norm(loader, ROLE_MIXER_NORM, norm);
}

Status layer_load(WeightLoader *loader, int32_t index, Layer *layer) {
    loader_enter(loader, index);
    const LayerShape *shape = loader_layer(loader);
    if (shape->mixer != MIXER_NONE) {
        TRY(load_mixer_norm(loader, &layer->mixer_norm));
        TRY(mixer_of(shape->mixer)->load(loader, layer));
    }
    if (shape->feed_forward != FEED_FORWARD_NONE) {
        TRY(loader_norm(loader, ROLE_FEED_FORWARD_NORM, &layer->feed_forward_norm));
        layer->feed_forward_norm.is_post = shape->has_post_norms;
        loader->needs.gated = MAX(loader->needs.gated, shape->mlp_width);
        TRY(feed_forward_of(shape)->load(loader, layer));
    }
    if (shape->norms_outputs) {
        TRY(loader_norm(loader, ROLE_MIXER_OUTPUT_NORM, &layer->mixer_output_norm));
        TRY(loader_norm(loader, ROLE_FEED_FORWARD_OUTPUT_NORM, &layer->feed_forward_output_norm));
    }
    TRY(loader->sizes[DIM_PLE] > 0 ? per_layer_load_own(loader, layer) : STATUS_OK);
    TRY(shape->has_gain ? loader_vector(loader, ROLE_GAIN, &layer->gain) : STATUS_OK);
    loader_release(loader);
    return STATUS_OK;
}

Status layer_load_output(WeightLoader *loader, TensorRole role, Layer *layer) {
    layer->mixed_width = loader->sizes[DIM_MIXED];
    loader->needs.mixed = MAX(loader->needs.mixed, layer->mixed_width);
    return loader_linear(loader, role, &layer->output);
}

// GGUF holds the rates themselves, and transformers the logarithms of their opposites.
Status layer_load_rates(WeightLoader *loader, TensorRole role, View *view) {
    float *rates = NULL;
    size_t heads = 0;
    TRY(loader_read(loader, role, &rates, &heads));
    bool are_logarithms = loader->checkpoint->metadata == NULL || !loader_has(loader, role);
    for (size_t head = 0; head < heads && are_logarithms; head++) {
        rates[head] = -expf(rates[head]);
    }
    return loader_upload(loader, rates, heads, view);
}
