// The CPU's layout of a matrix: panels of CPU_PANEL outputs, each one run of memory that a product
// reads from start to end. A panel is [inputs / interleave][CPU_PANEL][interleave].
//
// A panel of a gated matrix has the gate's outputs in its first half and the same outputs of the up
// projection in its second. Outputs past the last are zero.
#pragma once

#include "kernels/host.h"
#include "kernels/thread_pool.h"

enum {
    CPU_PANEL = 32,
};

struct Matrix {
    Format format;
    int32_t interleave; // 2 where one instruction multiplies pairs of inputs, or else 1.
    int32_t inputs;
    int32_t outputs; // Of one part, if it is gated.
    int32_t panels;
    size_t panel_bytes;
    float *biases; // [panels][CPU_PANEL]
    char *weights;
};

// Matrices share slabs of memory, so that small ones lie in huge pages too.
typedef struct {
    char *next;
    size_t left;
} CpuSlab;

Status cpu_matrix_load(Host *host, CpuSlab *slab, ThreadPool *threads, MatrixKind kind,
                       const MatrixPart *parts, int32_t part_count, Matrix **loaded, Error *error);

// The weights of one output of a stacked matrix.
void cpu_matrix_read(const Matrix *matrix, int32_t output, float *values);
