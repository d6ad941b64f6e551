// A persistent, warp-specialised GEMM on Hopper, by TMA and WGMMA, for one row or thousands, plain
// or grouped, whatever the weights are stored as.
//
// In each team one warp loads weights, one loads the input, and two warpgroups multiply half of a
// tile each. Weights depend on no earlier kernel, so they are already streaming in while those
// finish. `Weights` says how a step of them is loaded and multiplied.
//
// Shapes: input [rows][inputs] x weights [outputs][inputs] -> [splits][rows][outputs]
#pragma once

#include "kernels/cuda/arch/tma.cuh"
#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/quant/codebook.cuh"

constexpr int CONSUMERS = TILE_THREADS / WARPGROUP;
constexpr int CONSUMER_WARPS = TILE_THREADS / WARP;
constexpr int CONSUMER_OUTPUTS = TILE_OUTPUTS / CONSUMERS;
constexpr int ROW_BYTES = TILE_ROW_BYTES;
constexpr int STEP_SCALE_BYTES = TILE_SCALES * sizeof(float);
constexpr int FIRST_STORE_BARRIER = 1;
// For a few rows. With more in flight, the loads that a step waits for queue behind them.
constexpr int MOST_PANELS_AHEAD = 4;
constexpr int PACE_NANOSECONDS = 20;
constexpr int MOST_SHARED_BYTES = 227 << 10;

// How a block works on tiles of one size.
struct BlockShape {
    bool is_packed;
    int rows;

    __host__ __device__ constexpr int teams() const {
        return TILE_TEAMS(is_packed, rows);
    }
    // One more warpgroup holds the loading warps.
    __host__ __device__ constexpr int threads() const {
        return teams() * TILE_THREADS + WARPGROUP;
    }
    __host__ __device__ constexpr int cluster() const {
        return rows >= TILE_PAIRED_ROWS ? 2 : 1;
    }
    // A few rows of sums are stored soonest by the threads that hold them.
    __host__ __device__ constexpr bool stores_directly() const {
        return rows <= 32;
    }
    // A few rows of input travel in their panel's stage, which spares the dequantizing warps two
    // barriers in three.
    __host__ __device__ constexpr bool has_one_ring() const {
        return is_packed && rows <= 32;
    }
    // The largest tiles need the registers that the loading warpgroup can do without.
    __host__ __device__ constexpr bool moves_registers() const {
        return rows > (is_packed ? 128 : 224);
    }
};

// A team's shared memory: the stages of input, each consumer's finished rows, the stages of
// weights, those of their scales, and the barriers. After every team's comes the codebook, if there
// is one.
struct SharedLayout {
    int input_stages;
    int weight_stages;
    int weight_bytes; // Of a stage.
    int finished;
    int weights;
    int scales;
    int barriers;
    int team_bytes;
    int bytes;

    SharedLayout(BlockShape shape, const GpuMatrix *matrix)
        : weight_bytes(matrix_step_bytes(matrix)) {
        int input_bytes = shape.rows * ROW_BYTES;
        int finished_bytes = shape.stores_directly() ? 0 : shape.rows * TILE_OUTPUTS;
        int scale_bytes = matrix->has_fp8_blocks ? STEP_SCALE_BYTES : 0;
        int others =
            SWIZZLE_BYTES + (matrix_codebook(matrix) != nullptr ? CodebookTable<WARP>::BYTES : 0);
        int room = (MOST_SHARED_BYTES - others) / shape.teams() - SWIZZLE_BYTES - finished_bytes;
        if (shape.is_packed && !shape.has_one_ring()) {
            input_stages = 4;
            weight_stages = (room - input_stages * input_bytes) / weight_bytes;
        } else {
            int inputs_in_step = matrix_step_input_bytes(matrix) / ROW_BYTES;
            weight_stages = room / (inputs_in_step * input_bytes + weight_bytes + scale_bytes);
            if (shape.is_packed) {
                weight_stages = MIN(weight_stages, MOST_PANELS_AHEAD);
            }
            input_stages = inputs_in_step * weight_stages;
        }
        finished = input_stages * input_bytes;
        weights = finished + finished_bytes;
        scales = weights + weight_stages * weight_bytes;
        barriers = scales + weight_stages * scale_bytes;
        team_bytes = ROUND_UP(barriers + Ring::bytes(input_stages + weight_stages), SWIZZLE_BYTES);
        bytes = shape.teams() * team_bytes + others;
    }
};

