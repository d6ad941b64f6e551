// How a sequence's rows become one vector: they are pooled, and then pass through a head.
#pragma once

#include "kernels/layers.h"

enum {
    POOLING_MAX_LAYERS = 4,
    POOLING_MAX_WIDTH = 8192, // Of the rows, and of each layer's outputs.
};

typedef enum {
    DENSE_IDENTITY,
    DENSE_TANH,
    DENSE_GELU, // As ACTIVATION_GELU.
    DENSE_RELU,
    DENSE_SILU,
} DenseActivation;

// norm(activation(weights * input + bias)), all in float32. A head sees one row of each sequence,
// so its cost is slight, and its weights are kept as they came.
typedef struct {
    View weights; // [outputs][inputs]
    View bias;    // [outputs], or absent.
    int32_t outputs;
    DenseActivation activation;
    Norm norm; // A LayerNorm, or absent.
} DenseLayer;

typedef struct {
    bool takes_max; // Of each column, and not its mean.
    View earlier;   // [sequences][hidden] float32: each slot's sums or maxima, between steps.
    DenseLayer layers[POOLING_MAX_LAYERS];
    int32_t layer_count;
} PoolingHead;
