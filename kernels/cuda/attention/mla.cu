// Multi-head latent attention (MLA) in its absorbed form, between the grouped GEMMs with its key
// and value maps. Every head reads the same latents, so 32 heads of one row fill the tensor cores,
// and one kernel serves decodes and prefills.
//
// Shapes: queries [heads][rows] and KV [token], of latent + shared -> [heads][rows][latent]
// Source: DeepSeek-V2 (2024, arXiv:2405.04434).
#include "kernels/cuda/attention/mla.cuh"

namespace {

constexpr int QUARTERS = 4; // Warps that share 16 heads. Each has a quarter of the columns.
constexpr int WARPS = QUARTERS * ATTENTION_LATENT_QUERIES / ATTENTION_WARP_QUERIES;
constexpr int THREADS = WARPS * WARP;
constexpr int STAGES = 4;
constexpr int TOKENS = ATTENTION_KEY_GROUP;
constexpr int LATENT = LAYER_MAX_LATENT_SIZE;
constexpr int WARP_LATENT = LATENT / QUARTERS;
constexpr int COLUMNS = LATENT + LAYER_MAX_SHARED_KEY_SIZE;
static_assert(LAYER_MAX_SHARED_KEY_SIZE == QUARTERS * 16);

using LatentTile = SharedTile<TOKENS, COLUMNS>; // Each part of a key is padded with zeros.

// The whole block calls this.
__device__ void store_key(const MlaArguments &job, const GpuRow &row) {
    static_assert(COLUMNS <= 4 * THREADS);
    const KvLayer &kv = job.attention.kv;
    int column = 4 * threadIdx.x;
    bool is_latent = column < job.latent;
    size_t start = size_t(blockIdx.x + 1) * job.width - kv.head_size;
    float4 four = column < kv.head_size ? job.product.load(start + column) : float4{};
    float squares = block_reduce(is_latent ? sum_of_squares(four) : 0.0f, Add());
    if (is_latent) {
        four = four * rsqrtf(squares / job.latent + job.epsilon) *
               load_four(FORMAT_F32, job.norm_weight, column);
    }
    if (column < kv.head_size) {
        store_kv(kv.format, kv.base, kv.index(row.block, KEYS, 0, row.position) + column,
                 job.rope.turn(four, column - job.latent, row.position));
    }
}

struct LowRankArguments {
    MlaArguments mla;
    const float *norm_weight;
    void *latents;
    float epsilon;
    int rank;
};

// One block stores a row's key, and another norms its queries' latent.
__global__ void __launch_bounds__(THREADS)
    store_latents(const __grid_constant__ LowRankArguments job) {
    pdl_launch_dependents();
    GpuRow row = job.mla.rows[blockIdx.x];
    pdl_wait();
    if (blockIdx.y == 0) {
        store_key(job.mla, row);
        return;
    }
    const SplitKOutput &product = job.mla.product;
    size_t start = job.mla.head_start(blockIdx.x, 0);
    float squares = 0;
    for (int column = 4 * threadIdx.x; column < job.rank; column += 4 * THREADS) {
        squares += sum_of_squares(product.load(start + column));
    }
    float factor = rsqrtf(block_reduce(squares, Add()) / job.rank + job.epsilon);
    for (int column = 4 * threadIdx.x; column < job.rank; column += 4 * THREADS) {
        store_four(product.format, job.latents, size_t(blockIdx.x) * job.rank + column,
                   product.load(start + column) * factor *
                       load_four(FORMAT_F32, job.norm_weight, column));
    }
}

__global__ void __launch_bounds__(THREADS) split_heads(const __grid_constant__ MlaArguments job) {
    pdl_launch_dependents();
    GpuRow row = job.rows[blockIdx.x];
    pdl_wait();
    if (job.has_key) {
        store_key(job, row);
    }
    for (int index = 4 * threadIdx.x; index < job.heads * job.own; index += 4 * THREADS) {
        int head = index / job.own;
        store_four(job.product.format, job.by_head[0],
                   job.grouped_row(blockIdx.x, head) * job.own + index % job.own,
                   job.product.load(job.head_start(blockIdx.x, head) + index % job.own));
    }
    int head_tiles = job.head_rows / job.tile_rows;
    if (blockIdx.x == 0) {
        job.tiles->count = job.heads * head_tiles;
        for (int tile = threadIdx.x; tile < job.heads * head_tiles; tile += THREADS) {
            job.tiles->members[tile] = tile / head_tiles;
        }
    }
}

template <Format FORMAT>
__device__ void load_group(const MlaArguments &job, const AttentionSequence &sequence,
                           int first_key, LatentTile tile) {
    constexpr int CHUNKS = COLUMNS / 8;
    const KvLayer &kv = job.attention.kv;
    size_t start = kv.index(job.attention.block(sequence, first_key), KEYS, 0, first_key);
    for (int index = threadIdx.x; index < TOKENS * CHUNKS; index += THREADS) {
        int token = index / CHUNKS;
        int padded = index % CHUNKS * 8;
        int column = padded < LATENT ? padded : padded - LATENT + job.latent;
        bool is_live = first_key + token < sequence.length &&
                       column < (padded < LATENT ? job.latent : kv.head_size);
        size_t source = start + token * kv.head_size + column;
        uint32_t target = tile.address(token, index % CHUNKS);
        if (kv.format == FORMAT) {
            cp_async(target, kv.base + 2 * source, is_live);
            continue;
        }
        for (int i = 0; i < 8; i += 4) {
            store_four(FORMAT, __cvta_shared_to_generic(target), i,
                       is_live ? load_kv(kv.format, kv.base, source + i) : float4{});
        }
    }
}

// A warp's 16 heads, and its quarter of their queries and outputs.
template <Format FORMAT>
struct MlaWarp {
    WarpAttention<FORMAT, WARP_LATENT> softmax;
    uint32_t shared_queries[4];

