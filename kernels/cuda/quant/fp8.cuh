// Conversions to and from FP8 (E4M3), and the scale of a row: its largest magnitude over 448.
//
// Source: FP8 Formats for Deep Learning (Micikevicius et al., 2022, arXiv:2209.05433).
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/runtime/device.cuh"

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

// The bits of the largest size in each half of a word. They rank as the sizes do.
__device__ inline uint32_t larger_sizes(uint32_t sizes, uint4 eight) {
    for (uint32_t pair : {eight.x, eight.y, eight.z, eight.w}) {
        sizes = __vmaxu2(sizes, pair & 0x7FFF7FFF);
    }
    return sizes;
}

// Of eight numbers in 16 bits, times the inverse of their row's scale.
__device__ inline uint2 round_to_fp8(Format format, uint4 pairs, float factor) {
    Eight scaled = Eight::unpack(format, pairs) * factor;
    return {pack_fp8(scaled.low), pack_fp8(scaled.high)};
}

// For a block that holds one row, from each thread's larger_sizes. Returns the scale's inverse.
__device__ inline float publish_row_scale(Format format, uint32_t sizes, float *scales) {
    uint32_t largest = block_reduce(max(sizes & 0xFFFF, sizes >> 16), Max());
    float scale = largest > 0 ? unpack_pair(format, largest).x / FORMAT_FP8_MAX : 1;
    if (threadIdx.x == 0) {
        scales[blockIdx.x] = scale;
    }
    return 1 / scale;
}
