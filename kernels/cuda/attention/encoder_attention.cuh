// Flash attention for a text encoder, straight from the QKV GEMM's product: sequences are whole and
// packed, so there is no KV to write, and no block table.
//
// A block takes 128 queries of one head, 16 to a warp, and 64 keys at a time. Two blocks share a
// multiprocessor, so that one's softmax runs beside the other's products. `Products` says which
// instructions make those. HEAD is the head size, padded with zeros. A sum's order depends only on
// its own sequence.
//
// Shapes: [rows][queries, keys, values][heads][head_size] -> [rows][heads][head_size]
// Source: FlashAttention-2 (Dao, 2023, arXiv:2307.08691).
#pragma once

#include <cfloat>

#include "kernels/cuda/arch/mma.cuh"

constexpr int ENCODER_THREADS = 256;
constexpr int ENCODER_QUERIES = ENCODER_THREADS / WARP * 16;
constexpr int ENCODER_KEYS = ENCODER_QUERIES / 2;
constexpr int ENCODER_STAGES = 3;
constexpr int ENCODER_ALIGNMENT = 1024; // Of a swizzled tile.

template <int HEAD>
using EncoderTile = SharedTile<ENCODER_KEYS, (HEAD > 64 ? HEAD : 64)>;

struct EncoderArguments {
    const AttentionSequence *sequences;
    const uint4 *product;
    uint4 *output;
    int sequence_count;
    int head_eights;
    int eights; // Of all the heads.
    int reach;
    float scale; // For powers of 2.
};

// A block's work. It has none if `length` is 0.
struct EncoderPlace {
    int first_row;
    int length;
    int first_query;
};

// Sequence i has the tiles from first_row / ENCODER_QUERIES + i on, which leaves room for a part
// tile of each. The whole block calls this.
__device__ inline EncoderPlace find_encoder_place(const EncoderArguments &job) {
    __shared__ EncoderPlace found;
    if (threadIdx.x == 0) {
        found.length = 0;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < job.sequence_count; i += ENCODER_THREADS) {
        int first_row = job.sequences[i].first_row;
        int length = job.sequences[i].row_count;
        int query = (int(blockIdx.x) - first_row / ENCODER_QUERIES - i) * ENCODER_QUERIES;
        if (query >= 0 && query < length) {
            found = {first_row, length, query};
        }
    }
    __syncthreads();
    return found;
}

// A warp's queries. In the tensor cores' layout a thread has two of them, its `sides`.
template <Format FORMAT, int HEAD>
struct EncoderWarp {
    float outputs[HEAD / 2] = {};
    float maxima[2] = {-FLT_MAX / 2, -FLT_MAX / 2}; // Once scaled.
    float totals[2] = {};
    int first_query; // Of side 0. That of side 1 is 8 later.

    // What the scores are to be added to.
    __device__ void mask(float (&scores)[32], int first_key, int length, int reach) const {
#pragma unroll
        for (int i = 0; i < 32; i++) {
            int key = first_key + i / 4 * 8 + 2 * (threadIdx.x % 4) + i % 2;
            bool is_seen = key < length && abs(key - first_query - i / 2 % 2 * 8) <= reach;
            scores[i] = is_seen ? 0 : -INFINITY;
        }
    }

    // Makes weights of the scores, and rescales what has been summed.
    __device__ void soften(float (&scores)[32], float scale, uint32_t (&weights)[4][4]) {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            float best = -INFINITY;
#pragma unroll
            for (int i = 2 * side; i < 32; i += 4) {
                best = fmaxf(best, fmaxf(scores[i], scores[i + 1]));
            }
            best = fmaxf(maxima[side], scale * warp_reduce(best, Max(), 4));
            float shrink = fast_exp2(maxima[side] - best);
            maxima[side] = best;
            totals[side] *= shrink;
#pragma unroll
            for (int i = 2 * side; i < 32; i += 4) {
                scores[i] = fast_exp2(fmaf(scores[i], scale, -best));
                scores[i + 1] = fast_exp2(fmaf(scores[i + 1], scale, -best));
                totals[side] += scores[i] + scores[i + 1];
            }
#pragma unroll
            for (int i = 2 * side; i < HEAD / 2; i += 4) {
                outputs[i] *= shrink;
                outputs[i + 1] *= shrink;
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            pack_operand<FORMAT>(scores + 8 * i, weights[i]);
        }
    }

    __device__ void store(const EncoderArguments &job, uint4 *head, int length) const {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            int query = first_query + 8 * side;
            float factor = __fdividef(1, warp_reduce(totals[side], Add(), 4));
#pragma unroll
            for (int part = 0; part < HEAD / 32; part++) {
                auto pair = [&](int eight) {
                    const float *two = outputs + 16 * part + 4 * eight + 2 * side;
                    return pack_pair(FORMAT, two[0] * factor, two[1] * factor);
                };
                uint4 numbers = transpose({pair(0), pair(1), pair(2), pair(3)});
                int eight = 4 * part + threadIdx.x % 4;
                if (query < length && eight < job.head_eights) {
                    head[size_t(query) * job.eights + eight] = numbers;
                }
            }
        }
    }
};