    __device__ static int quarter() {
        return threadIdx.x / WARP % QUARTERS;
    }

    __device__ void begin(const MlaArguments &job, const AttentionSequence &sequence) {
        int lane = threadIdx.x % WARP;
        Format format = job.product.format;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            int head = blockIdx.y * ATTENTION_LATENT_QUERIES +
                       threadIdx.x / WARP / QUARTERS * ATTENTION_WARP_QUERIES + lane / 4 + 8 * side;
            bool is_live = head < job.heads;
            softmax.places[side] = is_live ? head : -1;
            softmax.positions[side] = sequence.length - 1;
            auto mapped = static_cast<const uint32_t *>(job.by_head[1]) +
                          job.grouped_row(sequence.first_row, head) * job.latent / 2;
#pragma unroll
            for (int chunk = 0; chunk < WARP_LATENT / 8; chunk++) {
                int column = quarter() * WARP_LATENT + 8 * chunk + 2 * (lane % 4);
                softmax.queries[chunk / 2][chunk % 2 * 2 + side] =
                    is_live && column < job.latent ? mapped[column / 2] : 0;
            }
#pragma unroll
            for (int chunk = 0; chunk < 2; chunk++) {
                int column = quarter() * 16 + 8 * chunk + 4 * (lane % 4 / 2);
                size_t index = job.head_start(sequence.first_row, head) + job.own + column;
                float2 pair = {};
                if (is_live && column < job.shared) {
                    float4 four = job.product.load(index);
                    pair = lane % 2 == 0 ? float2{four.x, four.y} : float2{four.z, four.w};
                    pair = job.rope.turn(pair, column / 2 + lane % 2, sequence.length - 1);
                }
                shared_queries[2 * chunk + side] = pack_pair(FORMAT, pair.x, pair.y);
            }
        }
        softmax.reset(format);
    }

    // The four warps add up their parts of the scores, and each then weighs them all.
    __device__ void absorb(const MlaArguments &job, int first_key, LatentTile tile) {
        __shared__ float4 parts[WARPS][2][WARP];
        int warp = threadIdx.x / WARP;
        int lane = threadIdx.x % WARP;
        int first_column = quarter() * WARP_LATENT;
        float scores[TOKENS / 2] = {};
        warp_mma<FORMAT, false>(scores, shared_queries, tile, 0, LATENT + 16 * quarter());
#pragma unroll
        for (int depth = 0; depth < WARP_LATENT / 16; depth++) {
            warp_mma<FORMAT, false>(scores, softmax.queries[depth], tile, 0,
                                    first_column + 16 * depth);
        }
        parts[warp][0][lane] = {scores[0], scores[1], scores[2], scores[3]};
        parts[warp][1][lane] = {scores[4], scores[5], scores[6], scores[7]};
        __syncthreads();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float4 sum = {};
#pragma unroll
            for (int other = 0; other < QUARTERS; other++) {
                sum = sum + parts[warp - quarter() + other][half][lane];
            }
            memcpy(&scores[4 * half], &sum, sizeof sum);
        }
        softmax.scale_outputs(softmax.online_softmax(job.attention, first_key, scores));
        uint32_t weights[4];
        pack_operand<FORMAT>(scores, weights);
#pragma unroll
        for (int depth = 0; depth < WARP_LATENT / 16; depth++) {
            warp_mma<FORMAT, true>(&softmax.outputs[8 * depth], weights, tile, 0,
                                   first_column + 16 * depth);
        }
    }

    __device__ void finish(const MlaArguments &job, const DecodeSpan &span) {
        const AttentionArguments &attention = job.attention;
        softmax.finish(attention, [&](int side, int own_pair, float low, float high) {
            int head = softmax.places[side];
            int pair = quarter() * WARP_LATENT / 2 + own_pair;
            if (2 * pair >= job.latent) {
                return;
            }
            if (span.partial == ATTENTION_NO_PARTIAL) {
                size_t row = job.grouped_row(span.sequence.first_row, head);
                attention.output[row * job.latent / 2 + pair] =
                    pack_pair(attention.format, low, high);
            } else {
                softmax.write_partial(attention, size_t(span.partial) * job.heads + head,
                                      job.latent, side, pair, {low, high});
            }
        });
    }
};

