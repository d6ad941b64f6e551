// Flash attention for prefill chunks, on any supported GPU. A block takes one tile of 128 queries,
// and its warps share each tile of keys and values while the next one loads. Where heads are
// halved, it takes half of the queries, and two warps share each sixteen.
//
// It also attends to a prefix that decodes share. They are then the rows of a chunk that sees all
// of a run of those keys, and each gets a partial result for merge_split_kv.cu.
//
// Shapes: queries [rows][query_heads][head_size], and blocks of paged KV -> as the queries
// Source: FlashAttention-2 (Dao, 2023, arXiv:2307.08691), Hydragen (Juravsky et al., 2024,
// arXiv:2402.05099).
#include "kernels/cuda/attention/flash_attention.cuh"

namespace {

constexpr int WARPS = ATTENTION_TILE_QUERIES / ATTENTION_WARP_QUERIES;
constexpr int STAGES = 2;

// Large heads leave fewer registers for scores.
__host__ __device__ constexpr int tile_tokens(int head) {
    return head > 128 ? 8192 / head : 64;
}

struct TiledJob {
    AttentionArguments attention;
    bool is_shared; // Its tiles are the plan's shared ones.
};

// Turns the warp's places from those among the sharers into those among the step's rows, and gives
// the places of their first partial results.
template <typename Warp>
__device__ int2 locate_sharers(const AttentionArguments &job, Warp &warp) {
    int partials[2] = {};
#pragma unroll
    for (int side = 0; side < 2; side++) {
        if (warp.places[side] >= 0) {
            PrefixSharer sharer = job.plan.sharers[warp.places[side] / job.query_heads()];
            int head = warp.places[side] % job.query_heads();
            warp.places[side] = sharer.row * job.query_heads() + head;
            partials[side] = sharer.first_partial * job.query_heads() + head;
        }
    }
    return {partials[0], partials[1]};
}

template <Format FORMAT, int HEAD, bool IS_FP8>
__global__ void __launch_bounds__(WARPS *WARP)
    flash_attention_prefill(const __grid_constant__ TiledJob tiled) {
    const AttentionArguments &job = tiled.attention;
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
    pdl_launch_dependents();
    int index = blockIdx.x / job.kv.heads;
    SharedPrefixTile own = tiled.is_shared ? job.plan.shared_tiles[index]
                                           : SharedPrefixTile{job.plan.tiles[index], 0, 0};
    const PrefillTile &tile = own.tile;
    if (tile.sequence.row_count == 0) {
        if (blockIdx.x == 0) {
            pdl_wait();
        }
        return;
    }
    int kv_head = blockIdx.x % job.kv.heads / HALVES * HALVES + half;
    int first_warp = blockIdx.x % HALVES * (WARPS / HALVES); // Of the tile's.
    KeyRange keys = visible_keys<true>(job, tile);
    keys.first = max(keys.first, own.first_key);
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
    int first_query = tile.first_query + (first_warp + warp_index) * ATTENTION_WARP_QUERIES;
    warp.locate(job, tile.sequence, kv_head, first_query);
    int2 partials = tiled.is_shared ? locate_sharers(job, warp) : int2{};
    warp.load_queries(job);
    warp.begin(job, own.part == 0);
    for (int key = first_key; key < keys.end; key += TOKENS) {
        cp_async_wait<0>();
        __syncthreads();
        load(key + TOKENS);
        if (first_query >= tile.sequence.row_count * job.shape.group_size) {
            continue;
        }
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
    if (!tiled.is_shared) {
        return warp.write_outputs(job);
    }
    warp.finish(job, [&](int side, int pair, float low, float high) {
        int place = (side == 0 ? partials.x : partials.y) + own.part * job.query_heads();
        warp.write_partial(job, place, job.kv.head_size, side, pair, {low, high});
    });
}

template <Format FORMAT, int HEAD, bool IS_FP8>
struct PrefillKernel {
    static constexpr void (*function)(TiledJob) = flash_attention_prefill<FORMAT, HEAD, IS_FP8>;
};

void launch_tiles(Gpu *gpu, const TiledJob &tiled, int tiles) {
    const AttentionArguments &job = tiled.attention;
    int head = job.shape.padded_head_size;
    int tile_bytes = tile_tokens(head) * head * sizeof(uint16_t);
    launch(gpu, choose_kernel<PrefillKernel>(job),
           {dim3(tiles * job.kv.heads), WARPS * WARP, STAGES * 2 * tile_bytes}, tiled);
}

} // namespace

void launch_flash_attention_prefill(Gpu *gpu, const Attention *attention, void *output) {
    AttentionArguments job(gpu, attention, output);
    launch_tiles(gpu, {job, false}, job.plan.tile_count);
}

void launch_shared_prefix_attention(Gpu *gpu, const Attention *attention) {
    AttentionArguments job(gpu, attention, nullptr);
    job.lookahead = SEES_ALL;
    job.rows_ahead = nullptr;
    launch_tiles(gpu, {job, true}, attention_shared_capacity(&job.shape, gpu->step.most_decodes));
}
