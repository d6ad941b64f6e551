#include "kernels/cuda/tiling.h"

#include <math.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

enum {
    LARGEST_TILE_ROWS = 256,
};

// Bytes in one clock cycle.
static const double MULTIPROCESSOR_BANDWIDTH = 48;
static const double CACHE_BANDWIDTH = 2500;

size_t tiling_split_capacity(const Gpu *gpu) {
    return (size_t)4 * gpu->multiprocessors * TILE_OUTPUTS * LARGEST_TILE_ROWS;
}

// In clock cycles, apart from the wait for the weights, which no tiling changes.
static double estimate(const Gpu *gpu, const Matmul *matmul, Tiling tiling) {
    const Matrix *matrix = matmul->matrix;
    int32_t pair = tiling.rows >= TILE_PAIRED_ROWS ? 2 : 1;
    int32_t tiles = DIVIDE_UP(matrix->outputs, pair * TILE_OUTPUTS) *
                    DIVIDE_UP(matmul->rows, tiling.rows) * tiling.splits;
    int32_t waves = DIVIDE_UP(tiles, gpu->multiprocessors / pair);
    int32_t steps = DIVIDE_UP(DIVIDE_UP(matrix->inputs, TILE_INPUTS), tiling.splits);
    double arithmetic = 4.0 * tiling.rows;
    double loads = 2.0 * TILE_INPUTS * (TILE_OUTPUTS + tiling.rows) / MULTIPROCESSOR_BANDWIDTH;
    double ending = 1000 + 4.0 * tiling.rows;
    double split_bytes = 4.0 * tiling.splits * matmul->rows * matrix->outputs;
    return waves * (steps * fmax(arithmetic, loads) + ending) + split_bytes / CACHE_BANDWIDTH +
           200.0 * tiling.splits;
}

Tiling tiling_choose(const Gpu *gpu, const Matmul *matmul) {
#define ITEM(rows) rows,
    static const int32_t tile_rows[] = {FOR_EACH_TILE_ROWS(ITEM)};
    size_t fitting = gpu->product_capacity / ((size_t)matmul->rows * matmul->matrix->outputs);
    int32_t most_splits = MIN(TILE_MOST_SPLITS, DIVIDE_UP(matmul->matrix->inputs, TILE_INPUTS));
    most_splits = matmul->kind == MATMUL_PLAIN ? (int32_t)MIN(fitting, (size_t)most_splits) : 1;

    Tiling best = {0};
    double least = INFINITY;
    for (size_t i = 0; i < COUNT_OF(tile_rows); i++) {
        for (Tiling tiling = {tile_rows[i], 1}; tiling.splits <= most_splits; tiling.splits++) {
            double cycles = estimate(gpu, matmul, tiling);
            if (cycles < least) {
                least = cycles;
                best = tiling;
            }
        }
    }
    return best;
}
