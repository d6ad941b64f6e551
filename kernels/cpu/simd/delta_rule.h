// What a token does to a head's state in linear attention. Prefills too go a token at a time: it is
// a small share of a CPU's step, and a row's bits then do not depend on its chunk.
//
// The values of a state do not mix, so a head's state is cut into strips of them. Each is one run
// of memory, [key][value], that stays in the first-level cache for both of a token's passes.
//
// Shapes: q, k, decay [key]; v [value]; state [key][value] -> [value]
// Source: kernels/linear_attention.h.
#pragma once

#include "kernels/cpu/simd/rows.h"

enum {
    STRIP_VECTORS = 4,
};

// One head of one token.
typedef struct {
    _Alignas(CACHE_LINE) float parts[LINEAR_VALUE + 1][LAYER_MAX_MAMBA_KEY_SIZE];
    float decays[LAYER_MAX_MAMBA_KEY_SIZE];
    float decayed_key[LAYER_MAX_MAMBA_KEY_SIZE];
    float result[LAYER_MAX_DELTA_SIZE];
    float beta;
    bool recalls; // What the state gives for the key is taken from the value, as in a delta rule.
} DeltaToken;

// The strip of `width` values from `first`. They take `vectors`, which is a constant.
SIMD_INLINE void update_strip(DeltaToken *token, float *state, int32_t keys, int32_t first,
                              int32_t width, int vectors) {
    float *strip = state + first * keys;
    Vector changes[STRIP_VECTORS] = {0};
    for (int32_t key = 0; key < keys && token->recalls; key++) {
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            Vector kept = vector_read(FORMAT_F32, strip + key * width, v * SIMD_LANES, width);
            changes[v] = vector_multiply_add(vector_of(token->decayed_key[key]), kept, changes[v]);
        }
    }
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) {
        Vector value = vector_load(token->parts[LINEAR_VALUE] + first + v * SIMD_LANES);
        changes[v] = token->beta * (value - changes[v]);
    }
    Vector sums[STRIP_VECTORS] = {0};
    for (int32_t key = 0; key < keys; key++) {
        Vector decay = vector_of(token->decays[key]);
        Vector own_key = vector_of(token->parts[LINEAR_KEY][key]);
        Vector query = vector_of(token->parts[LINEAR_QUERY][key]);
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            Vector kept = vector_read(FORMAT_F32, strip + key * width, v * SIMD_LANES, width);
            kept = vector_multiply_add(own_key, changes[v], decay * kept);
            vector_write(FORMAT_F32, strip + key * width, v * SIMD_LANES, width, kept);
            sums[v] = vector_multiply_add(query, kept, sums[v]);
        }
    }
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) {
        vector_store(token->result + first + v * SIMD_LANES, sums[v]);
    }
}

SIMD_FUNCTION void update_state(DeltaToken *token, float *state, int32_t keys, int32_t size) {
    const int32_t wide = STRIP_VECTORS * SIMD_LANES;
    int32_t first = 0;
    for (; first + wide <= size; first += wide) {
        update_strip(token, state, keys, first, wide, STRIP_VECTORS);
    }
    for (; first < size; first += SIMD_LANES) {
        update_strip(token, state, keys, first, MIN(SIMD_LANES, size - first), 1);
    }
}
