// Hopper's GEMM for 16-bit and FP8 weights, which WGMMA reads from shared memory, and the launch of
// every kind. To TMA, two numbers in FP8 are one of 16 bits.
//
// Shapes: input [rows][inputs] x weights [outputs][inputs] -> [splits][rows][outputs]
#include "kernels/cuda/gemm/gemm_hopper.cuh"

namespace {

constexpr int MOST_PACED_ROWS = 64;
// Bytes in a clock cycle, as measured on an H100 and an H200: the fastest pace that pays, and the
// bandwidth above which weights stream best in runs of 128 bytes, and not 256.
constexpr double MOST_PACE = 1700;
constexpr double FAST_MEMORY = 2000;

// The scales of the rows of which a thread has sums. Where the registers allow, they are asked for
// as soon as the input is known to be there, since a short tile would otherwise wait for them.
template <int ROWS>
struct RowScales {
    static constexpr bool IS_EARLY = ROWS <= 64;
    const float2 *pairs;
    float2 kept[IS_EARLY ? ROWS / 8 : 1];

    __device__ RowScales(const GemmJob &job, const GemmTile &tile)
        : pairs(reinterpret_cast<const float2 *>(job.input_scales + tile.first_row) +
                threadIdx.x % 4) {
    }
    __device__ void fetch() {
#pragma unroll
        for (int i = 0; IS_EARLY && i < ROWS / 8; i++) {
            kept[i] = __ldcg(pairs + 4 * i);
        }
    }
    // With the scales of the thread's two outputs.
    __device__ void apply(const float (&sides)[2], Sums<ROWS> &sums) const {
#pragma unroll
        for (int first = 0; first < ROWS / 2; first += 4) {
            float2 rows = IS_EARLY ? kept[first / 4] : __ldcg(pairs + first);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                sums[first + i] *= sides[i / 2] * (i % 2 == 0 ? rows.x : rows.y);
            }
        }
    }
};

__device__ int own_output(const GemmJob &job, const GemmTile &tile, int side) {
    return min(tile.first_output + packing_output(tile_thread(), side), job.matrix.outputs - 1);
}

__device__ void fetch_sides(const GemmJob &job, const GemmTile &tile, float (&scales)[2]) {
    scales[0] = job.matrix.fp8_scales[own_output(job, tile, 0)];
    scales[1] = job.matrix.fp8_scales[own_output(job, tile, 1)];
}

template <bool IS_FP8, bool GROUPED = false>
struct DenseWeights {
    static constexpr int STEP_INPUTS = TILE_INPUTS;
    static constexpr bool IS_PACKED = false;
    static constexpr bool IS_GROUPED = GROUPED;

    template <int ROWS>
    __device__ static void load(const HopperGemmJob &job, const GemmTile &tile, int step,
                                const Stages<false, ROWS> &stages, uint64_t policy,
                                int more_bytes = 0) {
        Mbarrier full = stages.weights.full();
        full.arrive_expecting(TILE_OUTPUTS * ROW_BYTES + more_bytes);
        asm volatile(TMA_LOAD ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(
                         stages.weight_address()),
                     "l"(&job.weight_map), "r"(step * TILE_INPUTS),
                     "r"(tile.member * job.gemm.matrix.outputs + tile.first_output),
                     "r"(full.address), "l"(policy)
                     : "memory");
    }

    template <Format FORMAT, int ROWS>
    __device__ static void start_step(int consumer, Stages<false, ROWS> &stages, Sums<ROWS> &sums,
                                      bool adds = true) {
        uint64_t weights =
            wgmma_descriptor(stages.weight_address() + consumer * CONSUMER_OUTPUTS * ROW_BYTES);
        uint64_t input = wgmma_descriptor(stages.input_address());
        stages.weights.await_full();
        stages.input.await_full();
        wgmma_fence();
#pragma unroll
        for (int depth = 0; depth < TILE_INPUTS / 16; depth++) {
            wgmma<IS_FP8 ? FORMAT_FP8 : FORMAT>(sums, weights + 2 * depth, input + 2 * depth,
                                                adds || depth > 0);
        }
        wgmma_commit();
    }

