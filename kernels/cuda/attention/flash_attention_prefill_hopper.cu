// Flash attention for prefill chunks on Hopper. One warpgroup loads keys and values by TMA, and two
// share a tile of 128 queries. Those two take turns at WGMMA (ping-pong), so one's exponentials
// hide behind the other's products. A block is persistent, and loads ahead from one tile into the
// next.
//
// Heads of 256 leave no registers for the queries, which are then in shared memory. Where heads are
// halved, a block takes half of a tile's queries, and each warpgroup half of their dimensions.
//
// Shapes: queries [rows][query_heads][head_size], and blocks of paged KV -> as the queries
// Source: FlashAttention-3 (Shah et al., 2024, arXiv:2407.08608).
#include "kernels/cuda/arch/tma.cuh"
#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/attention/flash_attention.cuh"

namespace {

constexpr int CONSUMERS = 2;
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int GROUP_WARPS = WARPGROUP / WARP;
constexpr int FIRST_TURN_BARRIER = 1;
constexpr int FIRST_QUERY_BARRIER = 1 + CONSUMERS * GROUP_WARPS; // After those of join_halves.

// For heads that are padded to `head`. Shared memory has the stages of keys and of values, the
// queries, the barriers, and lastly a tile's keys and values in FP8 that wait to be widened.
struct PrefillShape {
    int head;

    __host__ __device__ constexpr int halves() const {
        return head / warp_head(head);
    }
    __host__ __device__ constexpr bool shares_queries() const {
        return head > 128;
    }
    __host__ __device__ constexpr int tokens() const {
        return MIN(128, 16384 / head);
    }
    __host__ __device__ constexpr int stages() const {
        return shares_queries() ? 2 : 3;
    }
    __host__ __device__ constexpr int stage_bytes() const {
        return tokens() * head * int(sizeof(uint16_t));
    }
    __host__ __device__ constexpr int queries() const {
        return 2 * stages() * stage_bytes();
    }
    __host__ __device__ constexpr int barriers() const {
        return queries() + shares_queries() * ATTENTION_TILE_QUERIES * warp_head(head) * 2;
    }
    __host__ __device__ constexpr int codes() const {
        return barriers() + 2 * Ring::bytes(stages());
    }
};

struct PrefillJob {
    CUtensorMap kv_map; // Unless KV is in FP8.
    AttentionArguments attention;
};

template <Format FORMAT, int HEAD>
struct PrefillPipeline {
    static constexpr PrefillShape SHAPE = {HEAD};
    static constexpr int STAGES = SHAPE.stages();
    static constexpr int STAGE_BYTES = SHAPE.stage_bytes();
    static constexpr int BARRIERS = SHAPE.barriers();
    using Tile = KvTile<FORMAT, warp_head(HEAD), SHAPE.tokens()>;
    uint32_t tiles;
    Ring ring;

    __device__ PrefillPipeline(KvPart part, int half = 0)
        : tiles(aligned_shared_memory() + part * STAGES * STAGE_BYTES + half * Tile::BYTES),
          ring{aligned_shared_memory() + BARRIERS + part * Ring::bytes(STAGES), STAGES} {
    }
    __device__ Tile tile() const {
        return {{tiles + ring.stage * STAGE_BYTES}};
    }
    __device__ void release() {
        ring.empty().arrive_for_warp();
        ring.advance();
    }
};

// A block's work in one round. Tiles come costliest first, so dealing them out to and fro keeps the
// blocks level. Past its last round, a block has the first tile of all, to load and never use.
template <bool SEES_AHEAD>
struct PrefillTask {
    bool exists;
    PrefillTile tile;
    int kv_head;
    KeyRange range;

