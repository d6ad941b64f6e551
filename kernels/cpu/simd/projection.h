// Rows times one panel of a matrix, and what becomes of the product while it is still in the cache.
#pragma once

#include "kernels/cpu/simd/product.h"

enum {
    // Of a panel, that every row passes over before the next: half of a first-level cache.
    STRETCH_BYTES = 16 << 10,
    // How far ahead to fetch when one pass reads the panel, as fast as memory can give it. Several
    // passes share the fetching of the next stretch.
    STREAM_LEAD_BYTES = 3 << 10,
};

// The only kernel that knows how weights are stored.
SIMD_FUNCTION void multiply_panel(const Matrix *matrix, int32_t panel, const char *input,
                                  int32_t rows, float *sums) {
    int32_t depth = matrix->inputs / matrix->interleave;
    int32_t stretches = (int32_t)DIVIDE_UP(matrix->panel_bytes, STRETCH_BYTES);
    int32_t stretch = DIVIDE_UP(depth, stretches);
    size_t step_bytes = matrix->panel_bytes / depth;
    bool one_pass = rows <= SIMD_TILE_ROWS && tile_vectors(rows) * SIMD_LANES == CPU_PANEL;
    Product product = {
        .rows = rows,
        .columns = CPU_PANEL,
        .left_stride = depth,
        .right_stride = CPU_PANEL,
        .right_format = matrix->format,
        .paired = matrix->interleave == 2,
        .sums = sums,
        .sums_stride = CPU_PANEL,
    };
    for (int32_t done = 0; done < depth; done += stretch) {
        product.depth = MIN(stretch, depth - done);
        product.left = (const float *)input + done;
        product.right = matrix->weights + panel * matrix->panel_bytes + done * step_bytes;
        product.upcoming =
            product.right + (one_pass ? STREAM_LEAD_BYTES : product.depth * step_bytes);
        multiply(&product);
    }
}

SIMD_INLINE void finish_gated(const CpuProjection *job, int32_t panel, size_t row,
                              const float *sums) {
    enum {
        HALF = CPU_PANEL / 2
    };
    int32_t width = job->matrix->outputs;
    char *output = (char *)job->output + bytes_of(SIMD_ACTIVATIONS, row * width);
    for (int32_t i = 0; i < HALF && panel * HALF + i < width; i += SIMD_LANES) {
        Vector gate = vector_load(sums + i);
        Vector gated = gate / (1 + vector_exp(-gate)) * vector_load(sums + HALF + i);
        vector_write(SIMD_ACTIVATIONS, output, panel * HALF + i, width, gated);
    }
}

SIMD_INLINE void finish_scaled(const CpuProjection *job, int32_t panel, size_t row,
                               const float *sums) {
    int32_t width = job->matrix->outputs;
    int32_t first = panel * CPU_PANEL;
    float *output = (float *)job->output + row * width;
    for (int32_t i = 0; i < CPU_PANEL && first + i < width; i += SIMD_LANES) {
        Vector result = job->scale * vector_load(sums + i);
        if (job->epilogue == CPU_EPILOGUE_ADD) {
            result += vector_read(FORMAT_F32, output, first + i, width);
        }
        vector_write(FORMAT_F32, output, first + i, width, result);
    }
}

SIMD_FUNCTION void project_task(void *context, int32_t item, int32_t thread) {
    const CpuProjection *job = context;
    const Matrix *matrix = job->matrix;
    (void)thread;
    int32_t panel = item % matrix->panels;
    int32_t first_row = item / matrix->panels * CPU_PROJECTION_ROWS;
    int32_t rows = MIN(CPU_PROJECTION_ROWS, job->rows - first_row);

    _Alignas(CACHE_LINE) float sums[CPU_PROJECTION_ROWS][CPU_PANEL];
    const float *biases = matrix->biases + (size_t)panel * CPU_PANEL;
    for (int32_t row = 0; row < rows; row++) {
        convert(FORMAT_F32, biases, CPU_PANEL, 1, FORMAT_F32, sums[row]);
    }
    const char *input = job->input + bytes_of(SIMD_ACTIVATIONS, (size_t)first_row * matrix->inputs);
    multiply_panel(matrix, panel, input, rows, sums[0]);
    for (int32_t row = 0; row < rows; row++) {
        if (job->epilogue == CPU_EPILOGUE_GATE) {
            finish_gated(job, panel, first_row + row, sums[row]);
        } else {
            finish_scaled(job, panel, first_row + row, sums[row]);
        }
    }
}
