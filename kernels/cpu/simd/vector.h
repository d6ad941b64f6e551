// Arithmetic on vectors, and their way to and from memory. No address need be aligned.
#pragma once

#include <math.h>
#include <string.h>

#include "config/base/numbers.h"
#include "kernels/cpu/simd/types.h"

// format_bytes, where the compiler can see it.
SIMD_INLINE size_t bytes_of(Format format, size_t count) {
    return count * (format == FORMAT_F32 ? 4 : format == FORMAT_FP8 ? 1 : 2);
}

SIMD_INLINE Vector vector_of(float value) {
    return value - (Vector){0};
}

SIMD_INLINE Vector vector_select(Mask mask, Vector chosen, Vector otherwise) {
    return (Vector)((mask & (Mask)chosen) | (~mask & (Mask)otherwise));
}

// Each gives `right` where `left` is NaN.
SIMD_INLINE Vector vector_max(Vector left, Vector right) {
    return vector_select(left > right, left, right);
}

SIMD_INLINE Vector vector_min(Vector left, Vector right) {
    return vector_select(left < right, left, right);
}

// first, first + 1, and so on.
SIMD_INLINE Mask vector_count_from(int32_t first) {
    static const int32_t counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Mask lanes;
    memcpy(&lanes, counting, sizeof lanes);
    return lanes + first;
}

SIMD_INLINE float vector_sum(Vector vector) {
    float sum = 0;
    for (int lane = 0; lane < SIMD_LANES; lane++) {
        sum += vector[lane];
    }
    return sum;
}

SIMD_INLINE float vector_largest(Vector vector) {
    float largest = vector[0];
    for (int lane = 1; lane < SIMD_LANES; lane++) {
        largest = MAX(largest, vector[lane]);
    }
    return largest;
}

// Within a few float32 roundings for powers from -64 to 64. Above, it stops growing; below, it is
// 0, which keeps slow subnormal numbers out of what follows.
SIMD_INLINE Vector vector_exp(Vector power) {
    const float limit = 64;
    const float rounder = 0x1.8p23f; // Added to a number, leaves it rounded in the low bits.
    Vector clamped = vector_min(vector_of(limit), vector_max(vector_of(-limit), power));
    // power = twos * ln 2 + rest, with ln 2 in two parts of which the first multiplies exactly.
    Vector rounded = vector_multiply_add(clamped, vector_of((float)M_LOG2E), vector_of(rounder));
    Vector twos = rounded - rounder;
    Vector rest = vector_multiply_add(twos, vector_of(-0x1.63p-1f), clamped);
    rest = vector_multiply_add(twos, vector_of((float)(0x1.63p-1 - M_LN2)), rest);

    static const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    Vector series = vector_of(1.0f / 720);
#pragma GCC unroll 6
    for (int i = 0; i < 6; i++) {
        series = vector_multiply_add(series, rest, vector_of(taylor[i]));
    }
    Vector scale = (Vector)(((Words)rounded + 127) << 23);
    return vector_select(power < -limit, vector_of(0), series * scale);
}

SIMD_INLINE Vector vector_load(const float *address) {
    Vector vector;
    memcpy(&vector, address, sizeof vector);
    return vector;
}

SIMD_INLINE void vector_store(float *address, Vector vector) {
    memcpy(address, &vector, sizeof vector);
}

// In float16's fields, the bits of an FP8 number stand for a 256th of it. Only a NaN carries into
// the exponent's top bit.
SIMD_INLINE Vector vector_load_fp8(const void *address) {
    Octets octets;
    memcpy(&octets, address, sizeof octets);
    Halves codes = __builtin_convertvector(octets, Halves);
    Halves size = (codes & 0x7F) << 7;
    return 256 * vector_from_f16((codes & 0x80) << 8 | size | ((size + 0x80) & 0x4000));
}

SIMD_INLINE Vector vector_unpack(Format format, const void *address) {
    if (format == FORMAT_FP8) {
        return vector_load_fp8(address);
    }
    if (format == FORMAT_F32) {
        return vector_load(address);
    }
    Halves halves;
    memcpy(&halves, address, sizeof halves);
    return format == FORMAT_F16 ? vector_from_f16(halves) : (Vector)(vector_widen(halves) << 16);
}

SIMD_INLINE Halves vector_to_bf16(Vector vector) {
    Words bits = (Words)vector;
    Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    Words is_nan = (Words)((bits & 0x7FFFFFFF) > 0x7F800000);
    return __builtin_convertvector(rounded | is_nan, Halves);
}

// Not to FP8.
SIMD_INLINE void vector_pack(Format format, void *address, Vector vector) {
    if (format == FORMAT_F32) {
        vector_store(address, vector);
        return;
    }
    Halves halves = format == FORMAT_F16 ? vector_to_f16(vector) : vector_to_bf16(vector);
    memcpy(address, &halves, sizeof halves);
}

// The vector at `index` of an array of `count` numbers. Lanes past the end are 0.
SIMD_INLINE Vector vector_read(Format format, const void *array, int32_t index, int32_t count) {
    const char *address = (const char *)array + bytes_of(format, index);
    if (index + SIMD_LANES <= count) {
        return vector_unpack(format, address);
    }
    float last[SIMD_LANES] = {0};
    memcpy(last, address, bytes_of(format, count - index));
    return vector_unpack(format, last);
}

// Lanes past the end are not written.
SIMD_INLINE void vector_write(Format format, void *array, int32_t index, int32_t count,
                              Vector vector) {
    char *address = (char *)array + bytes_of(format, index);
    if (index + SIMD_LANES <= count) {
        vector_pack(format, address, vector);
        return;
    }
    float last[SIMD_LANES];
    vector_pack(format, last, vector);
    memcpy(address, last, bytes_of(format, count - index));
}

// output = scale * input, for `count` numbers.
SIMD_INLINE void convert(Format input_format, const void *input, int32_t count, float scale,
                         Format output_format, void *output) {
    for (int32_t i = 0; i < count; i += SIMD_LANES) {
        Vector vector = scale * vector_read(input_format, input, i, count);
        vector_write(output_format, output, i, count, vector);
    }
}
