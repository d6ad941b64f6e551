// The arithmetic on one row that the reference's operations share.
#pragma once

#include <math.h>

#include "kernels/host.h"

typedef struct {
    Matrix shape;
    float rows[]; // [outputs][inputs + 1]: the weights, then the bias.
} ReferenceMatrix;

static inline float *row_of(View view, int32_t row, int32_t width) {
    return (float *)view_address(view) + (size_t)row * width;
}

static inline size_t row_start(const Matrix *matrix, int32_t output) {
    return (size_t)output * (matrix->inputs + 1);
}

static inline float *row_weights(const Matrix *matrix, int32_t output) {
    return ((ReferenceMatrix *)matrix)->rows + row_start(matrix, output);
}

static inline double sigmoid(double value) {
    return 1 / (1 + exp(-value));
}

double row_activation(Activation activation, double x);
double row_dot(const float *left, const float *right, int32_t count);
// One output of the matrix.
double row_project(const Matrix *matrix, int32_t output, const float *input);
// Every output of the matrix.
void row_project_all(const Matrix *matrix, const float *input, float *output);
// Adds what the adapter of that row of the batch gives.
void row_adapt(const Host *host, int32_t row, Matrix matrix, const float *input, float *output);
// Both of those.
void row_project_adapted(const Host *host, int32_t row, const Matrix *matrix, const float *input,
                         float *output);
// `product` is the gates, and then the ups.
void row_glu(Glu glu, const float *product, int32_t width, float *output);
// An absent norm only copies.
void row_normalize(const Norm *norm, const float *input, int32_t width, float *output);
// Adds a sublayer's output, which it may overwrite, to that row of the residual.
void row_update(const ResidualUpdate *update, int32_t row, float *output, int32_t hidden);
