// The activations (sigmoid, SiLU, softplus, tanh, GELU and the GLUs), each within a few float32
// roundings of its largest term.
//
// Shapes: a vector -> a vector
// Source: GELU (Hendrycks and Gimpel, 2016, arXiv:1606.08415).
#pragma once

#include "kernels/cpu/simd/vector.h"

SIMD_INLINE Vector vector_sigmoid(Vector x) {
    return 1 / (1 + vector_exp(-x));
}

SIMD_INLINE Vector vector_silu(Vector x) {
    return x / (1 + vector_exp(-x));
}

SIMD_INLINE Vector vector_size_of(Vector x) {
    return (Vector)((Words)x & 0x7FFFFFFF);
}

// log(1 + small) is 2 atanh(ratio), whose series is quick for a ratio of at most a third.
SIMD_INLINE Vector vector_softplus(Vector x) {
    Vector small = vector_exp(-vector_size_of(x));
    Vector ratio = small / (2 + small);
    Vector series = {0};
#pragma GCC unroll 8
    for (int power = 15; power > 0; power -= 2) {
        series = vector_multiply_add(series, ratio * ratio, vector_of(2.0f / (float)power));
    }
    return vector_multiply_add(series, ratio, vector_max(vector_of(0), x));
}

// The error function is formula 7.1.26 of Abramowitz and Stegun.
SIMD_INLINE Vector vector_gelu(Vector x) {
    static const float terms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                                  0.254829592f};
    Vector t = 1 / (1 + 0.3275911f * (float)M_SQRT1_2 * vector_size_of(x));
    Vector series = {0};
#pragma GCC unroll 5
    for (int i = 0; i < 5; i++) {
        series = vector_multiply_add(series, t, vector_of(terms[i]));
    }
    Vector tail = 0.5f * t * series * vector_exp(-0.5f * x * x);
    return x * vector_select(x < 0, tail, 1 - tail);
}

SIMD_INLINE Vector vector_activate(Activation activation, Vector x) {
    if (activation == ACTIVATION_GELU_TANH) {
        // (1 + tanh(y)) / 2 is sigmoid(2 y).
        return x * vector_sigmoid((float)(M_SQRT2 * M_2_SQRTPI) * (x + 0.044715f * x * x * x));
    }
    if (activation == ACTIVATION_RELU2) {
        return vector_max(vector_of(0), x) * x;
    }
    return activation == ACTIVATION_GELU ? vector_gelu(x) : x;
}

SIMD_INLINE Vector vector_tanh(Vector x) {
    return 2 * vector_sigmoid(2 * x) - 1;
}

SIMD_INLINE Vector vector_glu(Glu glu, Vector gate, Vector up) {
    if (glu == GLU_CLAMPED) {
        gate = vector_min(vector_of(LAYER_GLU_LIMIT), gate);
        up = vector_min(vector_of(LAYER_GLU_LIMIT), vector_max(vector_of(-LAYER_GLU_LIMIT), up));
        return gate * vector_sigmoid(LAYER_GLU_SLOPE * gate) * (up + 1);
    }
    if (glu == GLU_GEGLU_ERF) {
        return vector_gelu(gate) * up;
    }
    return (glu == GLU_GEGLU ? vector_activate(ACTIVATION_GELU_TANH, gate) : vector_silu(gate)) *
           up;
}
