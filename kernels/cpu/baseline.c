// The kernels for any processor, in vectors of the width that all of them have.
#define SIMD_TARGET
#define SIMD_LANES 4
#define SIMD_TILE_ROWS 4
#include "kernels/cpu/simd/types.h"

SIMD_INLINE Vector vector_multiply_add(Vector left, Vector right, Vector sum) {
    return left * right + sum;
}

SIMD_INLINE Words vector_widen(Halves halves) {
    return __builtin_convertvector(halves, Words);
}

SIMD_INLINE Vector vector_from_f16(Halves halves) {
    Words bits = vector_widen(halves);
    Words size = bits & 0x7FFF;
    // The product mends the exponent's bias, and that of a subnormal number too.
    Words finite = (Words)((Vector)(size << 13) * 0x1p112f);
    Words special = (Words)(size >= 0x7C00) & 0x7F800000;
    return (Vector)(finite | special | (bits & 0x8000) << 16);
}

SIMD_INLINE Halves vector_to_f16(Vector vector) {
    Halves halves = {0};
    format_pack(FORMAT_F16, (const float *)&vector, SIMD_LANES, &halves);
    return halves;
}

#include "kernels/cpu/simd/tasks.h"

const CpuKernels cpu_kernels_baseline = SIMD_KERNELS("portable");
