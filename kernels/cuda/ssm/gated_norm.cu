// The ends of the delta rules and of Mamba-2, in place: a norm over each head and then the gate, or
// the gate and then a norm over many heads.
//
// Shapes: [rows][heads][value], and the gates in the product -> [rows][heads][value]
// Source: kernels/linear_attention.h.
#include "kernels/cuda/ssm/linear_attention.cuh"

namespace {

constexpr int BLOCK_HEADS = BACKEND_WIDTH_UNIT;
constexpr int MOST_FOURS = LINEAR_MAX_NORM_WIDTH / 4 / ROW_MOST_THREADS;

// A warp has one head.
__global__ void __launch_bounds__(BLOCK_HEADS *WARP)
    norm_then_gate(const __grid_constant__ LinearArguments job) {
    pdl_launch_dependents();
    int row = blockIdx.x;
    int head = blockIdx.y * BLOCK_HEADS + threadIdx.x / WARP;
    if (row >= *job.live_rows || head >= job.layout.shape.heads) {
        return;
    }
    int size = job.layout.shape.value_size;
    int offset = 4 * (threadIdx.x % WARP);
    pdl_wait();
    size_t place = size_t(row) * job.output_width() + head * size + min(offset, size - 4);
    uint2 read = static_cast<const uint2 *>(job.output)[place / 4];
    float4 weight = job.output_weight(row, head);
    job.finish_head(row, head, unpack_four(job.format, read), weight);
}

struct GroupArguments : LinearArguments {
    const void *earlier; // What the first of two passes gave, or null.
};

// A block has one group.
__global__ void __launch_bounds__(ROW_MOST_THREADS)
    gate_then_norm(const __grid_constant__ GroupArguments job) {
    pdl_launch_dependents();
    int row = blockIdx.x;
    if (row >= *job.live_rows) {
        return;
    }
    int width = job.output_width() / job.layout.shape.groups;
    auto for_fours = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < MOST_FOURS; i++) {
            int offset = 4 * (i * blockDim.x + threadIdx.x);
            if (offset < width) {
                visit(i, blockIdx.y * width + offset);
            }
        }
    };
    size_t start = size_t(row) * job.output_width();
    int size = job.layout.shape.value_size;
    float4 gated[MOST_FOURS];
    float squares = 0;
    pdl_wait();
    for_fours([&](int i, int column) {
        uint2 read = static_cast<const uint2 *>(job.output)[(start + column) / 4];
        int gates = linear_column(&job.layout, LINEAR_GATE, column / size) + column % size;
        float4 earlier =
            job.earlier != nullptr ? load_four(job.format, job.earlier, start + column) : float4{};
        gated[i] = each_of(job.input(row, gates), silu) * (unpack_four(job.format, read) + earlier);
        squares += sum_of_squares(gated[i]);
    });
    float factor = rsqrtf(block_reduce(squares, Add()) / width + job.epsilon);
    for_fours([&](int i, int column) {
        store_four(job.format, job.output, start + column,
                   gated[i] * factor * load_four(FORMAT_F32, job.norm_weight, column));
    });
}

} // namespace

void launch_gated_norm(Gpu *gpu, const LinearPass *pass) {
    LinearArguments job(gpu, pass);
    const LinearShape &shape = job.layout.shape;
    int rows = gpu->step.row_count;
    if (job.is_delta) {
        launch(gpu, norm_then_gate,
               {dim3(rows, DIVIDE_UP(shape.heads, BLOCK_HEADS)), BLOCK_HEADS * WARP}, job);
        return;
    }
    int threads =
        MIN(ROUND_UP(linear_group_heads(&shape) * shape.value_size / 4, WARP), ROW_MOST_THREADS);
    launch(gpu, gate_then_norm, {dim3(rows, shape.groups), threads},
           {job, pass->first_key > 0 ? gpu->first_pass_rows : nullptr});
}
