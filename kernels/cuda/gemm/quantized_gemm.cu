// GEMM with quantised weights, plain or grouped, on any supported GPU. A block dequantizes one
// panel in registers and multiplies it by MMA while the next ones load.
//
// Shapes: input [rows][inputs] x weights [outputs][inputs] -> [splits][rows][outputs]
#include "kernels/cuda/gemm/panel_product.cuh"
#include "kernels/cuda/gemm/stage_stream.cuh"

namespace {

template <int ROWS>
using InputTile = SharedTile<ROWS, PANEL_INPUTS>;

// Of sixteen outputs, in a warp. With two, each load of the input serves twice, which many rows
// need to keep the tensor cores busy.
__host__ __device__ constexpr int warp_strips(int rows) {
    return rows >= 64 ? 2 : 1;
}

// A stage has the input, and then the panel.
template <int ROWS>
struct PanelLoader {
    static constexpr int THREADS = TILE_THREADS / warp_strips(ROWS);
    static constexpr int CHUNKS = PANEL_INPUTS / 8;
    const GemmJob &job;
    int first_row;
    int bytes;
    const char *panel; // This thread's part of the next.

    __device__ void operator()(int step, uint32_t stage) {
        size_t width = job.matrix.inputs / 8;
        auto input = static_cast<const uint4 *>(job.input) + first_row * width;
        copy_rows<ROWS, CHUNKS, THREADS>(stage, input + step * CHUNKS, width, job.rows - first_row,
                                         width - step * CHUNKS);
        uint32_t target = stage + InputTile<ROWS>::BYTES + 16 * threadIdx.x;
#pragma unroll 1
        for (int at = 0; at + 16 * threadIdx.x < bytes; at += 16 * THREADS) {
            cp_async(target + at, panel + at);
        }
        panel += bytes;
    }
};

template <int ROWS>
using PanelStream = StageStream<PanelLoader<ROWS>>;

template <int ROWS>
__device__ const void *panel_in(uint32_t stage) {
    return __cvta_shared_to_generic(stage + InputTile<ROWS>::BYTES);
}

template <Format FORMAT, typename Kind, int ROWS, int STRIPS>
__device__ __forceinline__ void multiply(const GemmJob &, const Packing &packing,
                                         CodebookTable<1> codebook, PanelStream<ROWS> &stream,
                                         Sums<ROWS> (&sums)[STRIPS]) {
    using Strip = Dequantizer<FORMAT, Kind, 1>;
    Strip strips[] = {Strip(packing, codebook, threadIdx.x),
                      Strip(packing, codebook, threadIdx.x + TILE_THREADS / 2)};
    int lane = threadIdx.x % WARP;
    stream.for_each([&](uint32_t stage) {
        InputTile<ROWS> input = {stage};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t weights[STRIPS][4][4];
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                if (half == 0) {
                    strips[strip].begin(panel_in<ROWS>(stage));
                }
                strips[strip].dequantize(half, weights[strip]);
            }
#pragma unroll
            for (int i = 0; i < 4 * ROWS / 16; i++) {
                int depth = i / (ROWS / 16);
                int row = i % (ROWS / 16) * 16;
                uint4 right = ldmatrix<false>(
                    input.address(lane / 16 * 8 + lane % 8, 2 * depth + lane / 8 % 2) + row * 128 +
                    half * input.PANEL_BYTES);
#pragma unroll
                for (int strip = 0; strip < STRIPS; strip++) {
                    float *own = &sums[strip][row / 2];
                    mma_m16n8k16<FORMAT>(own, weights[strip][depth], right.x, right.y);
                    mma_m16n8k16<FORMAT>(own + 4, weights[strip][depth], right.z, right.w);
                }
            }
        }
    });
}

template <Format FORMAT, typename Kind>
__device__ __forceinline__ void multiply(const GemmJob &job, const Packing &packing,
                                         CodebookTable<1> codebook, PanelStream<FEW_ROWS> &stream,
                                         Sums<FEW_ROWS> (&sums)[1]) {
    Dequantizer<FORMAT, Kind, 1> dequantizer(packing, codebook, threadIdx.x);
    with_product(job.has_one_row, dequantizer, sums[0], [&](auto &product) {
        stream.for_each(
            [&](uint32_t stage) { product.add(panel_in<FEW_ROWS>(stage), {stage}, sums[0]); });
    });
}

template <Format FORMAT, int ROWS, bool IS_LONE>
__global__ void __launch_bounds__(TILE_THREADS / warp_strips(ROWS),
                                  ROWS < 64 ? STREAM_MOST_BLOCKS : 2)
    quantized_gemm(const __grid_constant__ StreamedJob streamed) {
    constexpr int STRIPS = warp_strips(ROWS);
    const GemmJob &job = streamed.gemm;
    pdl_wait();
    job.for_each_tile<ROWS, 1, 1, true>(0, [&](GemmTile tile) {
        const Packing &packing = job.segment(tile).packing;
        PanelStream<ROWS> stream(
            streamed, tile,
            {job, tile.first_row, packing.bytes, job.first_panel(tile) + 16 * threadIdx.x});
        CodebookTable<1> codebook = make_small_codebook(FORMAT, job.matrix);
        Sums<ROWS> sums[STRIPS] = {};
        with_code_kind<IS_LONE>(
            packing, [&](auto kind) __attribute__((always_inline)) {
                multiply<FORMAT, decltype(kind)>(job, packing, codebook, stream, sums);
            });
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++, tile.first_output += TILE_OUTPUTS / STRIPS) {
            finish_tile<FORMAT, ROWS>(job, tile, sums[strip]);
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

void launch_quantized_gemm(Gpu *gpu, const Gemm *gemm, GemmTiling tiling) {
    bool is_lone = packing_is_lone(&gemm->matrix->segments[0].packing);
    auto kernel = gpu->base.activation_format == FORMAT_BF16
                      ? choose_kernel<FORMAT_BF16>(tiling.rows, is_lone)
                      : choose_kernel<FORMAT_F16>(tiling.rows, is_lone);
    launch_streamed(gpu, kernel, GemmJob(gemm, tiling, 1), TILE_THREADS / warp_strips(tiling.rows),
                    tiling.rows * InputTile<1>::BYTES + matrix_step_bytes(gemm->matrix));
}
