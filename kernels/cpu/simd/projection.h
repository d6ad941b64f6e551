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

SIMD_FUNCTION void multiply_floats(const CpuPart *part, int32_t panel, const char *input,
                                   int32_t rows, float *sums) {
    int32_t depth = part->inputs / part->interleave;
    int32_t stretches = (int32_t)DIVIDE_UP(part->panel_bytes, STRETCH_BYTES);
    int32_t stretch = DIVIDE_UP(depth, stretches);
    size_t step_bytes = part->panel_bytes / depth;
    bool one_pass = rows <= SIMD_TILE_ROWS && tile_vectors(rows) * SIMD_LANES == CPU_PANEL;
    Product product = {
        .rows = rows,
        .columns = CPU_PANEL,
        .left_stride = depth,
        .right_stride = CPU_PANEL,
        .right_format = part->format,
        .paired = part->interleave == 2,
        .sums = sums,
        .sums_stride = CPU_PANEL,
    };
    for (int32_t done = 0; done < depth; done += stretch) {
        product.depth = MIN(stretch, depth - done);
        product.left = (const float *)input + done;
        product.right = part->weights + panel * part->panel_stride + done * step_bytes;
        product.upcoming =
            product.right + (one_pass ? STREAM_LEAD_BYTES : product.depth * step_bytes);
        multiply(&product);
    }
}

// sums[rows][CPU_PANEL] = bias + product
SIMD_FUNCTION void multiply_panel(const CpuProjection *job, const CpuPart *part, int32_t panel,
                                  int32_t first_row, int32_t rows, float *sums) {
    const float *biases = part->biases + (size_t)panel * CPU_PANEL;
    for (int32_t row = 0; row < rows; row++) {
        convert(FORMAT_F32, biases, CPU_PANEL, 1, FORMAT_F32, sums + row * CPU_PANEL);
    }
    if (part->blocks.layout != NULL) {
        const CpuRounded *rounded = job->rounded + first_row;
        job->multiply_blocks(&(CpuBlockProduct){part, panel, rounded, job->rows, rows, sums});
    } else {
        size_t start = bytes_of(SIMD_ACTIVATIONS, (size_t)first_row * part->inputs);
        multiply_floats(part, panel, job->input + start, rows, sums);
    }
}

SIMD_INLINE void project_gated(const CpuProjection *job, int32_t panel, int32_t first_row,
                               int32_t rows) {
    _Alignas(CACHE_LINE) float gates[CPU_PROJECTION_ROWS][CPU_PANEL];
    _Alignas(CACHE_LINE) float ups[CPU_PROJECTION_ROWS][CPU_PANEL];
    multiply_panel(job, &job->matrix->parts[0], panel, first_row, rows, gates[0]);
    multiply_panel(job, &job->matrix->parts[1], panel, first_row, rows, ups[0]);
    int32_t width = job->matrix->outputs;
    int32_t first = panel * CPU_PANEL;
    for (int32_t row = 0; row < rows; row++) {
        size_t start = bytes_of(SIMD_ACTIVATIONS, (size_t)(first_row + row) * width);
        for (int32_t i = 0; i < CPU_PANEL && first + i < width; i += SIMD_LANES) {
            Vector gate = vector_load(gates[row] + i);
            Vector gated = gate / (1 + vector_exp(-gate)) * vector_load(ups[row] + i);
            vector_write(SIMD_ACTIVATIONS, (char *)job->output + start, first + i, width, gated);
        }
    }
}

SIMD_INLINE void project_scaled(const CpuProjection *job, int32_t panel, int32_t first_row,
                                int32_t rows) {
    const CpuPart *part = job->matrix->parts;
    float *output = (float *)job->output + (size_t)first_row * job->matrix->outputs;
    for (; panel >= part->panels; part++) {
        panel -= part->panels;
        output += part->outputs;
    }
    _Alignas(CACHE_LINE) float sums[CPU_PROJECTION_ROWS][CPU_PANEL];
    multiply_panel(job, part, panel, first_row, rows, sums[0]);
    int32_t width = part->outputs;
    int32_t first = panel * CPU_PANEL;
    for (int32_t row = 0; row < rows; row++, output += job->matrix->outputs) {
        for (int32_t i = 0; i < CPU_PANEL && first + i < width; i += SIMD_LANES) {
            Vector result = job->scale * vector_load(sums[row] + i);
            if (job->epilogue == CPU_EPILOGUE_ADD) {
                result += vector_read(FORMAT_F32, output, first + i, width);
            }
            vector_write(FORMAT_F32, output, first + i, width, result);
        }
    }
}

SIMD_FUNCTION void project_task(void *context, int32_t item, int32_t thread) {
    const CpuProjection *job = context;
    (void)thread;
    int32_t panel = item % job->matrix->panels;
    int32_t first_row = item / job->matrix->panels * CPU_PROJECTION_ROWS;
    int32_t rows = MIN(CPU_PROJECTION_ROWS, job->rows - first_row);
    if (job->epilogue == CPU_EPILOGUE_GATE) {
        project_gated(job, panel, first_row, rows);
    } else {
        project_scaled(job, panel, first_row, rows);
    }
}
