// What scaled FP8 numbers stand for.
#pragma once

#include "kernels/device.h"
#include "kernels/matrix.h"

static inline bool fp8_is_used(const MatrixPart *part) {
    return part->to_fp8 || part->weights.format == FORMAT_FP8;
}

// The scale that `to_fp8` gives these numbers.
float fp8_choose_scale(const float *values, int32_t count);

// The scale of one of a part's FORMAT_FP8 weights.
float fp8_stored_scale(const MatrixPart *part, int32_t output, int32_t input);

// Rounds a row as MatrixPart's `to_fp8` says, and multiplies each code by the scale again.
void fp8_round_row(float *values, int32_t count);

// The weights of one output of a part in any format, after its scales or its rounding, and in
// the inputs' own order.
void fp8_read_weights(const MatrixPart *part, int32_t output, float *weights);
