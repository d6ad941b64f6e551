#include "kernels/cuda/gemm/tiling.h"

#include <math.h>

#include "config/base/numbers.h"

enum {
    TYPICAL_ROWS = 128,
};

// Measured on an H100: bytes in one clock cycle, and the cycles in which a team dequantizes a
// panel, alone and beside another.
static const double MULTIPROCESSOR_BANDWIDTH = 48;
static const double TENSOR_CORE_BYTES = 32; // Of input, multiplied by a tile's weights.
static const double CACHE_BANDWIDTH = 2500;
static const double DEQUANTIZE_ALONE = 780;
static const double DEQUANTIZE_TOGETHER = 1350;

size_t tiling_split_capacity(const Gpu *gpu) {
    return (size_t)4 * gpu->device->multiprocessors * TILE_OUTPUTS * TILE_MOST_ROWS;
}

// For a multiprocessor to take one step of each of its tiles.
static double step_cycles(const Gpu *gpu, const GpuMatrix *matrix, int32_t rows, int32_t tiles) {
    double input_bytes = (double)matrix_step_input_bytes(matrix) * rows;
    double arithmetic = input_bytes / TENSOR_CORE_BYTES;
    double loads = (matrix_step_bytes(matrix) + input_bytes) / MULTIPROCESSOR_BANDWIDTH;
    double cycles = tiles * fmax(arithmetic, loads);
    if (!matrix->is_packed) {
        return cycles;
    }
    // A warp that dequantizes also waits for its own products.
    int32_t pairs = !gpu->device->hopper || TILE_TEAMS(true, rows) > 1 ? tiles / 2 : 0;
    return fmax(cycles, pairs * (DEQUANTIZE_TOGETHER + arithmetic / 2) +
                            (tiles - 2 * pairs) * (DEQUANTIZE_ALONE + arithmetic / 2));
}

// In clock cycles, apart from the wait for the weights, which no tiling changes.
static double estimate(const Gpu *gpu, const Gemm *gemm, GemmTiling tiling) {
    const GpuMatrix *matrix = gemm->matrix;
    int32_t pair = gpu->device->hopper && tiling.rows >= TILE_PAIRED_ROWS ? 2 : 1;
    int32_t tiles = DIVIDE_UP(matrix_output_tiles(matrix), pair) *
                    DIVIDE_UP(gemm->rows, tiling.rows) * tiling.splits;
    int32_t waves = DIVIDE_UP(tiles, gpu->device->multiprocessors / pair);
    int32_t steps = DIVIDE_UP(DIVIDE_UP(matrix->inputs, matrix_step_inputs(matrix)), tiling.splits);
    int32_t endings = DIVIDE_UP(waves, TILE_TEAMS(matrix->is_packed, tiling.rows));
    double split_bytes = 4.0 * tiling.splits * gemm->rows * matrix->outputs;
    return steps * step_cycles(gpu, matrix, tiling.rows, waves) +
           endings * (1000 + 4.0 * tiling.rows) + split_bytes / CACHE_BANDWIDTH +
           750.0 * tiling.splits;
}

// Each ends in 0.
#define ITEM(rows) rows,
static const int32_t PORTABLE_ROWS[] = {FOR_EACH_PORTABLE_TILE_ROWS(ITEM) 0};

// On Hopper, FP8 with blocks is summed in another order in the smallest tile.
static int32_t sizes_ruled_out(const Gpu *gpu, const GpuMatrix *matrix) {
    return gpu->device->hopper && gpu->device->deterministic && matrix->has_fp8_blocks;
}

static const int32_t *tile_rows(const Gpu *gpu, const Gemm *gemm) {
    static const int32_t ada[] = {FOR_EACH_ADA_TILE_ROWS(ITEM) 0};
    static const int32_t dense[] = {FOR_EACH_TILE_ROWS(ITEM) 0};
    static const int32_t packed[] = {FOR_EACH_PACKED_TILE_ROWS(ITEM) 0};
    static const int32_t blocks[] = {FOR_EACH_FP8_BLOCK_TILE_ROWS(ITEM) 0};
    static const int32_t gelu[] = {FOR_EACH_GELU_TILE_ROWS(ITEM) 0};
    const GpuMatrix *matrix = gemm->matrix;
    if (!gpu->device->hopper) {
        return matrix->is_packed ? PORTABLE_ROWS : ada;
    }
    if (gemm->applies_gelu) {
        return gelu;
    }
    return matrix->is_packed        ? packed
           : matrix->has_fp8_blocks ? blocks + sizes_ruled_out(gpu, matrix)
                                    : dense;
}

static GemmTiling cheapest(const Gpu *gpu, const Gemm *gemm, int32_t least_splits,
                           int32_t most_splits) {
    GemmTiling best = {0};
    double least = INFINITY;
    for (const int32_t *rows = tile_rows(gpu, gemm); *rows > 0; rows++) {
        for (GemmTiling tiling = {*rows, least_splits}; tiling.splits <= most_splits;
             tiling.splits++) {
            double cycles = estimate(gpu, gemm, tiling);
            if (cycles < least) {
                least = cycles;
                best = tiling;
            }
        }
    }
    return best;
}

GemmTiling tiling_choose(const Gpu *gpu, const Gemm *gemm) {
    const GpuMatrix *matrix = gemm->matrix;
    if (gemm->kind != GEMM_PLAIN || gemm->applies_gelu) {
        return cheapest(gpu, gemm, 1, 1);
    }
    int32_t most_splits =
        MIN(TILE_MOST_SPLITS, DIVIDE_UP(matrix->inputs, matrix_step_inputs(matrix)));
    if (!gpu->device->deterministic) {
        size_t fitting = gpu->product_capacity / ((size_t)gemm->rows * matrix->outputs);
        return cheapest(gpu, gemm, 1, (int32_t)MIN(fitting, (size_t)most_splits));
    }
    // Only the splits change a sum, so they follow from the model alone, and fit any batch.
    Gemm typical = {.kind = GEMM_PLAIN, .matrix = matrix, .rows = TYPICAL_ROWS};
    int32_t fitting = gpu->base.limits.width / matrix->outputs;
    int32_t splits = cheapest(gpu, &typical, 1, MIN(fitting, most_splits)).splits;
    return cheapest(gpu, gemm, splits, splits);
}

// A member that needs a second tile reads its weights again, so nearly all should fit in one.
int32_t tiling_grouped_rows(const Gpu *gpu, const MatrixGroup *first, const MatrixGroup *second,
                            double mean, int32_t most) {
    static const int32_t hopper[] = {TILE_FEWEST_PACKED_ROWS, FOR_EACH_GROUPED_TILE_ROWS(ITEM) 0};
    bool are_packed = gpu_group(first)->is_packed && gpu_group(second)->is_packed;
    const int32_t *rows = !gpu->device->hopper ? PORTABLE_ROWS : are_packed ? hopper : hopper + 1;
    rows += MAX(sizes_ruled_out(gpu, gpu_group(first)), sizes_ruled_out(gpu, gpu_group(second)));
    while (rows[1] > 0 && rows[0] < fmin(mean + 2 * sqrt(mean), most)) {
        rows++;
    }
    return *rows;
}