    __device__ PrefillTask(const AttentionArguments &job, int round) {
        int index = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
        exists = index < job.plan.tile_count * job.kv.heads;
        tile = job.plan.tiles[exists ? index / job.kv.heads : 0];
        kv_head = index % job.kv.heads;
        range = visible_keys<SEES_AHEAD>(job, tile);
    }
};

// One warp starts to load a group of 16-bit numbers, whose bytes `full` then expects. TMA takes a
// whole group or gives a whole group of zeros, so the warp itself copies one that is cut.
template <Format FORMAT, int HEAD>
__device__ void load_group(const PrefillJob &job, const PrefillPipeline<FORMAT, HEAD> &pipeline,
                           int token, KvPart part, int block, int kv_head, int key,
                           KeyRange range) {
    const KvLayer &kv = job.attention.kv;
    auto tile = pipeline.tile();
    int seen = min(range.end, key + ATTENTION_KEY_GROUP) - max(range.first, key);
    if (seen > 0 && seen < ATTENTION_KEY_GROUP) {
        tile.copy_group(token, kv, KvGroup(kv, block, part, kv_head, key, range));
        cp_async_commit();
        cp_async_wait<0>();
        fence_shared_memory();
    } else if (is_elected()) {
        Mbarrier full = pipeline.ring.full();
        full.expect(ATTENTION_KEY_GROUP * warp_head(HEAD) * sizeof(uint16_t));
#pragma unroll
        for (int panel = 0; panel < warp_head(HEAD) / 64; panel++) {
            asm volatile(
                "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(tile.address(token, 8 * panel)),
                "l"(&job.kv_map), "r"(64 * panel), "r"(kv.row_in_block(part, kv_head, key)),
                "r"(seen > 0 ? block : -1), "r"(full.address)
                : "memory");
        }
    }
}

template <Format FORMAT, int HEAD, bool IS_FP8, typename Task>
__device__ void produce(const PrefillJob &prefills, int warp) {
    const AttentionArguments &job = prefills.attention;
    constexpr PrefillShape SHAPE = {HEAD};
    constexpr int TOKENS = SHAPE.tokens();
    constexpr int HALVES = SHAPE.halves();
    constexpr int CODES = SHAPE.codes();
    constexpr int WARP_GROUPS =
        HALVES * TOKENS / ATTENTION_KEY_GROUP / GROUP_WARPS; // That each loads.
    int half = warp % HALVES;
    PrefillPipeline<FORMAT, HEAD> pipelines[] = {{KEYS, half}, {VALUES, half}};
    auto token = [&](int i) { return (warp / HALVES * WARP_GROUPS + i) * ATTENTION_KEY_GROUP; };
    auto codes = [&](KvPart part, int i) {
        return aligned_shared_memory() + CODES + (part * TOKENS + token(i)) * HEAD;
    };
    int round = 0;
    for (Task task(job, round); task.exists; task = Task(job, ++round)) {
        KeyRange range = task.range;
        int kv_head = task.kv_head / HALVES * HALVES + half;
        for (int key = range.first / TOKENS * TOKENS; key < range.end; key += TOKENS) {
            int blocks[WARP_GROUPS];
#pragma unroll
            for (int i = 0; i < WARP_GROUPS; i++) {
                blocks[i] = job.block(task.tile.sequence, key + token(i));
            }
            auto group = [&](KvPart part, int i) {
                return KvGroup(job.kv, blocks[i], part, kv_head, key + token(i), range);
            };
            if constexpr (IS_FP8) {
                __syncwarp();
#pragma unroll
                for (int i = 0; i < 2 * WARP_GROUPS; i++) {
                    KvPart part = KvPart(i % 2);
                    group(part, i / 2).template copy_fp8<HEAD>(job.kv, codes(part, i / 2));
                }
                cp_async_commit();
                cp_async_wait<0>();
                __syncwarp();
            }
#pragma unroll
            for (KvPart part : {KEYS, VALUES}) {
                PrefillPipeline<FORMAT, HEAD> &pipeline = pipelines[part];
                pipeline.ring.await_empty();
#pragma unroll
                for (int i = 0; i < WARP_GROUPS; i++) {
                    if constexpr (IS_FP8) {
                        pipeline.tile().widen_group(token(i), job.kv, group(part, i),
                                                    __cvta_shared_to_generic(codes(part, i)));
                    } else {
                        load_group(prefills, pipeline, token(i), part, blocks[i], kv_head,
                                   key + token(i), range);
                    }
                }
                if constexpr (IS_FP8) {
                    fence_shared_memory();
                }
                __syncwarp();
                pipeline.ring.full().arrive_for_warp();
                pipeline.ring.advance();
            }
        }
    }
}

template <Format FORMAT, int HEAD, bool SEES_AHEAD>
struct Consumer {
    static constexpr PrefillShape SHAPE = {HEAD};
    static constexpr int TOKENS = SHAPE.tokens();
    static constexpr int HALVES = SHAPE.halves();
    static constexpr bool SHARES_QUERIES = SHAPE.shares_queries();
    using Tile = typename PrefillPipeline<FORMAT, HEAD>::Tile;
    using QueryTile = SharedTile<ATTENTION_TILE_QUERIES / CONSUMERS, warp_head(HEAD)>;
    using Warp = WarpAttention<FORMAT, warp_head(HEAD)>;
    using Task = PrefillTask<SEES_AHEAD>;
    int index;
    PrefillPipeline<FORMAT, HEAD> keys;
    PrefillPipeline<FORMAT, HEAD> values;
    Warp warp;
    float scores[TOKENS / 2];
    uint32_t weights[TOKENS / 16][4];