// A block is one of the decodes' teams, or has one row of a prefill. Later rows cost more, and come
// first.
template <Format FORMAT>
__global__ void __launch_bounds__(THREADS, 1)
    mla_attention(const __grid_constant__ MlaArguments job) {
    extern __shared__ __align__(128) char memory[];
    pdl_launch_dependents();
    const AttentionPlan &plan = job.attention.plan;
    int teams = job.attention.shape.teams;
    bool is_team = blockIdx.x < teams;
    int first = is_team ? plan.team_starts[blockIdx.x] : 0;
    int end = is_team ? plan.team_starts[blockIdx.x + 1] : 0;
    DecodeSpan span = {};
    if (!is_team) {
        int index = job.row_count - 1 - (blockIdx.x - teams);
        GpuRow row = job.rows[index];
        AttentionSequence sequence = job.sequences[max(row.sequence, 0)];
        end = row.sequence != GPU_PADDING && sequence.row_count > 1;
        span = {{index, 1, row.position + 1, sequence.first_block, 0},
                0,
                row.position / TOKENS + 1,
                ATTENTION_NO_PARTIAL};
    }
    pdl_wait();
    auto stage = [&](int group) {
        return LatentTile{shared_address(memory) + group % STAGES * LatentTile::BYTES};
    };
    for (int index = first; index < end; index++) {
        span = is_team ? plan.spans[index] : span;
        auto load = [&](int group) {
            if (group < span.end_group) {
                load_group<FORMAT>(job, span.sequence, group * TOKENS, stage(group));
            }
            cp_async_commit();
        };
#pragma unroll 1
        for (int group = span.first_group; group < span.first_group + STAGES - 1; group++) {
            load(group);
        }
        MlaWarp<FORMAT> warp;
        warp.begin(job, span.sequence);
        for (int group = span.first_group; group < span.end_group; group++) {
            cp_async_wait<STAGES - 2>();
            __syncthreads();
            load(group + STAGES - 1);
            warp.absorb(job, group * TOKENS, stage(group));
        }
        warp.finish(job, span);
        __syncthreads();
    }
}

__global__ void join_heads(const __grid_constant__ MlaArguments job) {
    pdl_launch_dependents();
    pdl_wait();
    int chunks = job.value / 8;
    for (int index = threadIdx.x; index < job.heads * chunks; index += THREADS) {
        size_t source = job.grouped_row(blockIdx.x, index / chunks) * chunks + index % chunks;
        static_cast<uint4 *>(job.output)[size_t(blockIdx.x) * job.heads * chunks + index] =
            static_cast<const uint4 *>(job.by_head[0])[source];
    }
}

} // namespace

void launch_store_latents(Gpu *gpu, const MlaPass *pass) {
    const Mla *attention = pass->attention;
    LowRankArguments job = {
        describe_mla(gpu, pass, nullptr),       floats_of(attention->query_norm.weight),
        view_address(attention->query_latents), attention->query_norm.epsilon,
        attention->query_map->inputs,
    };
    launch(gpu, store_latents, {dim3(gpu->step.row_count, 2), THREADS}, job);
}

void launch_split_heads(Gpu *gpu, const MlaPass *pass) {
    launch(gpu, split_heads, {dim3(gpu->step.row_count), THREADS},
           describe_mla(gpu, pass, nullptr));
}

void launch_mla_attention(Gpu *gpu, const MlaPass *pass) {
    MlaArguments job = describe_mla(gpu, pass, nullptr);
    int prefill_rows = gpu->step.only_decodes ? 0 : job.row_count;
    if (prefill_rows > 0 && launch_mla_prefill_hopper(gpu, job)) {
        prefill_rows = 0;
    }
    dim3 blocks(job.attention.shape.teams + prefill_rows,
                DIVIDE_UP(job.heads, ATTENTION_LATENT_QUERIES));
    auto kernel = gpu->base.limits.kv_format == FORMAT_BF16 ? mla_attention<FORMAT_BF16>
                                                            : mla_attention<FORMAT_F16>;
    launch(gpu, kernel, {blocks, THREADS, STAGES * LatentTile::BYTES}, job);
    job.attention.kv.head_size = job.latent;
    job.attention.row_stride = 1;
    job.attention.head_stride = job.head_rows;
    launch_merge_split_kv(gpu, job.attention);
}

void launch_join_heads(Gpu *gpu, const MlaPass *pass, void *output) {
    launch(gpu, join_heads, {dim3(gpu->step.row_count), THREADS}, describe_mla(gpu, pass, output));
}
