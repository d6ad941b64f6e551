// The kernels that stand between matrix products. Each gives a row to a block.
#include "kernels/cuda/residual.cuh"

namespace {

constexpr int THREADS = 256;

template <bool IS_SPLIT>
struct ProjectedRows {
    Product product;

    __device__ void begin() const {
    }
    __device__ float4 updated(const ResidualArguments &job, int column) const {
        return job.load(column) +
               (IS_SPLIT ? product : product.unsplit()).load(job.row() + column) * job.scale;
    }
};

struct NormArguments {
    const void *input;
    void *output;
    const float *weight;
    const float *bias;
    Format input_format;
    Format format;
    int width;
    float epsilon;
};

__global__ void normalize_rows(NormArguments job) {
    release_successor();
    await_predecessors();
    size_t row = size_t(blockIdx.x) * job.width;
    float mean = 0;
    auto for_fours = [&](auto visit) {
        for (int column = 4 * threadIdx.x; column < job.width; column += 4 * THREADS) {
            float4 four = load_four(job.input_format, job.input, row + column);
            visit(column, four - float4{mean, mean, mean, mean});
        }
    };
    if (job.bias != nullptr) {
        float sum = 0;
        for_fours([&](int, float4 four) { sum += sum_of(four); });
        mean = block_reduce(sum, Add()) / job.width;
    }
    float squares = 0;
    for_fours([&](int, float4 four) { squares += sum_of_squares(four); });
    float factor = rsqrtf(block_reduce(squares, Add()) / job.width + job.epsilon);
    for_fours([&](int column, float4 four) {
        float4 bias = job.bias != nullptr ? load_four(FORMAT_F32, job.bias, column) : float4{};
        store_four(job.format, job.output, row + column,
                   four * factor * load_four(FORMAT_F32, job.weight, column) + bias);
    });
}

struct ActivationArguments {
    Product product;
    void *output;
    int width;
    Activation activation;
};

__device__ float activate(Activation activation, float value) {
    constexpr float TANH_SLOPE = M_2_SQRTPI * M_SQRT1_2;
    switch (activation) {
    case ACTIVATION_GELU:
        return value * normcdff(value);
    case ACTIVATION_GELU_TANH:
        return value * sigmoid(2 * TANH_SLOPE * (value + 0.044715f * value * value * value));
    default:
        return value;
    }
}

__global__ void __launch_bounds__(ROW_MOST_THREADS) activate_product(ActivationArguments job) {
    release_successor();
    await_predecessors();
    size_t row = size_t(blockIdx.x) * job.width;
    for (int column = 4 * threadIdx.x; column < job.width; column += 4 * blockDim.x) {
        store_four(job.product.format, job.output, row + column,
                   each_of(job.product.load(row + column),
                           [&](float value) { return activate(job.activation, value); }));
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

void launch_update_residual(Gpu *gpu, int32_t width, int32_t splits, const ResidualUpdate *update) {
    Product product(gpu, width, splits);
    if (splits > 1) {
        launch_residual(gpu, ProjectedRows<true>{product}, width, update);
    } else {
        launch_residual<row_registers(false)>(gpu, ProjectedRows<false>{product}, width, update);
    }
}

void launch_normalize(Gpu *gpu, const void *input, Format format, int32_t width, const Norm *norm,
                      void *output) {
    gpu->step.rounded_input = nullptr;
    launch(gpu, normalize_rows, {dim3(gpu->step.row_count), THREADS},
           {input, output, floats_of(norm->weight), floats_of(norm->bias), format,
            gpu->backend.activation_format, width, norm->epsilon});
}

void launch_activate_product(Gpu *gpu, int32_t width, int32_t splits, Activation activation,
                             void *output) {
    if (gpu->step.rounded_input == output) {
        gpu->step.rounded_input = nullptr;
    }
    int threads = MIN(ROW_MOST_THREADS, ROUND_UP(width / 4, WARP));
    launch(gpu, activate_product, {dim3(gpu->step.row_count), threads},
           {Product(gpu, width, splits), output, width, activation});
}

void launch_gate_product(Gpu *gpu, const Matmul *product, int32_t splits, void *output) {
    int width = product->matrix->outputs / 2;
    launch(gpu, gate_product, {dim3(product->rows), THREADS},
           {Product(gpu, product->output, product->rows, 2 * width, splits), output, width,
            product->matrix->is_interleaved ? GATE_INTERLEAVE : width});
}

void launch_gather_samples(Gpu *gpu, const void *input, size_t row_bytes, int32_t first,
                           int32_t count) {
    launch(gpu, gather_samples, {dim3(count), THREADS},
           {gpu->step.has_dropped_rows ? nullptr : gpu->step.samples,
            static_cast<const uint4 *>(input), static_cast<uint4 *>(gpu->products), first,
            int(row_bytes / sizeof(uint4))});
}
