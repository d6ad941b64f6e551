// quantized_gemm_hopper.cuh for the lone kinds of code, apart so that they cost the others nothing.
#include "kernels/cuda/gemm/quantized_gemm_hopper.cuh"

HopperKernel choose_lone_kernel(const Gemm *gemm, Format format, int rows) {
    return choose_quantized_kernel<true>(gemm, format, rows);
}
