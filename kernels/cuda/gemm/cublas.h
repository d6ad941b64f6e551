// GEMM by cuBLASLt, which is opened at run time so that the program starts without it.
#pragma once

#include "kernels/cuda/runtime/launch.h"

// Sets gpu->device->cublas.
Status cublas_open(GpuDevice *device, Error *error);
void cublas_close(Cublas *cublas);

// Off Hopper it takes plain weights, and quantised ones if there are rows enough to pay for
// unpacking them. Never a grouped GEMM, or GEMM_GLU.
bool cublas_takes(const Gpu *gpu, const Gemm *gemm);
// There is one split.
void cublas_gemm(Gpu *gpu, const Gemm *gemm);