    template <Format FORMAT, int ROWS>
    __device__ static void accumulate(const GemmJob &job, const GemmTile &tile, int consumer,
                                      Stages<false, ROWS> &stages, Sums<ROWS> &sums) {
        Mbarrier weights_in_use = {};
        Mbarrier input_in_use = {};
        RowScales<ROWS> row_scales(job, tile);
        float sides[2] = {};
        __builtin_assume(tile.first_step < tile.end_step);
        for (int step = tile.first_step; step < tile.end_step; step++) {
            start_step<FORMAT>(consumer, stages, sums);
            if (IS_FP8 && RowScales<ROWS>::IS_EARLY && step == tile.first_step) {
                row_scales.fetch();
                fetch_sides(job, tile, sides);
            }
            wgmma_wait<1>();
            if (step > tile.first_step) {
                weights_in_use.arrive_for_warp();
                stages.release_input(input_in_use);
            }
            weights_in_use = stages.weights.empty();
            input_in_use = stages.input.empty();
            stages.weights.advance();
            stages.input.advance();
        }
        wgmma_wait<0>();
        pin(sums);
        weights_in_use.arrive_for_warp();
        stages.release_input(input_in_use);
        if constexpr (IS_FP8) {
            if constexpr (!RowScales<ROWS>::IS_EARLY) {
                fetch_sides(job, tile, sides);
            }
            row_scales.apply(sides, sums);
        }
    }
};

// FP8 with a scale for each step, which travels in the step's stage.
template <bool GROUPED>
struct Fp8BlockWeights : DenseWeights<true, GROUPED> {
    static constexpr int FEWEST = TILE_FEWEST_DENSE_ROWS;
    static constexpr int STEPS_AT_ONCE = 4;

    template <int ROWS>
    __device__ static void load(const HopperGemmJob &job, const GemmTile &tile, int step,
                                const Stages<false, ROWS> &stages, uint64_t policy) {
        DenseWeights<true, GROUPED>::load(job, tile, step, stages, policy, STEP_SCALE_BYTES);
        load_bulk(stages.scale_address(stages.weights.stage), job.gemm.step_scales(tile, step),
                  STEP_SCALE_BYTES, stages.weights.full(), policy);
    }

    // Of the thread's two outputs, in a stage that is full.
    template <int ROWS>
    __device__ static float2 scales_in(const Stages<false, ROWS> &stages, int stage) {
        void *pairs = __cvta_shared_to_generic(stages.scale_address(stage));
        return static_cast<const float2 *>(pairs)[tile_thread() / WARP];
    }

    // The sums are kept in units of the step's scale, so they need no second set of registers.
    // While one warpgroup converts its sums, the other has the tensor cores.
    template <Format FORMAT, int ROWS>
    __device__ __forceinline__ static void
    accumulate_many(const GemmJob &job, const GemmTile &tile, int consumer,
                    Stages<false, ROWS> &stages, Sums<ROWS> &sums) {
        RowScales<ROWS> row_scales(job, tile);
        stages.weights.await_full();
        float2 units = scales_in(stages, stages.weights.stage);
#pragma unroll 1
        for (int step = tile.first_step;; step++) {
            Fp8BlockWeights::template start_step<FORMAT>(consumer, stages, sums);
            if (step == tile.first_step) {
                row_scales.fetch();
            }
            Mbarrier in_use = stages.weights.empty();
            stages.weights.advance();
            float2 before = units;
            if (step + 1 < tile.end_step) {
                stages.weights.await_full();
                units = scales_in(stages, stages.weights.stage);
            }
            float ratios[] = {__fdividef(before.x, units.x), __fdividef(before.y, units.y)};
            wgmma_wait<0>();
            pin(sums);
            in_use.arrive_for_warp();
            stages.release_input(stages.input.empty());
            stages.input.advance();
            if (step + 1 == tile.end_step) {
                break;
            }
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++) {
                sums[i] *= ratios[i / 2 % 2];
            }
            pin(sums);
        }
        row_scales.apply({units.x, units.y}, sums);
    }

    // Each step has sums of its own, so none waits for the one before.
    template <Format FORMAT, int STEPS>
    __device__ __forceinline__ static void add_steps(int consumer, Stages<false, FEWEST> &stages,
                                                     RowScales<FEWEST> &row_scales, bool is_first,
                                                     Sums<FEWEST> &sums) {
        Sums<FEWEST> parts[STEPS];
        float2 scales[STEPS];
        Mbarrier in_use[STEPS][2];
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            Fp8BlockWeights::template start_step<FORMAT>(consumer, stages, parts[i], false);
            if (i == 0 && is_first) {
                row_scales.fetch();
            }
            scales[i] = scales_in(stages, stages.weights.stage);
            in_use[i][0] = stages.weights.empty();
            in_use[i][1] = stages.input.empty();
            stages.weights.advance();
            stages.input.advance();
        }
        wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            pin(parts[i]);
