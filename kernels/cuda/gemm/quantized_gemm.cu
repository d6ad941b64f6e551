// GEMM with quantised weights, plain or grouped, on any supported GPU. A block dequantizes one
// panel in registers and multiplies it by MMA while the next one loads, and several blocks share a
// multiprocessor.
//
// Shapes: input [rows][inputs] x weights [outputs][inputs] -> [splits][rows][outputs]
#include "kernels/cuda/arch/mma.cuh"
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/quant/dequantize.cuh"

namespace {

constexpr int STAGES = 2;

template <int ROWS>
using InputTile = SharedTile<ROWS, PANEL_INPUTS>;

template <int ROWS>
__device__ void load_step(const GemmJob &job, const GemmTile &tile, int step, uint32_t stage) {
    constexpr int CHUNKS = PANEL_INPUTS / 8;
    for (int index = threadIdx.x; index < ROWS * CHUNKS; index += TILE_THREADS) {
        int row = tile.first_row + index / CHUNKS;
        int input = step * PANEL_INPUTS + index % CHUNKS * 8;
        cp_async(InputTile<ROWS>{stage}.address(index / CHUNKS, index % CHUNKS),
                 static_cast<const uint16_t *>(job.input) + size_t(row) * job.matrix.inputs + input,
                 row < job.rows && input < job.matrix.inputs);
    }
    int bytes = job.segment(tile).packing.bytes;
    const char *panel = job.first_panel(tile) + size_t(step - tile.first_step) * bytes;
    for (int offset = 16 * threadIdx.x; offset < bytes; offset += 16 * TILE_THREADS) {
        cp_async(stage + InputTile<ROWS>::BYTES + offset, panel + offset);
    }
    cp_async_commit();
}

template <Format FORMAT, int ROWS, typename Kind>
__device__ void multiply_panel(const Packing &packing, CodebookTable<1> codebook, const char *stage,
                               Sums<ROWS> &sums) {
    Dequantizer<FORMAT, Kind, 1> dequantizer(packing, codebook, threadIdx.x);
    dequantizer.begin(stage + InputTile<ROWS>::BYTES);
    InputTile<ROWS> input = {shared_address(stage)};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t weights[4][4];
        dequantizer.dequantize(half, weights);
#pragma unroll
        for (int depth = 0; depth < 4; depth++) {
#pragma unroll
            for (int row = 0; row < ROWS; row += 16) {
                warp_mma<FORMAT, false>(&sums[row / 2], weights[depth], input, row,
                                        64 * half + 16 * depth);
            }
        }
    }
}

template <Format FORMAT, int ROWS, bool IS_LONE>
__global__ void __launch_bounds__(TILE_THREADS)
    quantized_gemm(const __grid_constant__ GemmJob job) {
    extern __shared__ __align__(128) char memory[];
    CodebookTable<1> codebook = make_small_codebook(FORMAT, job.matrix);
    pdl_wait();
    job.for_each_tile<ROWS, 1, 1, true>(0, [&](GemmTile tile) {
        const Packing &packing = job.segment(tile).packing;
        auto stage = [&](int step) {
            return memory + step % STAGES * (InputTile<ROWS>::BYTES + packing.bytes);
        };
        Sums<ROWS> sums = {};
        load_step<ROWS>(job, tile, tile.first_step, shared_address(stage(tile.first_step)));
        for (int step = tile.first_step; step < tile.end_step; step++) {
            cp_async_wait<0>();
            __syncthreads();
            if (step + 1 < tile.end_step) {
                load_step<ROWS>(job, tile, step + 1, shared_address(stage(step + 1)));
            }
            with_code_kind<IS_LONE>(packing, [&](auto kind) {
                multiply_panel<FORMAT, ROWS, decltype(kind)>(packing, codebook, stage(step), sums);
            });
        }
        add_bias<ROWS>(job, tile, sums);
        if (job.kind == GEMM_LOGITS) {
            store_logits<ROWS>(job, tile, sums);
        } else {
            store_activations<FORMAT, ROWS>(job, tile, sums);
        }
    });
}

template <Format FORMAT>
auto choose_kernel(int rows, bool is_lone) {
#define CHOOSE(ROWS)                                                                               \
    rows == ROWS                                                                                   \
        ? (is_lone ? quantized_gemm<FORMAT, ROWS, true> : quantized_gemm<FORMAT, ROWS, false>)     \
        :
    return FOR_EACH_PORTABLE_TILE_ROWS(CHOOSE) nullptr;
}

} // namespace

// A block has one tile.
void launch_quantized_gemm(Gpu *gpu, const Gemm *gemm, GemmTiling tiling) {
    GemmJob job(gemm, tiling, 1);
    int stage_bytes = tiling.rows * InputTile<1>::BYTES + matrix_step_bytes(gemm->matrix);
    bool is_lone = packing_is_lone(&gemm->matrix->segments[0].packing);
    auto kernel = gpu->base.activation_format == FORMAT_BF16
                      ? choose_kernel<FORMAT_BF16>(tiling.rows, is_lone)
                      : choose_kernel<FORMAT_F16>(tiling.rows, is_lone);
    launch(gpu, kernel, {dim3(job.tile_count()), TILE_THREADS, STAGES * stage_bytes}, job);
}