    __device__ explicit Consumer(int own)
        : index(own), keys(KEYS, own % HALVES), values(VALUES, own % HALVES) {
    }

    // Those that share heads must keep in step instead.
    __device__ void take_turn() const {
        if constexpr (HALVES == 1) {
            named_barrier_wait(FIRST_TURN_BARRIER + index, CONSUMERS * WARPGROUP);
        }
    }
    __device__ void pass_turn() const {
        if constexpr (HALVES == 1) {
            named_barrier_arrive(FIRST_TURN_BARRIER + 1 - index, CONSUMERS * WARPGROUP);
        }
    }

    __device__ QueryTile query_tile() const {
        constexpr int FIRST = SHAPE.queries();
        return {aligned_shared_memory() + FIRST + index * QueryTile::BYTES};
    }

    __device__ void begin(const AttentionArguments &job) {
        if constexpr (SHARES_QUERIES) {
            named_barrier_wait(FIRST_QUERY_BARRIER + index, WARPGROUP);
            warp.begin_in(job, query_tile().from_row(threadIdx.x % WARPGROUP / WARP *
                                                     ATTENTION_WARP_QUERIES));
            fence_shared_memory();
            named_barrier_wait(FIRST_QUERY_BARRIER + index, WARPGROUP);
        } else {
            warp.begin(job);
        }
    }

    __device__ void start_scores() {
        uint64_t operand = wgmma_descriptor(keys.tile().start);
        wgmma_fence();
#pragma unroll
        for (int depth = 0; depth < warp_head(HEAD) / 16; depth++) {
            auto offset = [&](int panel_bytes) {
                return (depth / 4 * panel_bytes + depth % 4 * 32) / 16;
            };
            uint64_t right = operand + offset(Tile::PANEL_BYTES);
            if constexpr (SHARES_QUERIES) {
                uint64_t left =
                    wgmma_descriptor(query_tile().start) + offset(QueryTile::PANEL_BYTES);
                wgmma<FORMAT>(scores, left, right, depth > 0);
            } else {
                wgmma<FORMAT, false>(scores, warp.queries[depth], right, depth > 0);
            }
        }
        wgmma_commit();
    }

    __device__ void start_outputs() {
        uint64_t operand = wgmma_descriptor(values.tile().start, Tile::PANEL_BYTES);
        pin(warp.outputs);
        wgmma_fence();
#pragma unroll
        for (int token = 0; token < TOKENS; token += 16) {
            wgmma<FORMAT, true>(warp.outputs, weights[token / 16], operand + token * 128 / 16,
                                true);
        }
        wgmma_commit();
    }

    template <int PENDING>
    __device__ float2 finish_scores(const AttentionArguments &job, int key) {
        wgmma_wait<PENDING>();
        pin(scores);
        keys.release();
        if constexpr (HALVES > 1) {
            join_halves<CONSUMERS * GROUP_WARPS, GROUP_WARPS>(scores);
        }
        return warp.template online_softmax<SEES_AHEAD>(job, key, scores);
    }

    // This wait is a loop, which also keeps the assembler from lifting finish_outputs() above the
    // exponentials that are meant to hide it.
    __device__ void await_next_values() {
        pin(scores);
        Ring next = values.ring;
        next.advance();
        next.await_full();
    }

    __device__ void finish_outputs() {
        wgmma_wait<0>();
        pin(warp.outputs);
        values.release();
    }

    __device__ void pack_weights() {
#pragma unroll
        for (int token = 0; token < TOKENS; token += 16) {
            pack_operand<FORMAT>(&scores[token / 2], weights[token / 16]);
        }
    }

    // One tile's scores are weighed while the tile before it is added to the outputs. The last tile
    // is left to be added.
    __device__ __forceinline__ void attend(const AttentionArguments &job, KeyRange range) {
        int first_key = range.first / TOKENS * TOKENS;
        begin(job);
        keys.ring.await_full();
        start_scores();
        finish_scores<0>(job, first_key);
        pack_weights();
        values.ring.await_full();
        for (int key = first_key + TOKENS; key < range.end; key += TOKENS) {
            keys.ring.await_full();
            take_turn();
            start_scores();
            start_outputs();
            pass_turn();
            float2 shrink = finish_scores<1>(job, key);
            await_next_values();
            finish_outputs();
            warp.scale_outputs(shrink);
            pack_weights();
        }
    }

