// Flash attention for prefill chunks, on any supported GPU. A block takes one tile of 128 queries,
// and its warps share each tile of keys and values while the next one loads. Where heads are
// halved, it takes half of the queries, and two warps share each sixteen.
//
// Shapes: queries [rows][query_heads][head_size], and blocks of paged KV -> as the queries
// Source: FlashAttention-2 (Dao, 2023, arXiv:2307.08691).
#include "kernels/cuda/attention/flash_attention.cuh"

namespace {

constexpr int WARPS = ATTENTION_TILE_QUERIES / ATTENTION_WARP_QUERIES;
constexpr int STAGES = 2;

// Large heads leave fewer registers for scores.
__host__ __device__ constexpr int tile_tokens(int head) {
    return head > 128 ? 8192 / head : 64;
}

template <Format FORMAT, int HEAD, bool IS_FP8>
__global__ void __launch_bounds__(WARPS *WARP)
    flash_attention_prefill(const __grid_constant__ AttentionArguments job) {
    constexpr int TOKENS = tile_tokens(HEAD);
    constexpr int HALVES = HEAD / warp_head(HEAD);
    constexpr int HALVED_WARPS = HALVES > 1 ? WARPS : 0;
    using Tile = KvTile<FORMAT, warp_head(HEAD), TOKENS>;
    extern __shared__ __align__(128) char memory[];
    int half = threadIdx.x / WARP % HALVES;
    int warp_index = threadIdx.x / WARP / HALVES; // Among those that have the same half.
    auto kv_tile = [&](int key, KvPart part) {
        int place = (key / TOKENS % STAGES * 2 + part) * HALVES + half;
        return Tile{{shared_address(memory) + place * Tile::BYTES}};
    };
    PrefillTile tile = job.plan.tiles[blockIdx.x / job.kv.heads];
    int kv_head = blockIdx.x % job.kv.heads / HALVES * HALVES + half;
    int first_warp = blockIdx.x % HALVES * (WARPS / HALVES); // Of the tile's.
    KeyRange keys = visible_keys<true>(job, tile);
    int first_key = keys.first / TOKENS * TOKENS;

    // Each warp loads one group of the keys, or of the values.
    KvPart part = KvPart(warp_index % 2);
    int token = warp_index / 2 * ATTENTION_KEY_GROUP;
    int block = job.block(tile.sequence, first_key + token);
    auto load = [&](int key) {
        if (key < keys.end && token < TOKENS) {
            KvGroup group(job.kv, block, part, kv_head, key + token, keys);
            if constexpr (IS_FP8) {
                kv_tile(key, part).widen_group(token, job.kv, group, job.kv.base + group.index);
            } else {
                kv_tile(key, part).load_group(token, job.kv, group);
            }
            block = job.block(tile.sequence, key + TOKENS + token);
        }
        cp_async_commit();
    };
    pdl_wait();
    load(first_key);
    WarpAttention<FORMAT, warp_head(HEAD)> warp;
    warp.locate(job, tile.sequence, kv_head,
                tile.first_query + (first_warp + warp_index) * ATTENTION_WARP_QUERIES);
    warp.load_queries(job);
    warp.begin(job);
    for (int key = first_key; key < keys.end; key += TOKENS) {
        cp_async_wait<0>();
        __syncthreads();
        load(key + TOKENS);
        if (!job.shape.is_ordered) {
            warp.template absorb<TOKENS, HALVED_WARPS, true>(job, key, kv_tile(key, KEYS),
                                                             kv_tile(key, VALUES));
            continue;
        }
#pragma unroll
        for (int first = 0; first < TOKENS; first += ATTENTION_KEY_GROUP) {
            warp.template absorb<ATTENTION_KEY_GROUP, HALVED_WARPS, true>(
                job, key + first, kv_tile(key, KEYS).from_row(first),
                kv_tile(key, VALUES).from_row(first));
        }
    }
    warp.write_outputs(job);
}

template <Format FORMAT, int HEAD, bool IS_FP8>
struct PrefillKernel {
    static constexpr AttentionKernel function = flash_attention_prefill<FORMAT, HEAD, IS_FP8>;
};

} // namespace

void launch_flash_attention_prefill(Gpu *gpu, const Attention *attention, void *output) {
    AttentionArguments job(gpu, attention, output);
    int head = job.shape.padded_head_size;
    int tile_bytes = tile_tokens(head) * head * sizeof(uint16_t);
    launch(gpu, choose_kernel<PrefillKernel>(job),
           {dim3(job.plan.tile_count * job.kv.heads), WARPS * WARP, STAGES * 2 * tile_bytes}, job);
}
