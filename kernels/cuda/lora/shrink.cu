// LoRA's first product, A * input, for the rows of many adapters at once.
//
// A block takes one tile of rows, 16 of its adapter's ranks and one split of the inputs, which its
// warps take in turns of 64. A sum may have its terms in any order, so each lane gives the tensor
// cores eight neighbouring inputs of both operands. The first weights are on their way while the
// GEMM before still runs.
//
// Shapes: input [rows][inputs] x A [rank][inputs] -> [splits][rows][rank] float32
// Source: the segmented product of Punica (Chen et al., 2023, arXiv:2310.18547).
#include "kernels/cuda/lora/tile.cuh"

namespace {

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int PREFILL_GROUPS = LORA_PREFILL_ROWS / GROUP_ROWS;
// Blocks for one tile and split. A higher rank takes them more rounds.
constexpr int MOST_RANK_BLOCKS = 8;

// Either comes to 96 KiB, which every card can give a block.
__host__ __device__ constexpr int shrink_stages(int groups) {
    return groups == DECODE_GROUPS ? 4 : 2;
}

struct ShrinkArguments {
    LoraPass pass;
    const uint16_t *input;
    int inputs;
};

// A lane's place in LINES rows of an operand. What lies outside it is fetched as zeros.
template <int LINES>
struct LineReader {
    const uint16_t *numbers;
    int rows[LINES / FETCHED_LINES]; // Or negative.
    int input;

    template <typename Target>
    __device__ void fetch(int inputs, Target target) {
#pragma unroll
        for (int i = 0; i < LINES / FETCHED_LINES; i++) {
            bool is_live = rows[i] >= 0 && input < inputs;
            cp_async(shared_address(target(i * FETCHED_LINES + fetched_line())),
                     numbers + (is_live ? size_t(rows[i]) * inputs + input : 0), is_live);
        }
        input += WARPS * LINE_NUMBERS;
    }
};

template <Format FORMAT, int GROUPS>
struct ShrinkingWarp {
    using Stage = WarpStage<WARPS, GROUPS>;
    int inputs;
    LineReader<BLOCK_RANKS> weights;
    LineReader<GROUPS * GROUP_ROWS> rows;
    float sums[GROUPS][4];

    __device__ void fetch_weights(int stage) {
        weights.fetch(inputs, [&](int line) { return Stage(stage).chunk(line, fetched_chunk()); });
    }

    __device__ void fetch_rows(int stage) {
        rows.fetch(inputs, [&](int row) { return Stage(stage).row_chunk(row, fetched_chunk()); });
    }

    __device__ void prepare(int) const {
    }

    __device__ void consume(int index) {
        Stage stage(index);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int chunk = 4 * half + quad_lane();
            uint4 low = *stage.chunk(quad_index(), chunk);
            uint4 high = *stage.chunk(8 + quad_index(), chunk);
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                uint4 row = *stage.row_chunk(group * GROUP_ROWS + quad_index(), chunk);
                mma_m16n8k16<FORMAT>(sums[group], {low.x, high.x, low.y, high.y}, row.x, row.y);
                mma_m16n8k16<FORMAT>(sums[group], {low.z, high.z, low.w, high.w}, row.z, row.w);
            }
        }
    }

    // Adds up the warps' sums, in their order, through their first stages. The whole block calls
    // this.
    __device__ void store(const BlockTile &tile, int first_rank, int ranks) const {
        constexpr int WARP_FLOATS = Stage::BYTES / sizeof(float);
        auto own = reinterpret_cast<float *>(Stage(0).start);
#pragma unroll
        for (int i = 0; i < 4 * GROUPS; i++) {
            int row = i / 4 * GROUP_ROWS + 2 * quad_lane() + i % 2;
            own[row * BLOCK_RANKS + i / 2 % 2 * 8 + quad_index()] = sums[i / 4][i % 4];
        }
        __syncthreads();
        const float *all = own - threadIdx.x / WARP * WARP_FLOATS;
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < GROUPS * GROUP_ROWS * BLOCK_RANKS; i += THREADS) {
            int row = tile.row(i / BLOCK_RANKS);
            int rank = first_rank + i % BLOCK_RANKS;
            float sum = 0;
#pragma unroll
            for (int warp = 0; warp < WARPS; warp++) {
                sum += all[warp * WARP_FLOATS + i];
            }
            if (row >= 0 && rank < ranks) {
                size_t place = tile.share * tile.split_rows() + row;
                tile.pass.shrunk[place * tile.pass.stacked_rank + rank] = sum;
            }
        }
        __syncthreads();
    }
};

