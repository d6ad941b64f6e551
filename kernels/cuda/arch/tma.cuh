// Describes an array of 16-bit numbers to Hopper's tensor memory accelerator (TMA), which copies
// one box of it at a time.
//
// Shapes: [layers][rows][columns], in boxes of 32 or 64 columns
// Source: cuTensorMapEncodeTiled, in CUDA's driver API.
#pragma once

#include <cuda.h>

#include "kernels/cuda/runtime/device.cuh"

struct TmaExtent {
    int columns;
    int rows;
    int layers;              // 0 for two dimensions.
    size_t layer_stride = 0; // In numbers. 0 if each layer follows the one before.
};

// Loads past the edge of `whole` give zeros, and stores there are dropped.
inline CUtensorMap
make_tma_descriptor(Gpu *gpu, const void *numbers, int row_stride, TmaExtent whole, TmaExtent box,
                    CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
    cuuint64_t sizes[] = {cuuint64_t(whole.columns), cuuint64_t(whole.rows),
                          cuuint64_t(whole.layers)};
    cuuint64_t row_bytes = row_stride * sizeof(uint16_t);
    cuuint64_t layer_bytes = whole.layer_stride * sizeof(uint16_t);
    cuuint64_t strides[] = {row_bytes, layer_bytes > 0 ? layer_bytes : row_bytes * whole.rows};
    cuuint32_t box_sizes[] = {cuuint32_t(box.columns), cuuint32_t(box.rows), 1};
    cuuint32_t steps[] = {1, 1, 1};
    CUtensorMap map;
    CUresult result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        gpu->device->encode_tensor_map)(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, whole.layers > 0 ? 3 : 2, const_cast<void *>(numbers),
        sizes, strides, box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
        box.columns == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B, promotion,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS) {
        gpu_fail(gpu->device, "launch a kernel", "the driver refused an array's shape");
    }
    return map;
}

__device__ inline void prefetch_tma_descriptor(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}
