// The kernels that stand between matrix products. Each gives a row to a block.
#include "kernels/cuda/fp8.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int MOST_THREADS = 1024;

struct ResidualArguments {
    Product product;
    ResidualChange change;
    float *residual;
    const float *weight;
    void *normed;
    uint32_t *fp8_rows; // If not null, `normed` is also rounded as launch_round_to_fp8 would.
    float *fp8_scales;
    int width;
    float scale;
    float epsilon;
};

// A thread keeps its first KEPT fours in registers between the sum and the norm, and reads any
// more back from the residual.
template <int KEPT>
__global__ void __launch_bounds__(MOST_THREADS) update_residual(ResidualArguments job) {
    release_successor();
    Format format = job.product.format;
    size_t row = size_t(blockIdx.x) * job.width;
    int first = 4 * threadIdx.x;
    int stride = 4 * blockDim.x;
    float4 weights[KEPT];
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        weights[i] = load_four(FORMAT_F32, job.weight, min(first + i * stride, job.width - 4));
    }
    await_predecessors();

    auto updated = [&](int column) {
        float4 before = job.change == RESIDUAL_ADD
                            ? load_four(FORMAT_F32, job.residual, row + column)
                            : float4{};
        return before + job.product.load(row + column) * job.scale;
    };
    float4 kept[KEPT];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        kept[i] = first + i * stride < job.width ? updated(first + i * stride) : float4{};
        squares += sum_of_squares(kept[i]);
    }
    for (int column = first + KEPT * stride; column < job.width; column += stride) {
        float4 four = updated(column);
        store_four(FORMAT_F32, job.residual, row + column, four);
        squares += sum_of_squares(four);
    }

    float factor = rsqrtf(block_reduce(squares, Add()) / job.width + job.epsilon);
    uint2 normed[KEPT];
    uint32_t sizes = 0;
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        int column = first + i * stride;
        normed[i] = pack_four(format, kept[i] * factor * weights[i]);
        sizes = larger_sizes(sizes, normed[i]);
        if (column < job.width) {
            store_four(FORMAT_F32, job.residual, row + column, kept[i]);
            static_cast<uint2 *>(job.normed)[(row + column) / 4] = normed[i];
        }
    }
    if (job.fp8_rows != nullptr) {
        float to_codes = publish_row_scale(format, sizes, job.fp8_scales);
#pragma unroll
        for (int i = 0; i < KEPT && first + i * stride < job.width; i++) {
            job.fp8_rows[(row + first + i * stride) / 4] =
                pack_fp8(unpack_four(format, normed[i]) * to_codes);
        }
    }
    for (int column = first + KEPT * stride; column < job.width; column += stride) {
        float4 four = load_four(FORMAT_F32, job.residual, row + column) * factor;
        store_four(format, job.normed, row + column,
                   four * load_four(FORMAT_F32, job.weight, column));
    }
}

struct GateArguments {
    Product product;
    void *output;
    int width;
    int run; // Of gates, before their ups.
};

__global__ void gate_product(GateArguments job) {
    await_predecessors();
    size_t row = size_t(blockIdx.x) * job.width;
    for (int column = 4 * threadIdx.x; column < job.width; column += 4 * THREADS) {
        size_t pair = 2 * (row + column) - column % job.run;
        float4 gates = job.product.load(pair);
        float4 ups = job.product.load(pair + job.run);
        store_four(job.product.format, job.output, row + column,
                   {gate(gates.x, ups.x), gate(gates.y, ups.y), gate(gates.z, ups.z),
                    gate(gates.w, ups.w)});
    }
}

struct BiasArguments {
    const float *bias;
    void *output;
    Format format;
    int width;
    float scale;
};

__global__ void fill_bias(BiasArguments job) {
    await_predecessors();
    size_t row = size_t(blockIdx.x) * job.width;
    for (int column = threadIdx.x; column < job.width; column += THREADS) {
        float value = job.scale * job.bias[column];
        if (job.format == FORMAT_F32) {
            static_cast<float *>(job.output)[row + column] = value;
        } else {
            static_cast<uint16_t *>(job.output)[row + column] = pack_pair(job.format, value, 0);
        }
    }
}

struct GatherArguments {
    const StepSample *samples; // NULL if sample i has row i.
    const uint4 *input;
    uint4 *output;
    int first;
    int chunks; // In a row.
};

__global__ void gather_samples(GatherArguments job) {
    release_successor();
    int sample = job.first + blockIdx.x;
    size_t row = job.samples != nullptr ? job.samples[sample].row : sample;
    await_predecessors();
    for (int i = threadIdx.x; i < job.chunks; i += THREADS) {
        job.output[size_t(blockIdx.x) * job.chunks + i] = job.input[row * job.chunks + i];
    }
}

} // namespace

void launch_update_residual(Gpu *gpu, ResidualChange change, int32_t width, int32_t splits,
                            const ResidualUpdate *update) {
    constexpr int KEPT = 2;
    bool rounds = gpu->has_fp8_products && width <= 4 * KEPT * MOST_THREADS;
    gpu->step.rounded_input = rounds ? gpu_address(update->normed) : nullptr;
    ResidualArguments job = {
        Product(gpu, width, splits),
        change,
        static_cast<float *>(gpu_address(update->residual)),
        static_cast<const float *>(gpu_address(update->norm.weight)),
        gpu_address(update->normed),
        rounds ? static_cast<uint32_t *>(gpu->fp8_rows) : nullptr,
        gpu->fp8_scales,
        width,
        update->scale,
        update->norm.epsilon,
    };
    int threads = MIN(MOST_THREADS, ROUND_UP(DIVIDE_UP(width, 4 * KEPT), WARP));
    launch(gpu, update_residual<KEPT>, {dim3(gpu->step.row_count), threads}, job);
}

void launch_gate_product(Gpu *gpu, const Matrix *matrix, int32_t splits, void *output) {
    int width = matrix->outputs / 2;
    launch(gpu, gate_product, {dim3(gpu->step.row_count), THREADS},
           {Product(gpu, 2 * width, splits), output, width,
            matrix->is_interleaved ? GATE_INTERLEAVE : width});
}

void launch_fill_bias(Gpu *gpu, const Matmul *matmul) {
    Format format = matmul->kind == MATMUL_LOGITS ? FORMAT_F32 : gpu->backend.activation_format;
    launch(gpu, fill_bias, {dim3(matmul->rows), THREADS},
           {matmul->matrix->bias, matmul->output, format, matmul->matrix->outputs, matmul->scale});
}

void launch_gather_samples(Gpu *gpu, const void *input, size_t row_bytes, int32_t first,
                           int32_t count) {
    launch(gpu, gather_samples, {dim3(count), THREADS},
           {gpu->step.has_dropped_rows ? nullptr : gpu->step.samples,
            static_cast<const uint4 *>(input), static_cast<uint4 *>(gpu->products), first,
            int(row_bytes / sizeof(uint4))});
}
