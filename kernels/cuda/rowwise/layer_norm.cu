// The end of an encoder's sublayer, with a row to a block and eight numbers to a thread: adds a
// GEMM's output to the residual, and applies LayerNorm. Also adds the positions' embeddings.
//
// Shapes: residual [rows][width] float32 -> itself, and normed [rows][width] activations
// Source: LayerNorm (Ba et al., 2016, arXiv:1607.06450).
#include "kernels/cuda/runtime/device.cuh"

static_assert(ENCODER_MAX_HIDDEN <= 8 * ROW_MOST_THREADS, "a block holds a row");

namespace {

struct LayerNormArguments {
    SplitKOutput product; // It has no splits if there is none.
    float *residual;
    uint4 *normed;
    const float *weight;
    const float *bias;
    int width;
    float scale;
    float epsilon;
    bool is_post;
};

template <bool IS_SPLIT>
__global__ void __maxnreg__(row_registers(IS_SPLIT))
    add_layer_norm(const __grid_constant__ LayerNormArguments job) {
    pdl_launch_dependents();
    bool is_live = 8 * threadIdx.x < job.width;
    int column = is_live ? 8 * threadIdx.x : 0;
    size_t index = size_t(blockIdx.x) * job.width + column;
    pdl_wait();
    Eight sum = Eight::load(job.residual + index);
    if (job.product.splits > 0) {
        sum = sum + (IS_SPLIT ? job.product : job.product.unsplit()).load_eight(index) * job.scale;
    }
    float mean = block_reduce(is_live ? sum_of(sum.low + sum.high) : 0, Add()) / job.width;
    if (is_live && !job.is_post) {
        sum.store(job.residual + index);
    }
    float4 means = {mean, mean, mean, mean};
    Eight centered = {sum.low - means, sum.high - means};
    float squares = block_reduce(is_live ? centered.squares() : 0, Add());
    Eight normed =
        centered * rsqrtf(squares / job.width + job.epsilon) * Eight::load(job.weight + column) +
        Eight::load(job.bias + column);
    if (is_live) {
        job.normed[index / 8] = normed.pack(job.product.format);
    }
    if (is_live && job.is_post) {
        normed.store(job.residual + index);
    }
}

struct PositionArguments {
    const GpuRow *rows;
    const float *table;
    float *residual;
    int width;
};

__global__ void add_positions(PositionArguments job) {
    pdl_launch_dependents();
    Eight added = Eight::load(job.table + size_t(job.rows[blockIdx.x].place.time) * job.width +
                              8 * threadIdx.x);
    float *own = job.residual + size_t(blockIdx.x) * job.width + 8 * threadIdx.x;
    pdl_wait();
    (Eight::load(own) + added).store(own);
}

} // namespace

void launch_add_layer_norm(Gpu *gpu, int32_t width, int32_t splits, const ResidualUpdate *update) {
    const Norm &norm = update->norm;
    gpu->step.quantized_input = nullptr;
    launch(gpu, splits > 1 ? add_layer_norm<true> : add_layer_norm<false>,
           {dim3(gpu->step.row_count), ROUND_UP(width / 8, WARP)},
           {SplitKOutput(gpu, width, splits), static_cast<float *>(view_address(update->residual)),
            static_cast<uint4 *>(view_address(update->normed)), floats_of(norm.weight),
            floats_of(norm.bias), width, update->scale, norm.epsilon, norm.is_post});
}

void launch_add_positions(Gpu *gpu, const float *table, float *residual) {
    int width = gpu->base.limits.hidden;
    launch(gpu, add_positions, {dim3(gpu->step.row_count), width / 8},
           {gpu->step.rows, table, residual, width});
}