#pragma unroll
            for (int j = 0; j < FEWEST / 2; j++) {
                sums[j] += parts[i][j] * (j / 2 % 2 == 0 ? scales[i].x : scales[i].y);
            }
            in_use[i][0].arrive_for_warp();
            stages.release_input(in_use[i][1]);
        }
    }

    // The fewest rows have registers to spare, and are bound by each step's delay. Their sums come
    // in another order than the other tiles' do.
    template <Format FORMAT>
    __device__ __forceinline__ static void
    accumulate_few(const GemmJob &job, const GemmTile &tile, int consumer,
                   Stages<false, FEWEST> &stages, Sums<FEWEST> &sums) {
        RowScales<FEWEST> row_scales(job, tile);
        int step = tile.first_step;
#pragma unroll 1
        for (; (tile.end_step - step) % STEPS_AT_ONCE != 0; step++) {
            add_steps<FORMAT, 1>(consumer, stages, row_scales, step == tile.first_step, sums);
        }
#pragma unroll 1
        for (; step < tile.end_step; step += STEPS_AT_ONCE) {
            add_steps<FORMAT, STEPS_AT_ONCE>(consumer, stages, row_scales, step == tile.first_step,
                                             sums);
        }
        row_scales.apply({1, 1}, sums);
    }

    template <Format FORMAT, int ROWS>
    __device__ static void accumulate(const GemmJob &job, const GemmTile &tile, int consumer,
                                      Stages<false, ROWS> &stages, Sums<ROWS> &sums) {
        if constexpr (ROWS == FEWEST) {
            accumulate_few<FORMAT>(job, tile, consumer, stages, sums);
        } else {
            accumulate_many<FORMAT>(job, tile, consumer, stages, sums);
        }
    }
};

struct GeluWeights : DenseWeights<false> {};

// The tensor cores wait for this, so it has one exponential and no division. GELU is max(x, 0) less
// |x| times the normal distribution's tail, whose logarithm a polynomial gives. It is within 1e-6.
template <int ROWS>
__device__ __forceinline__ void finish_sums(GeluWeights, Sums<ROWS> &sums) {
    constexpr float TERMS[] = {-0.00047689342f, 0.0071126763f, -0.051907718f,
                               -0.45988971f,    -1.1508453f,   -1.0000268f};
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++) {
        float size = fabsf(sums[i]);
        float logarithm = TERMS[0];
#pragma unroll
        for (int term = 1; term < 6; term++) {
            logarithm = fmaf(logarithm, size, TERMS[term]);
        }
        sums[i] = fmaf(-size, fast_exp2(logarithm), fmaxf(sums[i], 0));
    }
}

