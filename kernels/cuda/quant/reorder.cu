// Puts each row of a GEMM's input in the order of a matrix's columns, which GPTQ's desc_act sorts
// so that those with one scale lie together.
//
// Shapes: [rows][inputs] x orders [members][inputs] -> [rows][inputs]
// Source: GPTQ (Frantar et al., 2022, arXiv:2210.17323).
#include "kernels/cuda/runtime/device.cuh"

namespace {

constexpr int THREADS = 256;

struct ReorderArguments {
    const uint16_t *input;
    const int4 *orders;
    const GroupedTiles *tiles;
    uint2 *output;
    int fours; // In a row.
    int tile_rows;
};

__global__ void __launch_bounds__(THREADS) reorder_inputs(ReorderArguments job) {
    pdl_launch_dependents();
    pdl_wait();
    int tile = blockIdx.x / job.tile_rows;
    int four = blockIdx.y * THREADS + threadIdx.x;
    if (four >= job.fours || (job.tiles != nullptr && tile >= job.tiles->count)) {
        return;
    }
    size_t member = job.tiles != nullptr ? job.tiles->members[tile] : 0;
    size_t start = size_t(blockIdx.x) * job.fours;
    int4 from = job.orders[member * job.fours + four];
    const uint16_t *row = job.input + 4 * start;
    job.output[start + four] = {row[from.x] | uint32_t(row[from.y]) << 16,
                                row[from.z] | uint32_t(row[from.w]) << 16};
}

} // namespace

void launch_reorder_inputs(Gpu *gpu, const Gemm *gemm, int32_t tile_rows) {
    INVARIANT(gpu->reordered_rows != nullptr); // Or the matrix was loaded after `prepare`.
    int fours = gemm->matrix->inputs / 4;
    launch(gpu, reorder_inputs, {dim3(gemm->rows, DIVIDE_UP(fours, THREADS)), THREADS},
           {static_cast<const uint16_t *>(gemm->input),
            reinterpret_cast<const int4 *>(gemm->matrix->segments[0].input_orders), gemm->tiles,
            static_cast<uint2 *>(gpu->reordered_rows), fours, tile_rows});
}
