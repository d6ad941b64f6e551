// quantized_gemm_hopper.cuh for the kinds of code that may share a launch.
#include "kernels/cuda/gemm/quantized_gemm_hopper.cuh"

HopperKernel choose_packed_kernel(const Gemm *gemm, Format format, int rows) {
    return choose_quantized_kernel<false>(gemm, format, rows);
}