HopperKernel choose_dense_kernel(const Gemm *gemm, Format format, int rows) {
    if (gemm->applies_gelu) {
        return choose_among<GeluWeights FOR_EACH_GELU_TILE_ROWS(AND_ROWS)>(format, rows);
    }
    if (gemm->matrix->has_fp8_blocks) {
        return gemm->tiles != nullptr
                   ? choose_among<Fp8BlockWeights<true> FOR_EACH_GROUPED_TILE_ROWS(AND_ROWS)>(
                         format, rows)
                   : choose_among<Fp8BlockWeights<false> FOR_EACH_FP8_BLOCK_TILE_ROWS(AND_ROWS)>(
                         format, rows);
    }
    if (gemm->tiles != nullptr) {
        using Weights = DenseWeights<false, true>;
        return choose_among<Weights FOR_EACH_GROUPED_TILE_ROWS(AND_ROWS)>(format, rows);
    }
    if (gemm->matrix->fp8_scales != nullptr) {
        return choose_among<DenseWeights<true> FOR_EACH_TILE_ROWS(AND_ROWS)>(format, rows);
    }
    return choose_among<DenseWeights<false> FOR_EACH_TILE_ROWS(AND_ROWS)>(format, rows);
}

CUtensorMap map_output(Gpu *gpu, const Gemm *gemm, GemmTiling tiling, const Segment &segment) {
    int outputs = gemm->matrix->outputs;
    if (gemm->kind == GEMM_GLU) {
        return make_tma_descriptor(gpu, gemm->output, outputs / 2, {outputs / 2, gemm->rows, 1},
                                   {CONSUMER_OUTPUTS / 2, tiling.rows, 1});
    }
    return make_tma_descriptor(gpu, static_cast<uint16_t *>(gemm->output) + segment.first_output,
                               outputs, {segment.outputs, gemm->rows, tiling.splits},
                               {CONSUMER_OUTPUTS, tiling.rows / 2, 1});
}

} // namespace

void launch_gemm_hopper(Gpu *gpu, const Gemm *gemm, GemmTiling tiling) {
    const GpuMatrix *matrix = gemm->matrix;
    BlockShape shape = {matrix->is_packed, tiling.rows};
    int cluster = shape.cluster();
    bool is_fp8 = matrix->fp8_scales != nullptr;
    int width = is_fp8 ? matrix->inputs / 2 : matrix->inputs;
    HopperGemmJob job = {
        {},
        make_tma_descriptor(gpu, gemm->input, width, {width, gemm->rows, 0},
                            {TILE_INPUTS, tiling.rows / cluster, 0}),
        {},
        GemmJob(gemm, tiling, cluster),
        SharedLayout(shape, matrix),
        0,
        gemm->follows_grouped,
    };
    if (!matrix->is_packed) {
        bool is_fast = gpu->device->bytes_in_a_cycle > FAST_MEMORY;
        job.weight_map = make_tma_descriptor(
            gpu, matrix->segments[0].weights, width, {width, matrix->members * matrix->outputs, 0},
            {TILE_INPUTS, TILE_OUTPUTS, 0},
            is_fast ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    }
    bool stores_directly = gemm->kind == GEMM_LOGITS || shape.stores_directly();
    for (int i = 0; i < matrix->segment_count && !stores_directly; i++) {
        job.output_maps[i] = map_output(gpu, gemm, tiling, matrix->segments[i]);
    }
    // Every cluster gets the same number of tiles, or one fewer. A grouped GEMM's count is not
    // known.
    int tiles = job.gemm.tile_count();
    int most = gpu->device->multiprocessors / cluster;
    int clusters = gemm->tiles != nullptr ? most : DIVIDE_UP(tiles, DIVIDE_UP(tiles, most));
    if (gemm->tiles == nullptr && gemm->rows <= MOST_PACED_ROWS) {
        int teams = MIN(tiles, clusters * shape.teams()) * cluster;
        job.pace = teams * job.layout.weight_bytes / MIN(MOST_PACE, gpu->device->bytes_in_a_cycle);
    }
    auto choose_kernel = !matrix->is_packed                              ? choose_dense_kernel
                         : packing_is_lone(&matrix->segments[0].packing) ? choose_lone_kernel
                                                                         : choose_packed_kernel;
    launch(gpu, choose_kernel(gemm, gpu->base.activation_format, tiling.rows),
           {dim3(clusters * cluster), shape.threads(), job.layout.bytes, cluster}, job);
}
