#include "kernels/cuda/tiling.h"

#include <math.h>

#include "config/base/numbers.h"

enum {
    LARGEST_TILE_ROWS = 256,
    PORTABLE_BLOCKS_PER_MULTIPROCESSOR = 3,
};

// In one clock cycle: bytes, bytes, and weights.
static const double MULTIPROCESSOR_BANDWIDTH = 48;
static const double CACHE_BANDWIDTH = 2500;
static const double UNPACKING_RATE = 32;

size_t tiling_split_capacity(const Gpu *gpu) {
    return (size_t)4 * gpu->multiprocessors * TILE_OUTPUTS * LARGEST_TILE_ROWS;
}

// In clock cycles, apart from the wait for the weights, which no tiling changes.
static double estimate(const Gpu *gpu, const Matmul *matmul, Tiling tiling) {
    const Matrix *matrix = matmul->matrix;
    int32_t pair = gpu->hopper && tiling.rows >= TILE_PAIRED_ROWS ? 2 : 1;
    int32_t tiles = DIVIDE_UP(matrix_output_tiles(matrix), pair) *
                    DIVIDE_UP(matmul->rows, tiling.rows) * tiling.splits;
    int32_t at_once = gpu->hopper ? 1 : PORTABLE_BLOCKS_PER_MULTIPROCESSOR;
    int32_t waves = at_once * DIVIDE_UP(tiles, at_once * gpu->multiprocessors / pair);
    int32_t inputs = matrix_step_inputs(matrix);
    int32_t steps = DIVIDE_UP(DIVIDE_UP(matrix->inputs, inputs), tiling.splits);
    double arithmetic = inputs * tiling.rows / 16.0;
    if (matrix->is_packed) {
        arithmetic = fmax(arithmetic, inputs * TILE_OUTPUTS / UNPACKING_RATE);
    }
    double loads =
        (matrix_step_bytes(matrix) + 2.0 * inputs * tiling.rows) / MULTIPROCESSOR_BANDWIDTH;
    double ending = 1000 + 4.0 * tiling.rows;
    double split_bytes = 4.0 * tiling.splits * matmul->rows * matrix->outputs;
    return waves * (steps * fmax(arithmetic, loads) + ending) + split_bytes / CACHE_BANDWIDTH +
           200.0 * tiling.splits;
}

// Ends in 0.
static const int32_t *tile_rows(const Gpu *gpu, const Matrix *matrix) {
#define ITEM(rows) rows,
    static const int32_t dense[] = {FOR_EACH_TILE_ROWS(ITEM) 0};
    static const int32_t packed[] = {FOR_EACH_PACKED_TILE_ROWS(ITEM) 0};
    static const int32_t portable[] = {FOR_EACH_PORTABLE_TILE_ROWS(ITEM) 0};
    if (!gpu->hopper) {
        return portable;
    }
    return matrix->is_packed ? packed : dense;
}

Tiling tiling_choose(const Gpu *gpu, const Matmul *matmul) {
    const Matrix *matrix = matmul->matrix;
    size_t fitting = gpu->product_capacity / ((size_t)matmul->rows * matrix->outputs);
    int32_t most_splits =
        MIN(TILE_MOST_SPLITS, DIVIDE_UP(matrix->inputs, matrix_step_inputs(matrix)));
    most_splits = matmul->kind == MATMUL_PLAIN ? (int32_t)MIN(fitting, (size_t)most_splits) : 1;

    Tiling best = {0};
    double least = INFINITY;
    for (const int32_t *rows = tile_rows(gpu, matrix); *rows > 0; rows++) {
        for (Tiling tiling = {*rows, 1}; tiling.splits <= most_splits; tiling.splits++) {
            double cycles = estimate(gpu, matmul, tiling);
            if (cycles < least) {
                least = cycles;
                best = tiling;
            }
        }
    }
    return best;
}
