// Multi-head latent attention (MLA). A head's keys and values are linear maps of one latent a
// token. Those maps are applied to the query and to the result instead, so that the KV pool holds
// only the latent, and a small key that all heads share and RoPE may turn.
#include <string.h>

#include "config/base/numbers.h"
#include "engine/layers/layer.h"

// transformers gives the latents' norms this one, whatever rms_norm_eps is.
#define LATENT_EPSILON 1e-6f

// Cuts a matrix into one for each head.
static Status load_maps(WeightLoader *loader, TensorRole role, const MatrixPart *whole,
                        const MatrixGroup **group) {
    int32_t heads = loader_layer(loader)->query_heads;
    int32_t rows = whole->weights.rows / heads;
    MatrixPart *parts = loader_allocate(loader, heads, sizeof *parts);
    for (int32_t head = 0; head < heads; head++) {
        TRY(loader_slice(loader, whole, head * rows, rows, &parts[head]));
    }
    TRY(loader_group(loader, MATRIX_STACKED, parts, heads, group));
    loader_name_members(loader, *group, role);
    return STATUS_OK;
}

// `values` is [heads * rows][columns]. They came from `source`, and go back to its format if that
// loses nothing.
static MatrixPart pack_maps(WeightLoader *loader, const HostTensor *source, const float *values,
                            int32_t rows, int32_t columns) {
    bool is_plain = source->format != FORMAT_FP8 && !format_is_quantized(source->format);
    HostTensor packed = {source->name, is_plain ? source->format : FORMAT_BF16,
                         loader_layer(loader)->query_heads * rows, columns, NULL};
    size_t count = (size_t)packed.rows * columns;
    void *data = loader_allocate(loader, 1, format_bytes(packed.format, count));
    format_pack(packed.format, values, count, data);
    packed.data = data;
    return (MatrixPart){.weights = packed};
}

void latent_key_maps(const LayerShape *layer, const float *both, float *maps) {
    size_t latent = layer->latent_size;
    size_t own = layer->own_key_size;
    for (size_t head = 0; head < (size_t)layer->query_heads; head++) {
        const float *map = both + head * (own + layer->value_size) * latent;
        for (size_t i = 0; i < own * latent; i++) {
            maps[(head * latent + i % latent) * own + i / latent] = map[i];
        }
    }
}

static void part_maps(WeightLoader *loader, const MatrixPart *both, MatrixPart *keys,
                      MatrixPart *values) {
    const LayerShape *layer = loader_layer(loader);
    int32_t latent = layer->latent_size;
    size_t key_count = (size_t)layer->own_key_size * latent; // In one head.
    size_t value_count = (size_t)layer->value_size * latent;
    size_t count = (size_t)both->weights.rows * latent;
    float *source = loader_allocate(loader, count, sizeof *source);
    float *maps = loader_allocate(loader, count, sizeof *maps);
    quantization_dequantize(both, source);
    latent_key_maps(layer, source, maps);
    *keys = pack_maps(loader, &both->weights, maps, latent, layer->own_key_size);
    for (size_t head = 0; head < (size_t)layer->query_heads; head++) {
        memcpy(maps + head * value_count, source + head * (key_count + value_count) + key_count,
               value_count * sizeof *maps);
    }
    *values = pack_maps(loader, &both->weights, maps, layer->value_size, latent);
}

static Status load_head_maps(WeightLoader *loader, Mla *attention) {
    MatrixPart keys;
    MatrixPart values;
    if (loader->architecture->dummy_recipe != NULL || loader_has(loader, ROLE_MLA_KEY_MAPS)) {
        TRY(loader_part(loader, ROLE_MLA_KEY_MAPS, &keys));
        TRY(loader_part(loader, ROLE_MLA_VALUE_MAPS, &values));
    } else {
        MatrixPart both;
        TRY(loader_part(loader, ROLE_MLA_MAPS, &both));
        if (loader->instance == NULL) {
            return STATUS_OK;
        }
        part_maps(loader, &both, &keys, &values);
    }
    TRY(load_maps(loader, ROLE_MLA_KEY_MAPS, &keys, &attention->key_maps));
    return load_maps(loader, ROLE_MLA_VALUE_MAPS, &values, &attention->value_maps);
}

// One matrix gives the queries, or their latent, and the keys' latent.
static Status load_inputs(WeightLoader *loader, Layer *layer) {
    Mla *attention = &layer->latent;
    int32_t rank = loader->sizes[DIM_QUERY_RANK];
    MatrixPart parts[2];
    TensorRole roles[] = {rank > 0 ? ROLE_MLA_QUERY_DOWN : ROLE_MLA_QUERY, ROLE_MLA_LATENT};
    TRY(loader_part(loader, roles[0], &parts[0]));
    TRY(loader_part(loader, roles[1], &parts[1]));
    TRY(loader_join(loader, MATRIX_STACKED, parts, 2, &layer->input));
    loader_name(loader, layer->input, parts, roles);
    if (rank == 0) {
        return STATUS_OK;
    }
    loader->needs.projected = MAX(loader->needs.projected, rank);
    TRY(loader_norm(loader, ROLE_MLA_QUERY_NORM, &attention->query_norm));
    attention->query_norm.epsilon = LATENT_EPSILON;
    return loader_linear(loader, ROLE_MLA_QUERY_UP, &attention->query_map);
}

static Status load_mla(WeightLoader *loader, Layer *layer) {
    Mla *attention = &layer->latent;
    attention->layer = loader->needs.kv_layers++;
    attention->scale = (float)loader_layer(loader)->scale;
    TRY(load_inputs(loader, layer));
    TRY(loader_norm(loader, ROLE_MLA_NORM, &attention->latent_norm));
    attention->latent_norm.epsilon = LATENT_EPSILON;
    TRY(load_head_maps(loader, attention));
    return layer_load_output(loader, ROLE_OUTPUT, layer);
}

static void run_mla(Instance *instance, const Layer *layer, const Activations *activations) {
    Mla attention = layer->latent;
    attention.query_latents = activations->projected;
    op_attend_mla(instance, activations->normed, layer->input, &attention, activations->mixed);
}

const Mixer mla_mixer = {load_mla, run_mla};
