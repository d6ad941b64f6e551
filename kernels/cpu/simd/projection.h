// Rows times one panel of a matrix, and the epilogue (bias, activation, GLU or residual) while
// the product is still in the cache.
//
// Shapes: input [up to 128 rows][inputs] x a panel [inputs][32] -> [rows][32]
// Source: SwiGLU (Shazeer, 2020, arXiv:2002.05202).
#pragma once

#include "kernels/cpu/simd/activation.h"
#include "kernels/cpu/simd/gemm.h"
#include "kernels/cpu/simd/rows.h"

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
    SimdGemm product = {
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
        gemm(&product);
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
        const CpuQuantizedSlice *quantized = job->quantized + first_row;
        job->quantized_gemm(
            &(CpuQuantizedGemm){part, panel, quantized, job->quantized_stride, rows, sums});
    } else {
        size_t start = bytes_of(SIMD_ACTIVATIONS, (size_t)first_row * part->inputs);
        multiply_floats(part, panel, job->input + start, rows, sums);
    }
}

SIMD_INLINE void project_glu(const CpuProjection *job, CpuPiece piece, int32_t panel) {
    _Alignas(CACHE_LINE) float gates[CPU_PROJECTION_ROWS][CPU_PANEL];
    _Alignas(CACHE_LINE) float ups[CPU_PROJECTION_ROWS][CPU_PANEL];
    const CpuPart *parts = cpu_matrix(piece.matrix)->parts;
    multiply_panel(job, &parts[0], panel, piece.first_row, piece.row_count, gates[0]);
    multiply_panel(job, &parts[1], panel, piece.first_row, piece.row_count, ups[0]);
    int32_t width = parts[0].outputs;
    int32_t first = panel * CPU_PANEL;
    for (int32_t row = 0; row < piece.row_count; row++) {
        size_t start = bytes_of(SIMD_ACTIVATIONS, (size_t)(piece.first_row + row) * width);
        for (int32_t i = 0; i < CPU_PANEL && first + i < width; i += SIMD_LANES) {
            Vector gated =
                vector_glu(job->glu, vector_load(gates[row] + i), vector_load(ups[row] + i));
            vector_write(SIMD_ACTIVATIONS, (char *)job->output + start, first + i, width, gated);
        }
    }
}

// `activates` is a constant.
SIMD_INLINE void project_stacked(const CpuProjection *job, CpuPiece piece, int32_t panel,
                                 bool activates) {
    Format format = activates ? SIMD_ACTIVATIONS : FORMAT_F32;
    size_t row_bytes = bytes_of(format, piece.matrix->outputs);
    const CpuPart *part = cpu_matrix(piece.matrix)->parts;
    char *output = (char *)job->output + piece.first_row * row_bytes;
    for (; panel >= part->panels; part++) {
        panel -= part->panels;
        output += bytes_of(format, part->outputs);
    }
    _Alignas(CACHE_LINE) float sums[CPU_PROJECTION_ROWS][CPU_PANEL];
    multiply_panel(job, part, panel, piece.first_row, piece.row_count, sums[0]);
    int32_t width = part->outputs;
    int32_t first = panel * CPU_PANEL;
    for (int32_t row = 0; row < piece.row_count; row++, output += row_bytes) {
        for (int32_t i = 0; i < CPU_PANEL && first + i < width; i += SIMD_LANES) {
            Vector result = vector_load(sums[row] + i);
            result = activates ? vector_activate(job->activation, result) : job->scale * result;
            if (job->epilogue == CPU_EPILOGUE_ADD) {
                result += vector_read(format, output, first + i, width);
            } else if (job->cap != 0) {
                result = job->cap * vector_tanh(result / job->cap);
            }
            vector_write(format, output, first + i, width, result);
        }
    }
}

SIMD_INLINE CpuPiece piece_at(const CpuProjection *job, int32_t index) {
    if (job->pieces != NULL) {
        return job->pieces[index];
    }
    int32_t first_row = index * CPU_PROJECTION_ROWS;
    return (CpuPiece){job->matrix, first_row, MIN(CPU_PROJECTION_ROWS, job->rows - first_row)};
}

SIMD_FUNCTION void project_task(void *context, int32_t item, int32_t thread) {
    const CpuProjection *job = context;
    (void)thread;
    int32_t panel = item % cpu_item_panels(job);
    CpuPiece piece = piece_at(job, item / cpu_item_panels(job));
    if (job->epilogue == CPU_EPILOGUE_GLU) {
        project_glu(job, piece, panel);
    } else if (job->epilogue == CPU_EPILOGUE_ACTIVATE) {
        project_stacked(job, piece, panel, true);
    } else {
        project_stacked(job, piece, panel, false);
    }
}

SIMD_FUNCTION void finish_task(void *context, int32_t item, int32_t thread) {
    const CpuFinishing *job = context;
    (void)thread;
    int32_t width = job->width;
    int32_t parts = job->epilogue == CPU_EPILOGUE_GLU ? 2 : 1;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(job->host, item); row++) {
        const float *product = job->host->product + (size_t)row * parts * width;
        char *output = (char *)job->output + bytes_of(SIMD_ACTIVATIONS, (size_t)row * width);
        for (int32_t i = 0; i < width; i += SIMD_LANES) {
            Vector result =
                vector_activate(job->activation, vector_read(FORMAT_F32, product, i, width));
            if (job->epilogue == CPU_EPILOGUE_GLU) {
                result = vector_glu(job->glu, result,
                                    vector_read(FORMAT_F32, product + width, i, width));
            }
            vector_write(SIMD_ACTIVATIONS, output, i, width, result);
        }
    }
}

SIMD_FUNCTION void modulate_task(void *context, int32_t item, int32_t thread) {
    const CpuFinishing *job = context;
    const LayerEmbedding *embedding = job->embedding;
    const float *weight = view_address(embedding->norm.weight);
    int32_t width = job->width;
    (void)thread;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(job->host, item); row++) {
        size_t start = ((size_t)row * embedding->layers + embedding->layer) * width;
        const float *embedded = (const float *)view_address(embedding->embedded) + start;
        const char *projected =
            (const char *)view_address(embedding->projected) + bytes_of(SIMD_ACTIVATIONS, start);
        const float *product = job->host->product + (size_t)row * width;
        char *output = (char *)job->output + bytes_of(SIMD_ACTIVATIONS, (size_t)row * width);
        float scale = norm_scale(&embedding->norm, SIMD_ACTIVATIONS, projected, width, 0);
        for (int32_t i = 0; i < width; i += SIMD_LANES) {
            Vector own = scale * vector_read(SIMD_ACTIVATIONS, projected, i, width) *
                             vector_read(FORMAT_F32, weight, i, width) +
                         vector_read(FORMAT_F32, embedded, i, width);
            vector_write(SIMD_ACTIVATIONS, output, i, width,
                         vector_glu(GLU_GEGLU, vector_read(FORMAT_F32, product, i, width), own));
        }
    }
}
