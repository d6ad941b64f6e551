// Adds up a GEMM's split-K parts, and applies GELU or a gated linear unit (GLU), whose ups may be a
// layer's embeddings. Also caps logits.
//
// Shapes: [splits][rows][width], or twice as wide for a GLU -> [rows][width]
// Source: GELU (Hendrycks and Gimpel, 2016, arXiv:1606.08415), SwiGLU (Shazeer, 2020,
// arXiv:2002.05202).
#include "kernels/cuda/runtime/device.cuh"

namespace {

constexpr int THREADS = 256;

struct ActivationArguments {
    SplitKOutput product;
    void *output;
    size_t count; // A multiple of 8, as the rows are.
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
    case ACTIVATION_RELU2:
        return fmaxf(value, 0) * value;
    default:
        return value;
    }
}

__global__ void activate_product(ActivationArguments job) {
    pdl_launch_dependents();
    pdl_wait();
    size_t index = 4 * (size_t(blockIdx.x) * THREADS + threadIdx.x);
    if (index < job.count) {
        float4 four = job.is_float32 ? load_four(FORMAT_F32, job.product.fours, index)
                                     : job.product.load(index);
        store_four(job.product.format, job.output, index,
                   each_of(four, [&](float value) { return activate(job.activation, value); }));
    }
}

struct GluArguments {
    SplitKOutput product;
    void *output;
    int width;
    int run; // Of gates, before their ups.
    GluCurve glu;
};

__global__ void glu_product(GluArguments job) {
    pdl_wait();
    size_t row = size_t(blockIdx.x) * job.width;
    for (int column = 4 * threadIdx.x; column < job.width; column += 4 * THREADS) {
        size_t pair = 2 * (row + column) - column % job.run;
        store_four(job.product.format, job.output, row + column,
                   job.glu(job.product.load(pair), job.product.load(pair + job.run)));
    }
}

struct ModulateArguments {
    SplitKOutput product;
    const float *embedded;
    const void *projected;
    const float *norm_weight;
    void *output;
    float epsilon;
    int width;
    int layers;
    int layer;
};

__global__ void modulate_product(ModulateArguments job) {
    pdl_launch_dependents();
    pdl_wait();
    Format format = job.product.format;
    size_t row = size_t(blockIdx.x) * job.width;
    size_t own = row * job.layers + job.layer * job.width;
    float squares = 0;
    for (int column = 4 * threadIdx.x; column < job.width; column += 4 * blockDim.x) {
        squares += sum_of_squares(load_four(format, job.projected, own + column));
    }
    float factor = rsqrtf(block_reduce(squares, Add()) / job.width + job.epsilon);
    for (int column = 4 * threadIdx.x; column < job.width; column += 4 * blockDim.x) {
        float4 normed = load_four(format, job.projected, own + column) * factor *
                        load_four(FORMAT_F32, job.norm_weight, column);
        float4 embedding = load_four(FORMAT_F32, job.embedded, own + column) + normed;
        store_four(format, job.output, row + column,
                   GluCurve(GLU_GEGLU)(job.product.load(row + column), embedding));
    }
}

struct CapArguments {
    float *logits;
    size_t count;
    float cap;
};

constexpr int CAPPED_AT_ONCE = 4; // By a thread.

__global__ void cap_logits(CapArguments job) {
    pdl_launch_dependents();
    pdl_wait();
    size_t first = size_t(blockIdx.x) * THREADS * CAPPED_AT_ONCE + threadIdx.x;
    float logits[CAPPED_AT_ONCE];
#pragma unroll
    for (int i = 0; i < CAPPED_AT_ONCE; i++) {
        logits[i] = first + i * THREADS < job.count ? job.logits[first + i * THREADS] : 0;
    }
#pragma unroll
    for (int i = 0; i < CAPPED_AT_ONCE && first + i * THREADS < job.count; i++) {
        job.logits[first + i * THREADS] = job.cap * tanhf(logits[i] / job.cap);
    }
}

} // namespace

void launch_activation(Gpu *gpu, int32_t width, int32_t splits, Activation activation,
                       void *output) {
    if (gpu->step.quantized_input == output) {
        gpu->step.quantized_input = nullptr;
    }
    size_t count = size_t(gpu->step.row_count) * width;
    launch(gpu, activate_product, {dim3(DIVIDE_UP(count, 4 * THREADS)), THREADS},
           {SplitKOutput(gpu, width, splits), output, count, width % BACKEND_WIDTH_UNIT != 0,
            activation});
}

void launch_grouped_activation(Gpu *gpu, const Gemm *product, Activation activation, void *output) {
    int width = product->matrix->outputs;
    size_t count = size_t(product->rows) * width;
    launch(gpu, activate_product, {dim3(DIVIDE_UP(count, 4 * THREADS)), THREADS},
           {SplitKOutput(gpu, product->output, product->rows, width, 1), output, count, false,
            activation});
}

void launch_glu(Gpu *gpu, const Gemm *product, int32_t splits, Glu glu, void *output) {
    int width = product->matrix->outputs / 2;
    launch(gpu, glu_product, {dim3(product->rows), THREADS},
           {SplitKOutput(gpu, product->output, product->rows, 2 * width, splits), output, width,
            product->matrix->is_interleaved ? GATE_INTERLEAVE : width, GluCurve(glu)});
}

void launch_modulate(Gpu *gpu, int32_t width, int32_t splits, const LayerEmbedding *embedding,
                     void *output) {
    if (gpu->step.quantized_input == output) {
        gpu->step.quantized_input = nullptr;
    }
    launch(gpu, modulate_product,
           {dim3(gpu->step.row_count), MIN(THREADS, ROUND_UP(width / 4, WARP))},
           {SplitKOutput(gpu, width, splits), floats_of(embedding->embedded),
            view_address(embedding->projected), floats_of(embedding->norm.weight), output,
            embedding->norm.epsilon, width, embedding->layers, embedding->layer});
}

void launch_cap_logits(Gpu *gpu, float *logits, size_t count) {
    launch(gpu, cap_logits, {dim3(DIVIDE_UP(count, THREADS * CAPPED_AT_ONCE)), THREADS},
           {logits, count, gpu->base.limits.logit_cap});
}
