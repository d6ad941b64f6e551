// Adds up a GEMM's split-K parts, and applies GELU or SwiGLU.
//
// Shapes: [splits][rows][width], or twice as wide for SwiGLU -> [rows][width]
// Source: GELU (Hendrycks and Gimpel, 2016, arXiv:1606.08415), SwiGLU (Shazeer, 2020,
// arXiv:2002.05202).
#include "kernels/cuda/runtime/device.cuh"

namespace {

constexpr int THREADS = 256;

struct ActivationArguments {
    SplitKOutput product;
    void *output;
    int count; // A multiple of 8, as the rows are.
    bool is_float32;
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

__global__ void activate_product(ActivationArguments job) {
    pdl_launch_dependents();
    pdl_wait();
    int index = 4 * (blockIdx.x * THREADS + threadIdx.x);
    if (index < job.count) {
        float4 four = job.is_float32 ? load_four(FORMAT_F32, job.product.fours, index)
                                     : job.product.load(index);
        store_four(job.product.format, job.output, index,
                   each_of(four, [&](float value) { return activate(job.activation, value); }));
    }
}

struct SwigluArguments {
    SplitKOutput product;
    void *output;
    int width;
    int run; // Of gates, before their ups.
};

__global__ void swiglu_product(SwigluArguments job) {
    pdl_wait();
    size_t row = size_t(blockIdx.x) * job.width;
    for (int column = 4 * threadIdx.x; column < job.width; column += 4 * THREADS) {
        size_t pair = 2 * (row + column) - column % job.run;
        float4 gates = job.product.load(pair);
        float4 ups = job.product.load(pair + job.run);
        store_four(job.product.format, job.output, row + column,
                   {swiglu(gates.x, ups.x), swiglu(gates.y, ups.y), swiglu(gates.z, ups.z),
                    swiglu(gates.w, ups.w)});
    }
}

} // namespace

void launch_activation(Gpu *gpu, int32_t width, int32_t splits, Activation activation,
                       void *output) {
    if (gpu->step.quantized_input == output) {
        gpu->step.quantized_input = nullptr;
    }
    int count = gpu->step.row_count * width;
    launch(gpu, activate_product, {dim3(DIVIDE_UP(count, 4 * THREADS)), THREADS},
           {SplitKOutput(gpu, width, splits), output, count, width % BACKEND_WIDTH_UNIT != 0,
            activation});
}

void launch_swiglu(Gpu *gpu, const Gemm *product, int32_t splits, void *output) {
    int width = product->matrix->outputs / 2;
    launch(gpu, swiglu_product, {dim3(product->rows), THREADS},
           {SplitKOutput(gpu, product->output, product->rows, 2 * width, splits), output, width,
            product->matrix->is_interleaved ? GATE_INTERLEAVE : width});
}
