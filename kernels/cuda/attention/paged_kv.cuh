// Where a layer's keys and values lie in the paged KV cache, and RoPE's angles.
//
// A head that is too large for one warp's registers is kept as two heads, its halves.
//
// Shapes: [block][keys, values][kv head][token][head_size], or keys alone under MLA
// Source: PagedAttention (Kwon et al., 2023, arXiv:2309.06180).
#pragma once

#include "kernels/cuda/quant/fp8.cuh"

enum KvPart {
    KEYS,
    VALUES
};

struct KvLayer {
    char *base;
    Format format;
    int parts;   // Latents are keys and values at once.
    int halving; // 1 if `heads` and `head_size` are those of halves, or else 0.
    int heads;
    int head_size;
    int block_shift; // log2 of the block size.
    unsigned page;   // Numbers from one block to the next.

    KvLayer(const Gpu *gpu, const AttentionSpec &spec)
        : base(gpu->base.kv_pool + spec.row * row_bytes(gpu) +
               format_bytes(gpu->base.limits.kv_format,
                            size_t(spec.offset) * gpu->base.limits.block_size)),
          format(gpu->base.limits.kv_format), parts(spec.latent_size > 0 ? 1 : 2),
          halving(attention_is_halved(&spec)), heads(spec.kv_heads << halving),
          head_size(spec.head_size >> halving),
          block_shift(__builtin_ctz(gpu->base.limits.block_size)),
          page(gpu->base.page_bytes / format_bytes(format, 1)) {
    }

    static size_t row_bytes(const Gpu *gpu) {
        return gpu->base.page_bytes * gpu->base.kv_blocks;
    }

    __device__ int row_in_block(KvPart part, int head, int position) const {
        return ((part * heads + head) << block_shift) + (position & ((1 << block_shift) - 1));
    }

    // In numbers from `base`. The block's later tokens follow.
    __device__ size_t index(int block, KvPart part, int head, int position) const {
        return size_t(unsigned(block)) * page +
               unsigned(row_in_block(part, head, position) * head_size);
    }

    // From the index of a whole head's first number to that of one of its columns.
    __device__ int offset(int column) const {
        return column < head_size ? column : column - head_size + (head_size << block_shift);
    }
};

// As store_four and load_four, in any format that KV can have.
__device__ inline void store_kv(Format format, void *numbers, size_t index, float4 four) {
    if (format == FORMAT_FP8) {
        static_cast<uint32_t *>(numbers)[index / 4] = pack_fp8(four);
    } else {
        store_four(format, numbers, index, four);
    }
}

__device__ inline float4 load_kv(Format format, const void *numbers, size_t index) {
    if (format != FORMAT_FP8) {
        return load_four(format, numbers, index);
    }
    uint4 halves = widen_fp8({static_cast<const uint32_t *>(numbers)[index / 4], 0});
    return unpack_four(FORMAT_F16, {halves.x, halves.y});
}

inline int turning_pairs(const RotaryEmbedding &rope) {
    return rope.frequencies.buffer != nullptr ? rope.pairs : 0;
}

// The two fours of a head that one thread takes, which RoPE pairs if they turn. `column` runs over
// half of the head.
struct PairedColumns {
    bool turn;
    int low;
    int high;

    __device__ PairedColumns(int column, int half, int pairs) : turn(column < pairs) {
        low = turn ? column : column + pairs;
        high = column + (turn ? pairs : half);
    }
};

// The angles by which a head's pairs turn, in shared memory.
struct alignas(16) CosSin {
    float cosines[BACKEND_MAX_HEAD_SIZE / 2];
    float sines[BACKEND_MAX_HEAD_SIZE / 2];

    // The whole block calls this, each thread with the position of the pair of its number.
    __device__ void fill(const float *frequencies, int pairs, int position, float scale) {
        if (threadIdx.x < pairs) {
            float sine;
            float cosine;
            sincosf(float(position) * frequencies[threadIdx.x], &sine, &cosine);
            cosines[threadIdx.x] = cosine * scale;
            sines[threadIdx.x] = sine * scale;
        }
        __syncthreads();
    }

    __device__ void apply(int column, float4 &low, float4 &high) const {
        float4 cosine = load_four(FORMAT_F32, cosines, column);
        float4 sine = load_four(FORMAT_F32, sines, column);
        float4 rotated_low = low * cosine - high * sine;
        high = high * cosine + low * sine;
        low = rotated_low;
    }
};

// RoPE as MLA has it, on neighbours. With no frequencies, nothing turns.
struct SharedKeyRope {
    const float *frequencies;
    float scale;

    __device__ float2 turn(float2 pair, int index, int position) const {
        if (frequencies == nullptr) {
            return pair;
        }
        float sine;
        float cosine;
        sincosf(float(position) * frequencies[index], &sine, &cosine);
        return {scale * (pair.x * cosine - pair.y * sine),
                scale * (pair.y * cosine + pair.x * sine)};
    }

    // `column` counts from the start of the shared part, and before that nothing turns.
    __device__ float4 turn(float4 four, int column, int position) const {
        if (column < 0) {
            return four;
        }
        float2 low = turn(float2{four.x, four.y}, column / 2, position);
        float2 high = turn(float2{four.z, four.w}, column / 2 + 1, position);
        return {low.x, low.y, high.x, high.y};
    }
};