struct HopperGemmJob {
    CUtensorMap weight_map; // Unless they are packed.
    CUtensorMap input_map;
    CUtensorMap output_maps[MATRIX_MOST_SEGMENTS]; // Unless the sums are stored directly.
    GemmJob gemm;
    SharedLayout layout;
    // Clock cycles between the loads that first fill a team's stages. Sent all at once, they would
    // only queue, and the loads of the kernel that still runs would queue behind them.
    uint32_t pace;
    bool knows_tiles; // A grouped GEMM's were complete before it started.
};

// The rings of a team, from one thread's place in them.
template <bool IS_PACKED, int ROWS>
struct Stages {
    static constexpr BlockShape SHAPE = {IS_PACKED, ROWS};
    static constexpr int CLUSTER = SHAPE.cluster();
    static constexpr int TEAMS = SHAPE.teams();
    static constexpr bool HAS_ONE_RING = SHAPE.has_one_ring();
    const SharedLayout &layout;
    int team;
    uint32_t memory;
    Ring input;
    Ring weights;

    __device__ Stages(const SharedLayout &shared, int own_team) : layout(shared), team(own_team) {
        memory = aligned_shared_memory() + team * layout.team_bytes;
        input = {memory + layout.barriers, layout.input_stages};
        weights = {input.barriers + Ring::bytes(input.stages), layout.weight_stages};
    }
    template <bool IS_GROUPED, typename Work>
    __device__ __forceinline__ void for_each_tile(const GemmJob &job, Work work) const {
        job.for_each_tile<ROWS, CLUSTER, TEAMS, IS_GROUPED>(team, work);
    }
    __device__ CodebookTable<WARP> codebook() const {
        return {aligned_shared_memory() + TEAMS * layout.team_bytes};
    }
    // With one ring, a stage holds both halves of a panel's input.
    __device__ uint32_t input_address(int half = 0) const {
        return memory + (HAS_ONE_RING ? 2 * weights.stage + half : input.stage) * ROWS * ROW_BYTES;
    }
    __device__ uint32_t weight_address() const {
        return memory + layout.weights + weights.stage * layout.weight_bytes;
    }
    __device__ uint32_t scale_address(int stage) const {
        return memory + layout.scales + stage * STEP_SCALE_BYTES;
    }
    // Each consumer warp calls this, with a stage's `empty` barrier, once it is done with it.
    __device__ static void release_input(Mbarrier empty) {
        if constexpr (CLUSTER == 1) {
            empty.arrive_for_warp();
        } else if (threadIdx.x % WARP < CLUSTER) {
            empty.arrive_in(threadIdx.x % WARP);
        }
    }
};

#define TMA_LOAD "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

// A run of bytes, which `full` must expect.
__device__ inline void load_bulk(uint32_t target, const void *source, int bytes, Mbarrier full,
                                 uint64_t policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(target),
                 "l"(source), "r"(bytes), "r"(full.address), "l"(policy)
                 : "memory");
}

template <typename Weights, int ROWS>
using StagesOf = Stages<Weights::IS_PACKED, ROWS>;

template <typename Weights, int ROWS>
__device__ void load_weights(const HopperGemmJob &job, StagesOf<Weights, ROWS> stages) {
    uint64_t policy = read_once_policy();
    if (Weights::IS_GROUPED ? ROWS == TILE_MOST_GROUPED_ROWS : job.gemm.row_tiles > 1) {
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    }
    uint32_t start = clock();
    uint32_t due = 0;
    stages.template for_each_tile<Weights::IS_GROUPED>(job.gemm, [&](GemmTile tile) {
        for (int step = tile.first_step; step < tile.end_step; step++) {
            if (due < stages.weights.stages * job.pace) {
                while (uint32_t(clock()) - start < due) {
                    __nanosleep(PACE_NANOSECONDS);
                }
                due += job.pace;
            }
            stages.weights.await_empty();
            Weights::load(job, tile, step, stages, policy);
            stages.weights.advance();
        }
    });
}

