// LFM2's gated short convolution, c * conv1d(b * x), for decodes and prefill chunks in one launch.
// It also adds up the GEMM before it.
//
// Shapes: b, c, x [rows][3][width], weights [taps][width], state [taps - 1][width] -> [rows][width]
#include "kernels/cuda/ssm/causal_conv1d.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int RUN_ROWS = 8;

struct ShortConvArguments {
    ConvolutionArguments convolution;
    SplitKOutput product;
    const GpuRow *rows;
    const AttentionSequence *sequences;
    void *output;
};

// A block whose row begins a run of its sequence computes that run, for some of the channels.
__global__ void __launch_bounds__(THREADS)
    causal_conv1d(const __grid_constant__ ShortConvArguments job) {
    pdl_launch_dependents();
    int index = job.rows[blockIdx.x].sequence;
    int width = job.convolution.width;
    int column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    if (index == GPU_PADDING || column >= width) {
        return;
    }
    AttentionSequence sequence = job.sequences[index];
    int offset = blockIdx.x - sequence.first_row;
    if (offset % RUN_ROWS != 0) {
        return;
    }
    float4 parts[3]; // The b, c and x of the row last read.
    Convolver convolver(job.convolution, sequence, column, [&](int row) {
        job.product.load(size_t(row) * 3 * width + column, width, parts);
        return parts[0] * parts[2];
    });
    pdl_wait();
    convolver.seek(offset);
    int end = blockIdx.x + min(RUN_ROWS, sequence.row_count - offset);
#pragma unroll 1
    for (int row = blockIdx.x; row < end; row++) {
        float4 convolved = convolver.next();
        store_four(job.product.format, job.output, size_t(row) * width + column,
                   parts[1] * convolved);
        convolver.checkpoint(index);
    }
    if (offset == 0) {
        convolver.save();
    }
}

} // namespace

void launch_causal_conv1d(Gpu *gpu, int32_t splits, const Convolution *convolution, void *output) {
    int width = convolution->width;
    launch(gpu, causal_conv1d, {dim3(gpu->step.row_count, DIVIDE_UP(width, 4 * THREADS)), THREADS},
           {ConvolutionArguments(gpu, convolution), SplitKOutput(gpu, 3 * width, splits),
            gpu->step.rows, gpu->step.sequences, output});
}