// Shared memory holds two tiles of queries, and then a ring of keys and values.
template <int HEAD>
struct EncoderMemory {
    using Tile = EncoderTile<HEAD>;
    static constexpr int BYTES = (1 + ENCODER_STAGES) * 2 * Tile::BYTES + ENCODER_ALIGNMENT;
    static constexpr int ROWS_AT_ONCE = ENCODER_THREADS / (HEAD / 8);
    uint32_t start;
    uint32_t own_offset; // In a tile, of the first eight numbers that the thread copies.
    const uint4 *own;    // Those, for the tile that begins at the sequence's first query.
    int own_end;         // A tile that begins here or later has no row for the thread.

    __device__ EncoderMemory(const EncoderArguments &job, const EncoderPlace &place) {
        extern __shared__ char dynamic_memory[];
        int row = threadIdx.x / (HEAD / 8);
        int eight = threadIdx.x % (HEAD / 8);
        start = ROUND_UP(shared_address(dynamic_memory), ENCODER_ALIGNMENT);
        own_offset = Tile{0}.address(row, eight);
        own = job.product + size_t(place.first_row + row) * 3 * job.eights +
              blockIdx.y * job.head_eights + eight;
        own_end = eight < job.head_eights ? place.length - row : 0;
        asm("" : "+r"(own_offset), "+l"(own), "+r"(own_end)); // Or each turn finds them anew.
    }
    __device__ Tile queries(int half) const {
        return {start + half * Tile::BYTES};
    }
    __device__ Tile keys(int stage) const {
        return queries(2 + 2 * stage);
    }
    __device__ Tile values(int stage) const {
        return queries(3 + 2 * stage);
    }
    // `part` counts queries, keys and values. What lies past the sequence or the head is zeros.
    __device__ void load(const EncoderArguments &job, int part, int first, Tile tile) const {
#pragma unroll
        for (int row = 0; row < ENCODER_KEYS; row += ROWS_AT_ONCE) {
            cp_async(tile.from_row(row).start + own_offset,
                     own + unsigned(3 * (first + row) + part) * job.eights, first + row < own_end);
        }
    }
    __device__ void load_stage(const EncoderArguments &job, int stage, int first, int end) const {
        if (first < end) {
            load(job, 1, first, keys(stage));
            load(job, 2, first, values(stage));
        }
        cp_async_commit();
    }
};

template <typename Products, Format FORMAT, int HEAD>
__global__ void __launch_bounds__(ENCODER_THREADS, HEAD > 64 ? 1 : 2)
    encoder_attention(const __grid_constant__ EncoderArguments job) {
    pdl_launch_dependents();
    EncoderPlace place = find_encoder_place(job);
    if (place.length == 0) {
        return;
    }
    pdl_wait();
    int begin = max(place.first_query - job.reach, 0);
    int end = min(place.first_query + ENCODER_QUERIES + job.reach, place.length);
    EncoderMemory<HEAD> memory(job, place);
    memory.load(job, 0, place.first_query, memory.queries(0));
    memory.load(job, 0, place.first_query + ENCODER_KEYS, memory.queries(1));
#pragma unroll
    for (int stage = 0; stage < ENCODER_STAGES - 1; stage++) {
        memory.load_stage(job, stage, begin + stage * ENCODER_KEYS, end);
    }
    // Hopper's products are those of four warps together, which are half of the block.
    int half = __shfl_sync(ALL_LANES, threadIdx.x / (4 * WARP), 0);
    bool has_queries = place.first_query + half * ENCODER_KEYS < place.length;
    EncoderWarp<FORMAT, HEAD> warp;
    warp.first_query = place.first_query + threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4;

    for (int key = begin, stage = 0; key < end; key += ENCODER_KEYS) {
        cp_async_wait<ENCODER_STAGES - 2>();
        Products::publish();
        __syncthreads();
        memory.load_stage(job, (stage == 0 ? ENCODER_STAGES : stage) - 1,
                          key + (ENCODER_STAGES - 1) * ENCODER_KEYS, end);
        if (has_queries) {
            float scores[32];
            uint32_t weights[4][4];
            bool is_masked = key + ENCODER_KEYS > place.length || job.reach < place.length;
            if (is_masked) {
                warp.mask(scores, key, place.length, job.reach);
            }
            Products::template score<FORMAT, HEAD>(memory.queries(half), memory.keys(stage), scores,
                                                   is_masked);
            warp.soften(scores, job.scale, weights);
            Products::template gather<FORMAT>(weights, memory.values(stage), warp.outputs);
        }
        stage = stage + 1 < ENCODER_STAGES ? stage + 1 : 0;
    }
    warp.store(job,
               job.output + size_t(place.first_row) * job.eights + blockIdx.y * job.head_eights,
               place.length);
}

template <typename Products, int HEAD>
void launch_encoder_attention_as(Gpu *gpu, const EncoderAttention *attention, void *output) {
    const GpuStep &step = gpu->step;
    auto kernel = gpu->base.activation_format == FORMAT_BF16
                      ? encoder_attention<Products, FORMAT_BF16, HEAD>
                      : encoder_attention<Products, FORMAT_F16, HEAD>;
    int tiles = step.row_count / ENCODER_QUERIES + step.sequence_count;
    launch(
        gpu, kernel, {dim3(tiles, attention->heads), ENCODER_THREADS, EncoderMemory<HEAD>::BYTES},
        {step.sequences, static_cast<const uint4 *>(gpu->products), static_cast<uint4 *>(output),
         step.sequence_count, attention->head_size / 8, attention->heads * attention->head_size / 8,
         encoder_reach(attention), attention->scale * float(M_LOG2E)});
}
