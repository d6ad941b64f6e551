// Numbers in FP8, which have four bits of exponent and three of mantissa.
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/device.cuh"

// Rounds to nearest, and saturates.
__device__ inline uint32_t pack_fp8(float4 four) {
    return __nv_fp8x4_e4m3(four).__x;
}

// To float16, exactly.
__device__ inline uint4 widen_fp8(uint2 eight) {
    auto pair = [](uint32_t codes) {
        __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(uint16_t(codes), __NV_E4M3);
        return halves.x | uint32_t(halves.y) << 16;
    };
    return {pair(eight.x), pair(eight.x >> 16), pair(eight.y), pair(eight.y >> 16)};
}
