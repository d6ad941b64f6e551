// The CPU's layout of a matrix. Each part keeps its own format, FP8 aside, in panels of CPU_PANEL
// outputs, each one run of memory that a product reads from start to end. Outputs past the last are
// zero.
//
// A panel of floats is [inputs / interleave][CPU_PANEL][interleave]. block_panel.h describes one of
// quantised weights.
#pragma once

#include "kernels/cpu/block_panel.h"
#include "kernels/host.h"
#include "kernels/thread_pool.h"

typedef struct {
    Format format;
    int32_t interleave; // 2 where one instruction multiplies pairs of floats, or else 1.
    BlockPanel blocks;  // Its `layout` is NULL for floats.
    int32_t inputs;
    int32_t outputs;
    int32_t panels;
    size_t panel_bytes;
    size_t panel_stride; // A gate's panels alternate with those of its up projection.
    float *biases;       // [panels][CPU_PANEL]
    char *weights;
} CpuPart;

typedef struct {
    Matrix shape;
    int32_t panels;       // Of all the parts.
    bool is_quantized;    // In any part.
    int32_t *input_order; // Of the quantised parts, as in MatrixPart.
    CpuPart parts[];
} CpuMatrix;

static inline const CpuMatrix *cpu_matrix(const Matrix *matrix) {
    return (const CpuMatrix *)matrix;
}

// Matrices share slabs of memory, so that small ones lie in huge pages too.
typedef struct {
    char *next;
    size_t left;
} CpuSlab;

// As in Instance.
float cpu_matrix_growth(const Instance *instance, Format format);

Status cpu_matrix_load(Host *host, CpuSlab *slab, ThreadPool *threads, MatrixKind kind,
                       const MatrixPart *parts, int32_t part_count, Matrix **loaded, Error *error);

// The weights of one output of a matrix of one part.
void cpu_matrix_read(const Matrix *matrix, int32_t output, float *values);
