// The kernels for AVX2, with FMA and F16C.
#include "kernels/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SIMD_TARGET __attribute__((target("avx2,fma,f16c")))
#define SIMD_LANES 8
#define SIMD_TILE_ROWS 6
#include "kernels/cpu/simd/types.h"

SIMD_INLINE Vector vector_multiply_add(Vector left, Vector right, Vector sum) {
    return _mm256_fmadd_ps(left, right, sum);
}

SIMD_INLINE Words vector_widen(Halves halves) {
    return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
}

SIMD_INLINE Vector vector_from_f16(Halves halves) {
    return _mm256_cvtph_ps((__m128i)halves);
}

SIMD_INLINE Halves vector_to_f16(Vector vector) {
    return (Halves)_mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT);
}

#include "kernels/cpu/simd/tasks.h"

const CpuKernels cpu_kernels_avx2 = SIMD_KERNELS("AVX2");
#endif
