// GEMM by cuBLASLt, which is opened at run time so that the program starts without it.
#pragma once

#include "kernels/cuda/runtime/launch.h"

// Sets gpu->device->cublas.
Status cublas_open(GpuDevice *device, Error *error);
void cublas_close(Cublas *cublas);

// For any kind but GEMM_GLU. There is one split.
void cublas_gemm(Gpu *gpu, const Gemm *gemm);
