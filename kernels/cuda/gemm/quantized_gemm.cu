// GEMM with quantised weights, plain or grouped, on any supported GPU. A block dequantizes one
// panel in registers and multiplies it by MMA while the next ones load, and several blocks share a
// multiprocessor.
//
// Shapes: input [rows][inputs] x weights [outputs][inputs] -> [splits][rows][outputs]
#include "kernels/cuda/gemm/panel_product.cuh"

namespace {

constexpr int MOST_STAGES = 4;
constexpr int MOST_BLOCKS = 3;       // That are worth having on a multiprocessor.
constexpr int BLOCK_OVERHEAD = 2048; // Bytes of shared memory: the driver's, and the codebook.

// Of sixteen outputs, in a warp. With two, each load of the input serves twice, which many rows
// need to keep the tensor cores busy.
__host__ __device__ constexpr int warp_strips(int rows) {
    return rows >= 64 ? 2 : 1;
}

struct QuantizedGemmJob {
    GemmJob gemm;
    int stages;
};

// A tile's panels and their inputs, on their way through shared memory.
template <int ROWS>
class PanelStream {
  public:
    using Input = SharedTile<ROWS, PANEL_INPUTS>;

    __device__ PanelStream(const QuantizedGemmJob &job, const GemmTile &tile, uint32_t memory)
        : gemm(job.gemm), stages(job.stages), panel_bytes(gemm.segment(tile).packing.bytes),
          first_stage(memory), end_stage(memory + stages * (Input::BYTES + panel_bytes)),
          loading(memory), current(memory), panel(gemm.first_panel(tile) + 16 * threadIdx.x),
          row(tile.first_row + threadIdx.x / CHUNKS),
          input(tile.first_step * PANEL_INPUTS + threadIdx.x % CHUNKS * 8),
          steps(tile.end_step - tile.first_step), unloaded(steps) {
#pragma unroll 1
        for (int stage = 1; stage < stages; stage++) {
            load();
        }
    }

    // Calls work(panel, input) for each step.
    template <typename Work>
    __device__ __forceinline__ void for_each(Work work) {
#pragma unroll 1
        for (int step = 0; step < steps; step++, advance(current)) {
            static_assert(MOST_STAGES == 4);
            stages == 4   ? cp_async_wait<2>()
            : stages == 3 ? cp_async_wait<1>()
                          : cp_async_wait<0>();
            __syncthreads();
            load();
            work(__cvta_shared_to_generic(current + Input::BYTES), Input{current});
        }
    }

  private:
    static constexpr int THREADS = TILE_THREADS / warp_strips(ROWS);
    static constexpr int CHUNKS = PANEL_INPUTS / 8;

    const GemmJob &gemm;
    int stages;
    int panel_bytes;
    uint32_t first_stage;
    uint32_t end_stage;
    uint32_t loading;
    uint32_t current;
    // What this thread loads next.
    const char *panel;
    int row;
    int input;
    int steps;
    int unloaded;

    __device__ void advance(uint32_t &stage) const {
        stage += Input::BYTES + panel_bytes;
        stage = stage == end_stage ? first_stage : stage;
    }

    __device__ void load() {
        if (unloaded-- > 0) {
            size_t width = gemm.matrix.inputs;
            auto numbers = static_cast<const uint16_t *>(gemm.input) + row * width + input;
            uint32_t target = Input{loading}.address(threadIdx.x / CHUNKS, threadIdx.x % CHUNKS);
#pragma unroll
            for (int i = 0; i < ROWS; i += THREADS / CHUNKS) {
                if (ROWS * CHUNKS >= THREADS || threadIdx.x < ROWS * CHUNKS) {
                    cp_async(target + i * 128, numbers + i * width,
                             row + i < gemm.rows && input < width);
                }
            }
            target = loading + Input::BYTES + 16 * threadIdx.x;
#pragma unroll 1
            for (int at = 0; at + 16 * threadIdx.x < panel_bytes; at += 16 * THREADS) {
                cp_async(target + at, panel + at);
            }
            panel += panel_bytes;
            input += PANEL_INPUTS;
            advance(loading);
        }
        cp_async_commit();
    }
};

template <Format FORMAT, typename Kind, int ROWS, int STRIPS>
__device__ __forceinline__ void multiply(const GemmJob &, const Packing &packing,
                                         CodebookTable<1> codebook, PanelStream<ROWS> &stream,
                                         Sums<ROWS> (&sums)[STRIPS]) {
    using Strip = Dequantizer<FORMAT, Kind, 1>;
    Strip strips[] = {Strip(packing, codebook, threadIdx.x),
                      Strip(packing, codebook, threadIdx.x + TILE_THREADS / 2)};
    int lane = threadIdx.x % WARP;
    stream.for_each([&](const void *panel, auto input) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t weights[STRIPS][4][4];
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                if (half == 0) {
                    strips[strip].begin(panel);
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
            [&](const void *panel, FewRows input) { product.add(panel, input, sums[0]); });
    });
}

template <Format FORMAT, int ROWS, bool IS_LONE>
__global__ void __launch_bounds__(TILE_THREADS / warp_strips(ROWS), MOST_BLOCKS)
    quantized_gemm(const __grid_constant__ QuantizedGemmJob arguments) {
    constexpr int STRIPS = warp_strips(ROWS);
    extern __shared__ __align__(128) char memory[];
    const GemmJob &job = arguments.gemm;
    pdl_wait();
    job.for_each_tile<ROWS, 1, 1, true>(0, [&](GemmTile tile) {
        PanelStream<ROWS> stream(arguments, tile, shared_address(memory));
        CodebookTable<1> codebook = make_small_codebook(FORMAT, job.matrix);
        const Packing &packing = job.segment(tile).packing;
        Sums<ROWS> sums[STRIPS] = {};
        with_code_kind<IS_LONE>(
            packing, [&](auto kind) __attribute__((always_inline)) {
                multiply<FORMAT, decltype(kind)>(job, packing, codebook, stream, sums);
            });
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++, tile.first_output += TILE_OUTPUTS / STRIPS) {
            add_bias<ROWS>(job, tile, sums[strip]);
            if (job.kind == GEMM_LOGITS) {
                store_logits<ROWS>(job, tile, sums[strip]);
            } else {
                store_activations<FORMAT, ROWS>(job, tile, sums[strip]);
            }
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

// A block has one tile, and as many stages as leave room for the blocks beside it.
void launch_quantized_gemm(Gpu *gpu, const Gemm *gemm, GemmTiling tiling) {
    GemmJob job(gemm, tiling, 1);
    int stage_bytes =
        tiling.rows * SharedTile<1, PANEL_INPUTS>::BYTES + matrix_step_bytes(gemm->matrix);
    int blocks = MIN(MOST_BLOCKS, DIVIDE_UP(job.tile_count(), gpu->device->multiprocessors));
    int stages = (gpu->device->shared_bytes / blocks - BLOCK_OVERHEAD) / stage_bytes;
    stages = MAX(2, MIN(MOST_STAGES, stages));
    bool is_lone = packing_is_lone(&gemm->matrix->segments[0].packing);
    auto kernel = gpu->base.activation_format == FORMAT_BF16
                      ? choose_kernel<FORMAT_BF16>(tiling.rows, is_lone)
                      : choose_kernel<FORMAT_F16>(tiling.rows, is_lone);
    launch(gpu, kernel,
           {dim3(job.tile_count()), TILE_THREADS / warp_strips(tiling.rows), stages * stage_bytes},
           {job, stages});
}