// Each block of a pair loads half of the rows, into both.
template <typename Weights, int ROWS>
__device__ void load_input(const HopperGemmJob &job, StagesOf<Weights, ROWS> stages) {
    constexpr int BOXES = stages.HAS_ONE_RING ? 2 : 1;
    Ring &ring = stages.HAS_ONE_RING ? stages.weights : stages.input;
    int skipped = blockIdx.x % stages.CLUSTER * ROWS / 2;
    prefetch_tma_descriptor(job.input_map);
    stages.template for_each_tile<Weights::IS_GROUPED>(job.gemm, [&](GemmTile tile) {
        int input = tile.first_step * Weights::STEP_INPUTS;
        pdl_wait();
        for (; input < tile.end_step * Weights::STEP_INPUTS; ring.advance()) {
            ring.await_empty();
            ring.full().arrive_expecting(BOXES * ROWS * ROW_BYTES);
            for (int box = 0; box < BOXES; box++, input += TILE_INPUTS) {
#define LOAD_INPUT(option, mask)                                                                   \
    asm volatile(TMA_LOAD option " [%0], [%1, {%2, %3}], [%4]" mask                                \
                                 ";" ::"r"(stages.input_address(box) + skipped * ROW_BYTES),       \
                 "l"(&job.input_map), "r"(input), "r"(tile.first_row + skipped),                   \
                 "r"(ring.full().address)                                                          \
                 : "memory")
                if constexpr (stages.CLUSTER == 1) {
                    LOAD_INPUT("", "");
                } else {
                    LOAD_INPUT(".multicast::cluster", ", 3");
                }
            }
        }
    });
}

// Has TMA store a warpgroup's sums, while the next tile is already being multiplied.
// There is room for all the gated outputs at once, or half of the plain ones.
template <Format FORMAT, int ROWS>
struct SumStore {
    const CUtensorMap &map;
    uint32_t finished;
    int consumer;
    int barrier;

    // Transposes a pair from each lane into a 16-byte chunk of eight finished rows.
    __device__ void put(int first_row, int row_bytes, int chunk, float low, float high) const {
        int offset = (first_row + threadIdx.x % 8) * row_bytes + chunk * 16;
        offset ^= offset / 128 % (row_bytes / 16) * 16;
        asm volatile(
            "stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(finished + offset),
            "r"(pack_pair(FORMAT, low, high))
            : "memory");
    }

    template <typename Fill>
    __device__ void store(int column, int row, int split, Fill fill) const {
        bool is_leader = threadIdx.x % WARPGROUP == 0;
        if (is_leader) {
            asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
        }
        named_barrier_wait(barrier, WARPGROUP);
        fill(int(threadIdx.x % WARPGROUP / WARP));
        fence_shared_memory();
        named_barrier_wait(barrier, WARPGROUP);
        if (is_leader) {
            asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group "
                         "[%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;" ::"l"(&map),
                         "r"(column), "r"(row), "r"(split), "r"(finished)
                         : "memory");
        }
    }

    __device__ void store_plain(const GemmTile &tile, const Sums<ROWS> &sums) const {
#pragma unroll
        for (int first = 0; first < ROWS; first += ROWS / 2) {
            int column = tile.first_output + consumer * CONSUMER_OUTPUTS;
            store(column, tile.first_row + first, tile.split, [&](int warp) {
#pragma unroll
                for (int row = 0; row < ROWS / 2; row += 8) {
                    const float *four = &sums[(first + row) / 2];
                    put(row, 2 * CONSUMER_OUTPUTS, 2 * warp, four[0], four[1]);
                    put(row, 2 * CONSUMER_OUTPUTS, 2 * warp + 1, four[2], four[3]);
                }
            });
        }
    }

    template <typename Curve>
    __device__ void store_glu(const GemmTile &tile, const Sums<ROWS> &sums, Curve glu) const {
        int column = (tile.first_output + consumer * CONSUMER_OUTPUTS) / 2;
        store(column, tile.first_row, 0, [&](int warp) {
#pragma unroll
            for (int row = 0; row < ROWS; row += 8) {
                const float *four = &sums[row / 2];
                put(row, CONSUMER_OUTPUTS, warp, glu(four[0], four[2]), glu(four[1], four[3]));
            }
        });
    }
};

// A kind of `Weights` may overload this, to do more to the sums.
template <int ROWS, typename Weights>
__device__ void finish_sums(Weights, Sums<ROWS> &) {
}

