// Where a layer's keys and values are.
#pragma once

#include "kernels/cuda/fp8.cuh"

enum KvPart {
    KEYS,
    VALUES
};

struct KvLayer {
    char *base;
    Format format;
    int heads;
    int head_size;
    int block_shift; // log2 of the block size.

    KvLayer(const Gpu *gpu, int layer)
        : base(gpu->kv_pool + layer * gpu->kv_layer_bytes), format(gpu->limits.kv_format),
          heads(gpu->limits.kv_heads), head_size(gpu->limits.head_size),
          block_shift(__builtin_ctz(gpu->limits.block_size)) {
    }

    // In numbers from `base`. The block's later tokens follow.
    __device__ size_t index(int block, KvPart part, int head, int position) const {
        size_t tile = (size_t(block) * 2 + part) * heads + head;
        return ((tile << block_shift) + (position & ((1 << block_shift) - 1))) * head_size;
    }
};
