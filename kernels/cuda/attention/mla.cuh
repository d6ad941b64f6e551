// What the kernels of multi-head latent attention (MLA) share.
#pragma once

#include "kernels/cuda/attention/flash_attention.cuh"

struct MlaArguments {
    AttentionArguments attention;
    SplitKOutput product; // [row][width]
    SharedKeyRope rope;
    const GpuRow *rows;
    const AttentionSequence *sequences;
    const float *norm_weight;
    void *by_head[2];
    GroupedTiles *tiles;
    void *output;
    float epsilon;
    int row_count;
    int head_rows;
    int tile_rows;
    int heads;
    int own;
    int latent;
    int shared;
    int value;
    int width;
    bool has_key; // It ends a row of the product.

    // In the product.
    __device__ size_t head_start(int row, int head) const {
        return size_t(row) * width + head * (own + shared);
    }
    __device__ size_t grouped_row(int row, int head) const {
        return size_t(head) * head_rows + row;
    }
};

inline MlaArguments describe_mla(const Gpu *gpu, const MlaPass *pass, void *output) {
    const Mla *latent = pass->attention;
    const AttentionSpec &spec = gpu->base.limits.attention[latent->layer];
    Attention plain = {};
    plain.layer = latent->layer;
    plain.scale = latent->scale;
    int own = gpu_group(latent->key_maps)->inputs;
    int shared = spec.head_size - spec.latent_size;
    return {
        AttentionArguments(gpu, &plain, gpu->grouped_rows[1]),
        SplitKOutput(gpu, pass->width, pass->splits),
        {floats_of(spec.rope.frequencies), spec.rope.scale},
        gpu_layer_rows(gpu, latent->layer),
        gpu->step.sequences,
        floats_of(latent->latent_norm.weight),
        {gpu->grouped_rows[0], gpu->grouped_rows[1]},
        gpu->grouped_tiles,
        output,
        latent->latent_norm.epsilon,
        gpu->step.row_count,
        pass->head_rows,
        pass->tile_rows,
        spec.query_heads,
        own,
        spec.latent_size,
        shared,
        gpu_group(latent->value_maps)->outputs,
        pass->width,
        latent->query_map == nullptr,
    };
}

// In mla_prefill_hopper.cu. Takes the step's prefill chunks, or returns false if it does not suit
// the card or the layer.
bool launch_mla_prefill_hopper(Gpu *gpu, const MlaArguments &job);
