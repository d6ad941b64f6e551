// GEMM in FP8, plain or grouped, by the warp-wide MMA that Ada and later have. The tensor cores
// keep few bits of a sum in FP8, so each step's is added to the rest in float32, under its scale.
// To ldmatrix, two numbers in FP8 are one of 16 bits.
//
// Shapes: input [rows][inputs] x weights [outputs][inputs] -> [splits][rows][outputs]
// Source: DeepSeek-V3 (DeepSeek-AI, 2024, arXiv:2412.19437), section 3.3.
#include "kernels/cuda/gemm/stage_stream.cuh"

namespace {

constexpr int CHUNKS = TILE_ROW_BYTES / 16;
constexpr int SCALE_BYTES = 128; // Room for a step's, that keeps the next stage aligned.
using WeightTile = SharedTile<TILE_OUTPUTS, TILE_INPUTS>;

// sums[16 x 8] += left[16 x 32] * right[32 x 8]
__device__ void mma_m16n8k32(float (&sums)[4], uint4 left, uint32_t first, uint32_t second) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(first), "r"(second));
}

// A stage has the weights, their scales and the input.
template <int ROWS>
__device__ void load_step(const GemmJob &job, const GemmTile &tile, int step, uint32_t stage) {
    const GpuMatrix &matrix = job.matrix;
    size_t width = matrix.inputs / 16;
    size_t output = size_t(tile.member) * matrix.outputs + tile.first_output;
    auto weights = static_cast<const uint4 *>(matrix.segments[0].weights) + output * width;
    auto input = static_cast<const uint4 *>(job.input) + tile.first_row * width;
    int first = step * CHUNKS;
    copy_rows<TILE_OUTPUTS, CHUNKS, TILE_THREADS>(
        stage, weights + first, width, matrix.outputs - tile.first_output, width - first);
    copy_rows<ROWS, CHUNKS, TILE_THREADS>(stage + WeightTile::BYTES + SCALE_BYTES, input + first,
                                          width, job.rows - tile.first_row, width - first);
    if (matrix.has_fp8_blocks && threadIdx.x < TILE_SCALES / 4) {
        cp_async(stage + WeightTile::BYTES + 16 * threadIdx.x,
                 job.step_scales(tile, step) + 4 * threadIdx.x);
    }
}

template <int ROWS>
__device__ void multiply_step(const GemmJob &job, uint32_t stage, Sums<ROWS> &sums) {
    int lane = threadIdx.x % WARP;
    int warp = threadIdx.x / WARP;
    auto scales = static_cast<const float2 *>(__cvta_shared_to_generic(stage + WeightTile::BYTES));
    float2 sides = job.matrix.has_fp8_blocks ? scales[warp] : float2{1, 1};
    uint4 weights[CHUNKS / 2];
#pragma unroll
    for (int depth = 0; depth < CHUNKS / 2; depth++) {
        weights[depth] = ldmatrix<false>(
            WeightTile{stage}.address(16 * warp + lane % 16, 2 * depth + lane / 16));
    }
    SharedTile<ROWS, TILE_INPUTS> input = {stage + WeightTile::BYTES + SCALE_BYTES};
#pragma unroll
    for (int row = 0; row < ROWS; row += 8) {
        float part[4] = {};
#pragma unroll
        for (int depth = 0; depth < CHUNKS / 2; depth += 2) {
            uint4 right =
                ldmatrix<false>(input.from_row(row).address(lane % 8, 2 * depth + lane / 8));
            mma_m16n8k32(part, weights[depth], right.x, right.y);
            mma_m16n8k32(part, weights[depth + 1], right.z, right.w);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            sums[row / 2 + i] = fmaf(part[i], i < 2 ? sides.x : sides.y, sums[row / 2 + i]);
        }
    }
}

template <Format FORMAT, int ROWS>
__global__ void __launch_bounds__(TILE_THREADS)
    fp8_gemm(const __grid_constant__ StreamedJob streamed) {
    const GemmJob &job = streamed.gemm;
    pdl_wait();
    job.for_each_tile<ROWS, 1, 1, true>(0, [&](GemmTile tile) {
        StageStream stream(streamed, tile, [&](int step, uint32_t stage) {
            load_step<ROWS>(job, tile, step, stage);
        });
        Sums<ROWS> sums = {};
        stream.for_each([&](uint32_t stage) { multiply_step<ROWS>(job, stage, sums); });
        for_each_sum<ROWS>(job, tile, [&](int i, int row, int output) {
            float own = job.matrix.has_fp8_blocks ? 1 : job.matrix.fp8_scales[output];
            sums[i] = __fmul_rn(sums[i], own * job.input_scales[row]);
        });
        finish_tile<FORMAT, ROWS>(job, tile, sums);
    });
}

template <Format FORMAT>
auto choose_kernel(int rows) {
#define CHOOSE(ROWS) rows == ROWS ? fp8_gemm<FORMAT, ROWS>:
    return FOR_EACH_ADA_TILE_ROWS(CHOOSE) nullptr;
}

} // namespace

void launch_fp8_gemm_ada(Gpu *gpu, const Gemm *gemm, GemmTiling tiling) {
    auto kernel = gpu->base.activation_format == FORMAT_BF16
                      ? choose_kernel<FORMAT_BF16>(tiling.rows)
                      : choose_kernel<FORMAT_F16>(tiling.rows);
    launch_streamed(gpu, kernel, GemmJob(gemm, tiling, 1), TILE_THREADS,
                    WeightTile::BYTES + SCALE_BYTES + tiling.rows * TILE_ROW_BYTES);
}