template <Format FORMAT, int GROUPS>
__global__ void __launch_bounds__(THREADS, GROUPS == DECODE_GROUPS ? 4 : 2)
    lora_shrink(const __grid_constant__ ShrinkArguments job) {
    pdl_launch_dependents();
    BlockTile tile(job.pass);
    unsigned turns = DIVIDE_UP(job.inputs, LINE_NUMBERS);
    int first = turns * tile.share / job.pass.splits + threadIdx.x / WARP;
    int end = turns * (tile.share + 1) / job.pass.splits;
    LineReader<GROUPS *GROUP_ROWS> rows = {
        job.input, {}, first * LINE_NUMBERS + 8 * fetched_chunk()};
#pragma unroll
    for (int i = 0; i < GROUPS * GROUP_ROWS / FETCHED_LINES; i++) {
        rows.rows[i] = tile.row(i * FETCHED_LINES + fetched_line());
    }
    bool has_work = tile.has_rows(0, GROUPS * GROUP_ROWS) && tile.adapter != nullptr;
    int ranks = has_work ? __ldg(&tile.entry().rank) : 0;
    size_t offset = has_work ? __ldg(&tile.entry().a) : 0;
    for (int rank = blockIdx.x * BLOCK_RANKS; rank < ranks; rank += gridDim.x * BLOCK_RANKS) {
        auto a = reinterpret_cast<const uint16_t *>(tile.adapter + offset);
        ShrinkingWarp<FORMAT, GROUPS> own = {job.inputs, {a, {}, rows.input}, rows, {}};
#pragma unroll
        for (int i = 0; i < BLOCK_RANKS / FETCHED_LINES; i++) {
            int line = rank + i * FETCHED_LINES + fetched_line();
            own.weights.rows[i] = line < ranks ? line : LORA_NO_ROW;
        }
        run_pipeline<shrink_stages(GROUPS)>(DIVIDE_UP(end - first, WARPS), own);
        own.store(tile, rank, ranks);
    }
    leave_idle();
}

template <int GROUPS>
void launch_shrink(Gpu *gpu, const ShrinkArguments &job, dim3 blocks) {
    int items = DIVIDE_UP(job.inputs, job.pass.splits * WARPS * LINE_NUMBERS);
    int bytes = MIN(items, shrink_stages(GROUPS)) * WARPS * WarpStage<WARPS, GROUPS>::BYTES;
    launch(gpu,
           gpu->base.activation_format == FORMAT_BF16 ? lora_shrink<FORMAT_BF16, GROUPS>
                                                      : lora_shrink<FORMAT_F16, GROUPS>,
           {blocks, THREADS, bytes}, job);
}

} // namespace

void launch_lora_shrink(Gpu *gpu, const LoraPass *pass, const LoraProduct *product) {
    const Matrix *matrix = product->matrix;
    int ranks = pass->stacked_rank / MATRIX_MAX_PARTS * matrix->part_count;
    dim3 blocks(MIN(DIVIDE_UP(ranks, BLOCK_RANKS), MOST_RANK_BLOCKS), pass->members * pass->splits,
                pass->tile_count);
    ShrinkArguments job = {*pass, static_cast<const uint16_t *>(product->gemm.input),
                           matrix->inputs};
    (pass->height == LORA_DECODE_ROWS ? launch_shrink<DECODE_GROUPS>
                                      : launch_shrink<PREFILL_GROUPS>)(gpu, job, blocks);
}
