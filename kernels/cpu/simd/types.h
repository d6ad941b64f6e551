// The headers in this folder are the CPU's kernels, compiled once for each instruction set. The
// set's own file defines
//
//   SIMD_TARGET     the attribute that lets a function use the set
//   SIMD_LANES      floats in a vector: 4, 8 or 16
//   SIMD_TILE_ROWS  rows whose sums, two vectors each, fit in the registers: at most 8
//   SIMD_PAIRS      if activations are bfloat16, and are multiplied in pairs
//
// then includes this header, defines the few primitives that C's operators lack, and includes
// tasks.h.
#pragma once

#include "kernels/cpu/kernels.h"

#define SIMD_FUNCTION static SIMD_TARGET
// Always inlined, so that a constant argument selects code and an array can live in registers.
#define SIMD_INLINE static inline SIMD_TARGET __attribute__((always_inline))

#ifdef SIMD_PAIRS
#define SIMD_ACTIVATIONS FORMAT_BF16
#else
#define SIMD_ACTIVATIONS FORMAT_F32
#endif

enum {
    CACHE_LINE = 64,
};

typedef float Vector __attribute__((vector_size(4 * SIMD_LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * SIMD_LANES)));
typedef int32_t Mask __attribute__((vector_size(4 * SIMD_LANES))); // What a comparison gives.
typedef uint16_t Halves __attribute__((vector_size(2 * SIMD_LANES)));
typedef uint8_t Octets __attribute__((vector_size(SIMD_LANES)));
