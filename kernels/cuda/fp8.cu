// Rounds each row of a product's input to FP8, under a scale of its own.
#include "kernels/cuda/fp8.cuh"

namespace {

constexpr int MOST_THREADS = 512;
constexpr int KEPT = 4; // Eights that a thread keeps in registers. It reads any more twice.

struct RoundArguments {
    const uint4 *input;
    uint2 *output;
    float *scales;
    Format format;
    int eights; // In a row.
};

// The bits of the largest size in each half of a word. They rank as the sizes do.
__device__ uint32_t larger_sizes(uint32_t sizes, uint4 eight) {
    for (uint32_t pair : {eight.x, eight.y, eight.z, eight.w}) {
        sizes = __vmaxu2(sizes, pair & 0x7FFF7FFF);
    }
    return sizes;
}

__global__ void __launch_bounds__(MOST_THREADS) round_to_fp8(RoundArguments job) {
    release_successor();
    await_predecessors();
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
    uint32_t largest = block_reduce(max(sizes & 0xFFFF, sizes >> 16), Larger());
    float scale = largest > 0 ? unpack_pair(job.format, largest).x / FORMAT_FP8_MAX : 1;
    if (threadIdx.x == 0) {
        job.scales[blockIdx.x] = scale;
    }

    float factor = 1 / scale;
    auto round = [&](uint4 eight) {
        return uint2{pack_fp8(unpack_four(job.format, {eight.x, eight.y}) * factor),
                     pack_fp8(unpack_four(job.format, {eight.z, eight.w}) * factor)};
    };
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        int index = threadIdx.x + i * blockDim.x;
        if (index < job.eights) {
            output[index] = round(kept[i]);
        }
    }
    for (int index = threadIdx.x + KEPT * blockDim.x; index < job.eights; index += blockDim.x) {
        output[index] = round(input[index]);
    }
}

} // namespace

void launch_round_to_fp8(Gpu *gpu, const Matmul *matmul) {
    int eights = matmul->matrix->inputs / 8;
    int threads = MIN(MOST_THREADS, ROUND_UP(DIVIDE_UP(eights, KEPT), WARP));
    launch(gpu, round_to_fp8, {dim3(matmul->rows), threads},
           {static_cast<const uint4 *>(matmul->input), static_cast<uint2 *>(gpu->fp8_rows),
            gpu->fp8_scales, gpu->backend.activation_format, eights});
}
