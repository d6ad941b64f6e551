// Dynamic per-token quantisation of a GEMM's input: rounds each row to FP8, under a scale of its
// own.
//
// Shapes: [rows][inputs] 16-bit -> [rows][inputs] FP8, and scales [rows]
// Source: FP8 Formats for Deep Learning (Micikevicius et al., 2022, arXiv:2209.05433).
#include "kernels/cuda/quant/fp8.cuh"

namespace {

constexpr int MOST_THREADS = 512;
constexpr int KEPT = 4; // Eights that a thread keeps in registers. It reads any more twice.

struct QuantizeArguments {
    const uint4 *input;
    uint2 *output;
    float *scales;
    Format format;
    int eights; // In a row.
};

__global__ void __launch_bounds__(MOST_THREADS) quantize_fp8(QuantizeArguments job) {
    pdl_launch_dependents();
    pdl_wait();
    const uint4 *input = job.input + size_t(blockIdx.x) * job.eights;
    uint2 *output = job.output + size_t(blockIdx.x) * job.eights;
    uint4 kept[KEPT];
    uint32_t sizes = 0;
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        int index = threadIdx.x + i * blockDim.x;
        kept[i] = index < job.eights ? input[index] : uint4{};
        sizes = larger_sizes(sizes, kept[i]);
    }
    for (int index = threadIdx.x + KEPT * blockDim.x; index < job.eights; index += blockDim.x) {
        sizes = larger_sizes(sizes, input[index]);
    }
    float factor = publish_row_scale(job.format, sizes, job.scales);
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        int index = threadIdx.x + i * blockDim.x;
        if (index < job.eights) {
            output[index] = round_to_fp8(job.format, kept[i], factor);
        }
    }
    for (int index = threadIdx.x + KEPT * blockDim.x; index < job.eights; index += blockDim.x) {
        output[index] = round_to_fp8(job.format, input[index], factor);
    }
}

} // namespace

void launch_quantize_fp8(Gpu *gpu, const Gemm *gemm) {
    if (gpu->step.quantized_input == gemm->input) {
        return;
    }
    gpu->step.quantized_input = nullptr;
    int eights = gemm->matrix->inputs / 8;
    int threads = MIN(MOST_THREADS, ROUND_UP(DIVIDE_UP(eights, KEPT), WARP));
    launch(gpu, quantize_fp8, {dim3(gemm->rows), threads},
           {static_cast<const uint4 *>(gemm->input), static_cast<uint2 *>(gpu->fp8_rows),
            gpu->fp8_scales, gpu->base.activation_format, eights});
}