// A call between here and the products would take the sums out of registers, so all is inlined.
template <typename Weights, Format FORMAT, int ROWS>
__device__ __forceinline__ void consume(const HopperGemmJob &job, StagesOf<Weights, ROWS> stages,
                                        int consumer) {
    const GemmJob &gemm = job.gemm;
    uint32_t finished = stages.memory + job.layout.finished + consumer * ROWS * CONSUMER_OUTPUTS;
    int barrier = FIRST_STORE_BARRIER + stages.team * CONSUMERS + consumer;
    stages.template for_each_tile<Weights::IS_GROUPED>(
        gemm, [&](GemmTile tile) __attribute__((always_inline)) {
            Sums<ROWS> sums = {};
            pin(sums);
            Weights::template accumulate<FORMAT, ROWS>(gemm, tile, consumer, stages, sums);
            add_bias<ROWS>(gemm, tile, sums);
            finish_sums<ROWS>(Weights{}, sums);
            SumStore<FORMAT, ROWS> store = {job.output_maps[tile.segment], finished, consumer,
                                            barrier};
            if (gemm.kind == GEMM_LOGITS) {
                store_logits<ROWS>(gemm, tile, sums);
            } else if constexpr (BlockShape{Weights::IS_PACKED, ROWS}.stores_directly()) {
                store_activations<FORMAT, ROWS>(gemm, tile, sums);
            } else if (gemm.kind == GEMM_PLAIN) {
                store.store_plain(tile, sums);
            } else if (gemm.is_swiglu) { // The tensor cores wait for this, so it is kept short.
                store.store_glu(tile, sums, [](float gate, float up) { return swiglu(gate, up); });
            } else {
                store.store_glu(tile, sums, gemm.glu);
            }
        });
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

template <int CLUSTER>
__device__ void synchronize_cluster() {
    if constexpr (CLUSTER == 1) {
        __syncthreads();
    } else {
        asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    }
}

template <typename Weights, Format FORMAT, int ROWS>
__global__ void __launch_bounds__(BlockShape{Weights::IS_PACKED, ROWS}.threads(), 1)
    gemm_hopper(const __grid_constant__ HopperGemmJob job) {
    constexpr BlockShape SHAPE = {Weights::IS_PACKED, ROWS};
    constexpr int CLUSTER = SHAPE.cluster();
    constexpr int TEAMS = SHAPE.teams();
    bool awaits_tiles = Weights::IS_GROUPED && !job.knows_tiles;
    if (!awaits_tiles) {
        pdl_launch_dependents();
    }
    int warp = uniform_warp_index();
    int loader = warp - TEAMS * CONSUMER_WARPS; // Each team's for weights, and then its for input.
    bool is_loading = loader >= 0 && loader < 2 * TEAMS && threadIdx.x % WARP == 0;
    StagesOf<Weights, ROWS> stages(job.layout, loader < 0 ? warp / CONSUMER_WARPS : loader / 2);
    if (is_loading && loader % 2 == 0) {
        stages.weights.initialize(SHAPE.has_one_ring() ? 2 : 1, CONSUMER_WARPS);
    } else if (is_loading && !SHAPE.has_one_ring()) {
        stages.input.initialize(1, CONSUMER_WARPS * CLUSTER);
    } else if (threadIdx.x == 0) {
        if (!Weights::IS_PACKED) {
            prefetch_tma_descriptor(job.weight_map);
        }
        if (job.gemm.kind != GEMM_LOGITS && !SHAPE.stores_directly()) {
            prefetch_tma_descriptor(job.output_maps[0]);
        }
    }
    if constexpr (Weights::IS_PACKED) {
        stages.codebook().fill(FORMAT, job.gemm.matrix);
    }
    __syncthreads();
    if constexpr (CLUSTER > 1) {
        synchronize_cluster<CLUSTER>();
    }
    if (awaits_tiles) {
        pdl_wait();
        pdl_launch_dependents(); // Only now, so that the next kernel may read them at once.
    }
    if (loader < 0) {
        if constexpr (SHAPE.moves_registers()) {
            take_registers();
        }
        consume<Weights, FORMAT, ROWS>(job, stages, warp / (WARPGROUP / WARP) % CONSUMERS);
    } else {
        if constexpr (SHAPE.moves_registers()) {
            give_up_registers();
        }
        if (is_loading && loader % 2 == 0) {
            load_weights<Weights, ROWS>(job, stages);
        } else if (is_loading) {
            load_input<Weights, ROWS>(job, stages);
        }
    }
    // A block must outlive its partner's last arrival at its barriers.
    __syncwarp();
    synchronize_cluster<CLUSTER>();
}

using HopperKernel = void (*)(HopperGemmJob);

// For tiles of `rows`, if that is one of ROWS.
template <typename Weights, int... ROWS>
HopperKernel choose_among(Format format, int rows) {
    HopperKernel kernel = nullptr;
    auto consider = [&](int size, HopperKernel bfloat, HopperKernel half) {
        kernel = size != rows ? kernel : format == FORMAT_BF16 ? bfloat : half;
    };
    (consider(ROWS, gemm_hopper<Weights, FORMAT_BF16, ROWS>,
              gemm_hopper<Weights, FORMAT_F16, ROWS>),
     ...);
    return kernel;
}

#define AND_ROWS(rows) , rows

// In quantized_gemm_hopper.cu and lone_gemm_hopper.cu.
HopperKernel choose_packed_kernel(const Gemm *gemm, Format format, int rows);
HopperKernel choose_lone_kernel(const Gemm *gemm, Format format, int rows);