    __device__ Warp load_queries(const AttentionArguments &job, const Task &task) const {
        int place = HALVES > 1
                        ? task.kv_head % HALVES * GROUP_WARPS + threadIdx.x / WARP % GROUP_WARPS
                        : threadIdx.x / WARP; // Among the tile's warps.
        Warp loading = {};
        loading.locate(job, task.tile.sequence, task.kv_head / HALVES * HALVES + index % HALVES,
                       task.tile.first_query + place * ATTENTION_WARP_QUERIES);
        loading.load_queries(job);
        return loading;
    }

    // Where the registers allow, a task's queries arrive while the task before it ends.
    __device__ __forceinline__ void run(const AttentionArguments &job) {
        int round = 0;
        Task task(job, round);
        warp = load_queries(job, task);
        do {
            attend(job, task.range);
            task = Task(job, ++round);
            Warp next = SHARES_QUERIES ? Warp{} : load_queries(job, task);
            start_outputs();
            finish_outputs();
            warp.write_outputs(job);
            warp = SHARES_QUERIES ? load_queries(job, task) : next;
        } while (task.exists);
    }
};

// A step with pictures has kernels of its own, since the others have no register to spare.
template <Format FORMAT, int HEAD, bool IS_FP8, bool SEES_AHEAD>
__global__ void __launch_bounds__(THREADS, 1)
    flash_attention_prefill(const __grid_constant__ PrefillJob prefills) {
    const AttentionArguments &job = prefills.attention;
    pdl_launch_dependents();
    if (threadIdx.x < 2) {
        PrefillPipeline<FORMAT, HEAD>(KvPart(threadIdx.x))
            .ring.initialize(GROUP_WARPS, CONSUMERS * GROUP_WARPS);
    }
    if (!IS_FP8 && threadIdx.x == 0) {
        prefetch_tma_descriptor(prefills.kv_map);
    }
    __syncthreads();
    pdl_wait();
    int warp = uniform_warp_index();
    if (warp >= CONSUMERS * GROUP_WARPS) {
        give_up_registers();
        produce<FORMAT, HEAD, IS_FP8, PrefillTask<SEES_AHEAD>>(prefills, warp % GROUP_WARPS);
    } else {
        take_registers();
        Consumer<FORMAT, HEAD, SEES_AHEAD> consumer(warp / GROUP_WARPS);
        if (consumer.index == 1) {
            consumer.pass_turn();
        }
        consumer.run(job);
        if (consumer.index == 0) {
            consumer.take_turn();
        }
    }
}

struct PrefillKernels {
    void (*causal)(PrefillJob);
    void (*seeing_ahead)(PrefillJob);
};

template <Format FORMAT, int HEAD, bool IS_FP8>
struct HopperPrefillKernel {
    static constexpr PrefillKernels function = {
        flash_attention_prefill<FORMAT, HEAD, IS_FP8, false>,
        flash_attention_prefill<FORMAT, HEAD, IS_FP8, true>};
};

// Halved heads leave no room for the codes.
template <>
struct HopperPrefillKernel<FORMAT_F16, BACKEND_MAX_HEAD_SIZE, true> {
    static constexpr PrefillKernels function = {};
};

// A block is a layer of the array, and each head of each token a row.
CUtensorMap map_kv(Gpu *gpu, const KvLayer &kv) {
    int rows = kv.parts * kv.heads << kv.block_shift;
    return make_tma_descriptor(gpu, kv.base, kv.head_size,
                               {kv.head_size, rows, gpu->base.kv_block_limit, kv.page},
                               {64, ATTENTION_KEY_GROUP, 1});
}

} // namespace

void launch_flash_attention_prefill_hopper(Gpu *gpu, const Attention *attention, void *output) {
    AttentionArguments job(gpu, attention, output);
    PrefillShape shape = {job.shape.padded_head_size};
    bool is_fp8 = job.kv.format == FORMAT_FP8;
    int shared_bytes = SWIZZLE_BYTES + shape.codes() + (is_fp8 ? shape.stage_bytes() : 0);
    int blocks = MIN(gpu->device->multiprocessors, job.plan.tile_count * job.kv.heads);
    PrefillKernels kernels = choose_kernel<HopperPrefillKernel>(job);
    launch(gpu, job.rows_ahead != nullptr ? kernels.seeing_ahead : kernels.causal,
           {dim3(blocks), THREADS, shared_bytes},
           {is_fp8 ? CUtensorMap{} : map_kv(gpu, job.kv), job});
}
