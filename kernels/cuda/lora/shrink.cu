// LoRA's first product, A * input, for the rows of many adapters at once.
//
// A block takes one tile of rows, 16 of its adapter's ranks and one split of the inputs, which its
// warps share out. Both operands go straight from memory to the tensor cores: a sum may take its
// terms in any order, so each lane loads eight neighbouring inputs of both. The first weights are
// on their way while the GEMM before still runs.
//
// Shapes: input [rows][inputs] x A [rank][inputs] -> [splits][rows][rank] float32
// Source: the segmented product of Punica (Chen et al., 2023, arXiv:2310.18547).
#include "kernels/cuda/lora/tile.cuh"

namespace {

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int DECODE_GROUPS = LORA_DECODE_ROWS / GROUP_ROWS;
constexpr int PREFILL_GROUPS = LORA_PREFILL_ROWS / GROUP_ROWS;
constexpr int CHUNK_INPUTS = 32; // Eight for each lane of a quad.
constexpr int CHUNKS = LORA_STEP_INPUTS / WARPS / CHUNK_INPUTS;
// Blocks for one tile and split. A higher rank takes them more turns.
constexpr int MOST_RANK_BLOCKS = 8;

struct ShrinkArguments {
    LoraPass pass;
    const uint16_t *input;
    int inputs;
};

// A lane's part of a step of one row, or zeros if the row is null.
struct StepOfRow {
    uint4 chunks[CHUNKS];

    // The assembler would move a read-only load to after pdl_wait().
    __device__ void load(const uint16_t *row, int step, int inputs) {
        int first = step * LORA_STEP_INPUTS + threadIdx.x / WARP * CHUNKS * CHUNK_INPUTS;
#pragma unroll
        for (int i = 0; i < CHUNKS; i++) {
            int input = first + i * CHUNK_INPUTS + 8 * quad_lane();
            auto source = reinterpret_cast<const uint4 *>(row + input);
            chunks[i] = uint4{};
            if (row != nullptr && input < inputs) {
                chunks[i] = __ldcg(source);
            }
        }
    }
};

template <Format FORMAT>
__device__ void multiply_step(const StepOfRow (&weights)[2], const StepOfRow &input, float *sums) {
#pragma unroll
    for (int i = 0; i < CHUNKS; i++) {
        uint4 low = weights[0].chunks[i];
        uint4 high = weights[1].chunks[i];
        uint4 right = input.chunks[i];
        mma_m16n8k16<FORMAT>(sums, {low.x, high.x, low.y, high.y}, right.x, right.y);
        mma_m16n8k16<FORMAT>(sums, {low.z, high.z, low.w, high.w}, right.z, right.w);
    }
}

// Adds up the warps' sums, in their order. The whole block calls this.
template <int GROUPS>
__device__ void store_sums(const LoraPass &pass, const float (&sums)[GROUPS][4], int first_rank,
                           int ranks) {
    constexpr int GROUP_SUMS = GROUP_ROWS * BLOCK_RANKS;
    __shared__ float shared[WARPS][GROUPS * GROUP_SUMS];
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; i++) {
        int row = i / 4 * GROUP_ROWS + 2 * quad_lane() + i % 2;
        int rank = i / 2 % 2 * 8 + quad_index();
        shared[threadIdx.x / WARP][row * BLOCK_RANKS + rank] = sums[i / 4][i % 4];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < GROUPS * GROUP_SUMS; i += THREADS) {
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            sum += shared[warp][i];
        }
        int row = tile_row(pass, i / BLOCK_RANKS);
        int rank = first_rank + i % BLOCK_RANKS;
        if (row >= 0 && rank < ranks) {
            pass.shrunk[(block_share(pass) * split_rows(pass) + row) * pass.stacked_rank + rank] =
                sum;
        }
    }
    __syncthreads();
}

template <Format FORMAT, int GROUPS>
__global__ void __launch_bounds__(THREADS, GROUPS == DECODE_GROUPS ? 3 : 2)
    lora_shrink(const __grid_constant__ ShrinkArguments job) {
    pdl_launch_dependents();
    const LoraPass &pass = job.pass;
    ThreadTile<GROUPS> tile(pass, 0);
    int ranks = tile.adapter != nullptr ? __ldg(&tile.entry(pass).rank) : 0;
    size_t offset = tile.adapter != nullptr ? __ldg(&tile.entry(pass).a) : 0;
    auto a = reinterpret_cast<const uint16_t *>(tile.adapter + offset);
    int steps = DIVIDE_UP(job.inputs, LORA_STEP_INPUTS);
    int end = steps * (block_share(pass) + 1) / pass.splits;
    for (int first = blockIdx.x * BLOCK_RANKS; first < ranks; first += gridDim.x * BLOCK_RANKS) {
        float sums[GROUPS][4] = {};
#pragma unroll 1
        for (int step = steps * block_share(pass) / pass.splits; step < end; step++) {
            StepOfRow weights[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                int rank = first + 8 * half + quad_index();
                weights[half].load(rank < ranks ? a + size_t(rank) * job.inputs : nullptr, step,
                                   job.inputs);
            }
            pdl_wait();
            StepOfRow inputs[GROUPS];
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                int row = tile.rows[group];
                inputs[group].load(row >= 0 ? job.input + size_t(row) * job.inputs : nullptr, step,
                                   job.inputs);
            }
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                multiply_step<FORMAT>(weights, inputs[group], sums[group]);
            }
        }
        store_sums(pass, sums, first, ranks);
    }
    leave_idle();
}

template <int GROUPS>
auto choose_kernel(Format format) {
    return format == FORMAT_BF16 ? lora_shrink<FORMAT_BF16, GROUPS>
                                 : lora_shrink<FORMAT_F16, GROUPS>;
}

} // namespace

void launch_lora_shrink(Gpu *gpu, const LoraPass *pass, const LoraProduct *product) {
    const Matrix *matrix = product->matrix;
    int ranks = pass->stacked_rank / MATRIX_MAX_PARTS * matrix->part_count;
    dim3 blocks(MIN(DIVIDE_UP(ranks, BLOCK_RANKS), MOST_RANK_BLOCKS), pass->members * pass->splits,
                pass->tile_count);
    Format format = gpu->base.activation_format;
    launch(gpu,
           pass->height == LORA_DECODE_ROWS ? choose_kernel<DECODE_GROUPS>(format)
                                            : choose_kernel<PREFILL_GROUPS>(format),
           {blocks, THREADS},
           {*pass, static_cast<const uint16_t *>(product->gemm.input), matrix->inputs});
}
