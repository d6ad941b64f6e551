// Multi-head latent attention (MLA) for prefill chunks on Hopper, at the published sizes. A block
// has 64 queries, which are heads of neighbouring rows. One warpgroup finds their scores and
// weights while the other loads the next keys. Each then sums half of the latents' columns.
//
// Shapes: queries [heads][rows] and KV [token], of 512 + 64 -> [heads][rows][512]
// Source: DeepSeek-V2 (2024, arXiv:2405.04434), FlashMLA (DeepSeek, 2025).
#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/attention/mla.cuh"

namespace {

constexpr int THREADS = 2 * WARPGROUP;
constexpr int QUERIES = 64;
constexpr int TOKENS = 64;
constexpr int LATENT = LAYER_MAX_LATENT_SIZE;
constexpr int SHARED = LAYER_MAX_SHARED_KEY_SIZE;
constexpr int COLUMNS = LATENT + SHARED;
constexpr int HALF = LATENT / 2;
constexpr int WEIGHTS_BARRIER = 1;

using LatentRows = SharedTile<TOKENS, COLUMNS>; // Of keys, or of queries.
static_assert(QUERIES == TOKENS && TOKENS == WARPGROUP / WARP * ATTENTION_KEY_GROUP);

// From each thread of the first warpgroup to its like in the second.
struct Handed {
    uint4 weights[TOKENS / 16][WARPGROUP];
    float2 factors[WARPGROUP]; // By which the outputs shrink, and lastly the totals.
};

struct MlaPrefillJob {
    MlaArguments mla;
    AttentionArguments halves; // For writing each half of an output as a head.
};

// The queries, two stages of keys, and then what is handed over.
__device__ LatentRows tile_at(int place) {
    return {aligned_shared_memory() + place * LatentRows::BYTES};
}

__device__ LatentRows key_tile(int key) {
    return tile_at(1 + key / TOKENS % 2);
}

// Each warp of a warpgroup starts to load one group. What no query sees becomes zeros.
__device__ void load_keys(const AttentionArguments &job, const PrefillTile &tile, int key) {
    constexpr int CHUNKS = COLUMNS / 8;
    int first = threadIdx.x % WARPGROUP / WARP * ATTENTION_KEY_GROUP;
    size_t start = job.kv.index(job.block(tile.sequence, key + first), KEYS, 0, key + first);
    const uint4 *source = reinterpret_cast<const uint4 *>(job.kv.base) + start / 8;
#pragma unroll 4
    for (int index = threadIdx.x % WARP; index < ATTENTION_KEY_GROUP * CHUNKS; index += WARP) {
        int token = first + index / CHUNKS;
        cp_async(key_tile(key).address(token, index % CHUNKS), source + index,
                 key + token < tile.visible_end);
    }
    cp_async_commit();
}

// Four threads take each query. One past the sequence's last is zeros.
template <Format FORMAT>
__device__ void load_queries(const MlaArguments &job, const PrefillTile &tile) {
    const AttentionSequence &sequence = tile.sequence;
    int own = threadIdx.x / 4;
    int index = (tile.first_query + own) / job.heads;
    int head = (tile.first_query + own) % job.heads;
    bool is_live = index < sequence.row_count;
    int row = sequence.first_row + (is_live ? index : 0);
    auto mapped =
        static_cast<const uint4 *>(job.by_head[1]) + job.grouped_row(row, head) * LATENT / 8;
#pragma unroll 4
    for (int chunk = threadIdx.x % 4; chunk < LATENT / 8; chunk += 4) {
        cp_async(tile_at(0).address(own, chunk), mapped + chunk, is_live);
    }
    cp_async_commit();
    int position = sequence.length - sequence.row_count + index;
#pragma unroll 1
    for (int chunk = threadIdx.x % 4; chunk < SHARED / 8; chunk += 4) {
        Eight eight = job.product.load_eight(job.head_start(row, head) + job.own + 8 * chunk);
        eight = {job.rope.turn(eight.low, 8 * chunk, position),
                 job.rope.turn(eight.high, 8 * chunk + 4, position)};
        *static_cast<uint4 *>(__cvta_shared_to_generic(
            tile_at(0).address(own, LATENT / 8 + chunk))) = is_live ? eight.pack(FORMAT) : uint4{};
    }
}

template <Format FORMAT>
__device__ __forceinline__ void find_scores(int key, float (&scores)[TOKENS / 2]) {
    uint64_t queries = wgmma_descriptor(tile_at(0).start);
    uint64_t keys = wgmma_descriptor(key_tile(key).start);
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < COLUMNS / 16; depth++) {
        int offset = (depth / 4 * LatentRows::PANEL_BYTES + depth % 4 * 32) / 16;
        wgmma<FORMAT>(scores, queries + offset, keys + offset, depth > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);
}

template <Format FORMAT>
__device__ __forceinline__ void add_latents(int key, int half, uint32_t (&weights)[TOKENS / 16][4],
                                            float (&outputs)[HALF / 2]) {
    uint64_t latents =
        wgmma_descriptor(key_tile(key).address(0, half * HALF / 8), LatentRows::PANEL_BYTES);
    pin(outputs);
    pin(weights);
    wgmma_fence();
#pragma unroll
    for (int token = 0; token < TOKENS; token += 16) {
        wgmma<FORMAT, true>(outputs, weights[token / 16], latents + token * 128 / 16, true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(outputs);
}

template <Format FORMAT>
__global__ void __launch_bounds__(THREADS, 1)
    mla_prefill(const __grid_constant__ MlaPrefillJob prefills) {
    const MlaArguments &job = prefills.mla;
    const AttentionArguments &attention = job.attention;
    pdl_launch_dependents();
    constexpr int TILE_BLOCKS = ATTENTION_TILE_QUERIES / QUERIES;
    PrefillTile tile = attention.plan.tiles[blockIdx.x / TILE_BLOCKS];
    tile.first_query += blockIdx.x % TILE_BLOCKS * QUERIES;
    if (tile.first_query >= tile.sequence.row_count * job.heads) {
        return;
    }
    tile.visible_end = attention.position(tile.sequence, tile.first_query + QUERIES - 1) + 1;
    int half = uniform_warp_index() / (WARPGROUP / WARP);
    int thread = threadIdx.x % WARPGROUP;
    Handed &handed = *static_cast<Handed *>(__cvta_shared_to_generic(tile_at(3).start));
    WarpAttention<FORMAT, HALF> warp;
    warp.locate(attention, tile.sequence, 0,
                tile.first_query + thread / WARP * ATTENTION_WARP_QUERIES);
    warp.reset(FORMAT);
    pdl_wait();
    if (half == 1) {
        load_keys(attention, tile, 0);
    }
    load_queries<FORMAT>(job, tile);

    for (int key = 0; key < tile.visible_end; key += TOKENS) {
        cp_async_wait<0>();
        fence_shared_memory();
        __syncthreads();
        uint32_t weights[TOKENS / 16][4];
        float2 shrink;
        if (half == 0) {
            float scores[TOKENS / 2];
            find_scores<FORMAT>(key, scores);
            handed.factors[thread] = shrink = warp.online_softmax(attention, key, scores);
#pragma unroll
            for (int i = 0; i < TOKENS / 16; i++) {
                pack_operand<FORMAT>(&scores[8 * i], weights[i]);
                handed.weights[i][thread] = {weights[i][0], weights[i][1], weights[i][2],
                                             weights[i][3]};
            }
            named_barrier_arrive(WEIGHTS_BARRIER, THREADS);
        } else {
            if (key + TOKENS < tile.visible_end) {
                load_keys(attention, tile, key + TOKENS);
            }
            named_barrier_wait(WEIGHTS_BARRIER, THREADS);
            shrink = handed.factors[thread];
#pragma unroll
            for (int i = 0; i < TOKENS / 16; i++) {
                uint4 four = handed.weights[i][thread];
                weights[i][0] = four.x;
                weights[i][1] = four.y;
                weights[i][2] = four.z;
                weights[i][3] = four.w;
            }
        }
        warp.scale_outputs(shrink);
        add_latents<FORMAT>(key, half, weights, warp.outputs);
    }

    __syncthreads();
    if (half == 0) {
        handed.factors[thread] = {warp.totals[0], warp.totals[1]};
    }
    __syncthreads();
    warp.totals[0] = handed.factors[thread].x;
    warp.totals[1] = handed.factors[thread].y;
#pragma unroll
    for (int side = 0; side < 2; side++) {
        int place = warp.places[side];
        warp.places[side] =
            place < 0 ? -1 : 2 * int(job.grouped_row(place / job.heads, place % job.heads)) + half;
    }
    warp.write_outputs(prefills.halves);
}

} // namespace

bool launch_mla_prefill_hopper(Gpu *gpu, const MlaArguments &job) {
    Format format = gpu->base.activation_format;
    if (!gpu->device->hopper || gpu->device->deterministic || job.attention.kv.format != format ||
        job.latent != LATENT || job.shared != SHARED) {
        return false;
    }
    MlaPrefillJob prefills = {job, job.attention};
    prefills.halves.kv.head_size = HALF;
    int blocks = job.attention.plan.tile_count * ATTENTION_TILE_QUERIES / QUERIES;
    launch(gpu, format == FORMAT_BF16 ? mla_prefill<FORMAT_BF16> : mla_prefill<FORMAT_F16>,
           {dim3(blocks), THREADS, SWIZZLE_BYTES + 3 * LatentRows::BYTES + int(sizeof(Handed))},
           prefills);
    return true;
}
