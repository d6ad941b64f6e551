// Weights, as a model hands them to a backend and as it gets them back.
#pragma once

#include "kernels/quant/format.h"

// One scale for each block of `outputs` by `inputs` FP8 weights. Blocks at an edge may be partial.
typedef struct {
    const float *values; // Row-major. NULL means that every scale is 1.
    int32_t outputs;     // With no values, this and `inputs` may be 0.
    int32_t inputs;      // At least the matrix's, or a multiple of BACKEND_FP8_BLOCK_UNIT.
} Fp8Scales;

// The embedding and the head are never FP8.
typedef struct {
    HostTensor weights; // [outputs][inputs]
    HostTensor bias;    // [outputs]; `data` is NULL when there is none.
    Fp8Scales scales;   // If the weights are FORMAT_FP8.
    // Rounds float32 or 16-bit weights to FP8 as they load. An output's scale is its largest
    // magnitude / FORMAT_FP8_MAX, or 1 if all are zero. A code is weight / scale, in float32,
    // rounded.
    bool to_fp8;
    // If positive, `weights` has no data, and the backend generates weights in its format, with a
    // mean of 0 and this deviation. Those in FP8 have no scales. kernels/random_weights.h says how.
    float random_deviation;
    // If not NULL, column i of the weights, which are integers, is for input input_order[i]. The
    // quantised parts of a matrix have the same order, and either all of a group's have one or
    // none.
    const int32_t *input_order;
} MatrixPart;

typedef enum {
    MATRIX_STACKED, // The outputs of the parts, one after another.
    MATRIX_GATE_UP, // Two parts of one shape, gate then up, for project_glu.
} MatrixKind;

enum {
    MATRIX_MAX_PARTS = 3,
};

typedef struct {
    float low;
    float high;
} Bounds;

// NaN stays NaN.
#define BOUNDS_CLIP(bounds, value)                                                                 \
    ((value) < (bounds).low ? (bounds).low : (value) > (bounds).high ? (bounds).high : (value))

// A matrix's inputs are clipped, where they lie, and then each part's outputs. Only op_project_qkv,
// op_project_glu and op_project_residual do that.
typedef struct {
    int32_t parts; // Of one shape. 0 if nothing is clipped.
    Bounds input;
    Bounds outputs[MATRIX_MAX_PARTS];
} Clipping;

// What every backend's matrix begins with. The weights and biases are in a layout of its own.
typedef struct {
    int32_t inputs;
    int32_t outputs;   // Of all the parts.
    size_t bytes;      // Of the weights, as they were given.
    Clipping clipping; // For whoever loaded it to set.
    int32_t part_count;
    int32_t part_outputs[MATRIX_MAX_PARTS];
    int32_t index; // Among its instance's matrices. A group's members count on from the first's.
} Matrix;

// Likewise for matrices of one shape: one for each expert, or for each head.
typedef struct {
    Matrix member;
    int32_t count;
} MatrixGroup;

// Its shape and its index, with no weights behind them.
static inline Matrix matrix_member(const MatrixGroup *group, int32_t index) {
    Matrix member = group->member;
    member.index += index;
    return member;
}

Matrix matrix_of_parts(const MatrixPart *parts, int32_t part_count);
