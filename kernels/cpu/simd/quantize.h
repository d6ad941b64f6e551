// Quantises activations to 8 bits for a quantised matrix. Each slice of each row is scaled by its
// largest magnitude.
//
// Shapes: [rows][inputs] -> [inputs / 32][rows] CpuQuantizedSlice
#pragma once

#include "kernels/cpu/simd/vector.h"

// The loops have a fixed length and reduce only integers, so the compiler makes vectors of them.
SIMD_INLINE void quantize_slice(const float *values, CpuQuantizedSlice *restrict quantized) {
    enum {
        HALF = CPU_SLICE / 2
    };
    // As bits, NaN is the largest size of all, so it reaches the scale and then the product.
    uint32_t largest = 0;
    for (int i = 0; i < CPU_SLICE; i++) {
        uint32_t bits = 0;
        memcpy(&bits, values + i, sizeof bits);
        largest = MAX(largest, bits & 0x7FFFFFFF);
    }
    float size = 0;
    memcpy(&size, &largest, sizeof size);
    quantized->scale = size / INT8_MAX;
    float inverse = size > 0x1p-120f ? INT8_MAX / size : 0;

    const float rounder = 0x1.8p23f; // Added to a number, leaves it rounded in the low bits.
    for (int i = 0; i < CPU_SLICE; i++) {
        float sum = values[i] * inverse + rounder;
        uint32_t bits = 0;
        memcpy(&bits, &sum, sizeof bits);
        quantized->levels[i] = (int8_t)bits;
    }
    int32_t sums[2] = {0};
    for (int i = 0; i < HALF; i++) {
        sums[0] += quantized->levels[i];
        sums[1] += quantized->levels[HALF + i];
    }
    quantized->minus_sums[0] = -sums[0];
    quantized->minus_sums[1] = -sums[1];
    quantized->minus_sums[2] = -sums[0] - sums[1];
}

SIMD_FUNCTION void quantize_in_order(const CpuProjection *job, int32_t row) {
    const CpuPiece *piece = job->pieces;
    while (piece != NULL && row >= piece->first_row + piece->row_count) {
        piece++;
    }
    const int32_t *order = cpu_matrix(piece != NULL ? piece->matrix : job->matrix)->input_order;
    size_t inputs = job->matrix->inputs;
    size_t bytes = bytes_of(SIMD_ACTIVATIONS, 1);
    for (size_t slice = 0; slice < inputs / CPU_SLICE; slice++) {
        _Alignas(CACHE_LINE) char gathered[CPU_SLICE * sizeof(float)];
        _Alignas(CACHE_LINE) float values[CPU_SLICE];
        for (size_t i = 0; i < CPU_SLICE; i++) {
            memcpy(gathered + i * bytes, job->input + (row * inputs + *order++) * bytes, bytes);
        }
        convert(SIMD_ACTIVATIONS, gathered, CPU_SLICE, 1, FORMAT_F32, values);
        quantize_slice(values, &job->quantized[slice * job->quantized_stride + row]);
    }
}

SIMD_FUNCTION void quantize_task(void *context, int32_t item, int32_t thread) {
    const CpuProjection *job = context;
    (void)thread;
    size_t inputs = job->matrix->inputs;
    int32_t end = MIN((item + 1) * CPU_ITEM_ROWS, job->rows);
    if (cpu_matrix(job->matrix)->input_order != NULL) {
        for (int32_t row = item * CPU_ITEM_ROWS; row < end; row++) {
            quantize_in_order(job, row);
        }
        return;
    }
    for (size_t slice = 0; slice < inputs / CPU_SLICE; slice++) {
        for (int32_t row = item * CPU_ITEM_ROWS; row < end; row++) {
            size_t start = bytes_of(SIMD_ACTIVATIONS, row * inputs + slice * CPU_SLICE);
            _Alignas(CACHE_LINE) float values[CPU_SLICE];
            convert(SIMD_ACTIVATIONS, job->input + start, CPU_SLICE, 1, FORMAT_F32, values);
            quantize_slice(values, &job->quantized[slice * job->quantized_stride + row]);
        }
    }
}
