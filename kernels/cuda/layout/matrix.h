// Weights on the GPU.
#pragma once

#include "config/base/numbers.h"
#include "kernels/cuda/layout/packing.h"
#include "kernels/matrix.h"

enum {
    // A gated matrix holds this many rows of the gate, as many of the up projection, and so on, so
    // that one thread of a tensor-core product ends up with both numbers of a pair.
    GATE_INTERLEAVE = 8,
    MATRIX_MOST_SEGMENTS = 3,
    TILE_OUTPUTS = PANEL_OUTPUTS,
    TILE_INPUTS = 64, // Of 16 bits, or twice as many in FP8.
    TILE_ROW_BYTES = 2 * TILE_INPUTS,
    TILE_SCALES = TILE_OUTPUTS / GATE_INTERLEAVE, // Of a step in FP8 with blocks.
};

// A run of outputs that are stored in one way.
typedef struct {
    void *weights;
    Packing packing;
    int32_t first_output;
    int32_t outputs;
    int32_t *input_orders; // [member][inputs], as in MatrixPart; or NULL.
} Segment;

typedef struct {
    // Whether it is in the panels of packing.h, as with any quantised part. Otherwise its one
    // segment is [outputs][inputs], in the activation format.
    bool is_packed;
    // [outputs], or NULL. If set, the weights are FP8, and each row of input is rounded to FP8.
    float *fp8_scales;
    // Then they are [member][tile][step][TILE_SCALES] instead, and none is 0.
    bool has_fp8_blocks;
    // In runs of GATE_INTERLEAVE, unless the gate and the up projection differ in format.
    bool is_interleaved;
    Segment segments[MATRIX_MOST_SEGMENTS];
    int32_t segment_count;
    float *bias; // [members][outputs], or NULL.
    int32_t outputs;
    int32_t inputs;
    int32_t members; // More than 1 in a group: each segment holds them one after another.
} GpuMatrix;

// What a Matrix or a MatrixGroup is the start of.
typedef struct {
    MatrixGroup shape;
    GpuMatrix own;
} LoadedMatrix;

static inline const GpuMatrix *gpu_matrix(const Matrix *matrix) {
    return matrix != NULL ? &((const LoadedMatrix *)matrix)->own : NULL;
}

// That of any of its segments, or NULL.
BLOCK_FUNCTION const int8_t *matrix_codebook(const GpuMatrix *matrix) {
    for (int32_t i = 0; i < matrix->segment_count; i++) {
        if (matrix->segments[i].packing.levels == LEVELS_CODEBOOK) {
            return matrix->segments[i].packing.codebook;
        }
    }
    return NULL;
}

static inline const GpuMatrix *gpu_group(const MatrixGroup *group) {
    return gpu_matrix(&group->member);
}

// The input of a grouped GEMM is sorted by member, and each member's rows are padded to whole
// tiles. The kernel that sorts them writes this, so the host never learns who took how many.
typedef struct {
    int32_t count;
    int32_t members[];
} GroupedTiles;

// A product is summed in steps, each of which takes one load of weights.
static inline int32_t matrix_step_inputs(const GpuMatrix *matrix) {
    return matrix->is_packed || matrix->fp8_scales != NULL ? (int32_t)PANEL_INPUTS
                                                           : (int32_t)TILE_INPUTS;
}

// The largest load of weights in one step of a product.
static inline int32_t matrix_step_bytes(const GpuMatrix *matrix) {
    if (!matrix->is_packed) {
        return TILE_OUTPUTS * TILE_ROW_BYTES;
    }
    int32_t bytes = 0;
    for (int32_t i = 0; i < matrix->segment_count; i++) {
        bytes = MAX(bytes, matrix->segments[i].packing.bytes);
    }
    return bytes;
}

// The input that one step of a product loads, for each row.
static inline int32_t matrix_step_input_bytes(const GpuMatrix *matrix) {
    return matrix->is_packed ? 2 * TILE_ROW_BYTES : TILE_ROW_BYTES;
}

static inline int32_t matrix_output_tiles(const GpuMatrix *matrix) {
    int32_t tiles = 0;
    for (int32_t i = 0; i < matrix->segment_count; i++) {
        tiles += DIVIDE_UP(matrix->segments[i].outputs, TILE_OUTPUTS);
    }
    return tiles;
}
