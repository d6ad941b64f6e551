// LoRA's two products, a row at a time, so that no sum depends on the batch.
//
// Shapes: input [rows][inputs] x A [rank][inputs] -> [rows][rank] float32,
//         and that x B [rank][outputs] -> added to [rows][outputs] float32
// Source: LoRA (Hu et al., 2021, arXiv:2106.09685).
#pragma once

#include "kernels/cpu/simd/activation.h"
#include "kernels/lora.h"

enum {
    EXPAND_VECTORS = 4, // Whose sums do not wait for one another.
};

// NULL if the row has no adapter.
SIMD_INLINE const char *adapter_of(const CpuAdapting *job, int32_t row) {
    int32_t own = job->samples != NULL ? job->samples[row].row : row;
    return lora_slot(&job->host->base, job->host->rows[own].sequence->adapter);
}

SIMD_INLINE float *shrunk_row(const CpuAdapting *job, int32_t row) {
    return job->shrunk + (size_t)row * lora_stacked_rank(&job->host->base.limits);
}

// The first `count` of a vector's inputs, for LORA_RANK_UNIT rows of weights.
SIMD_INLINE void shrink_vector(const char *weights, size_t row_bytes, const char *input,
                               int32_t count, Vector *sums) {
    Vector vector = vector_read(SIMD_ACTIVATIONS, input, 0, count);
#pragma GCC unroll 4
    for (int rank = 0; rank < LORA_RANK_UNIT; rank++) {
        Vector own = vector_read(SIMD_ACTIVATIONS, weights + rank * row_bytes, 0, count);
        sums[rank] = vector_multiply_add(own, vector, sums[rank]);
    }
}

SIMD_INLINE void shrink_unit(const char *weights, const char *input, int32_t inputs,
                             float *shrunk) {
    size_t row_bytes = bytes_of(SIMD_ACTIVATIONS, inputs);
    size_t whole = bytes_of(SIMD_ACTIVATIONS, inputs - inputs % SIMD_LANES);
    Vector sums[LORA_RANK_UNIT] = {0};
    for (size_t i = 0; i < whole; i += bytes_of(SIMD_ACTIVATIONS, SIMD_LANES)) {
        shrink_vector(weights + i, row_bytes, input + i, SIMD_LANES, sums);
    }
    if (whole < row_bytes) {
        shrink_vector(weights + whole, row_bytes, input + whole, inputs % SIMD_LANES, sums);
    }
#pragma GCC unroll 4
    for (int rank = 0; rank < LORA_RANK_UNIT; rank++) {
        shrunk[rank] = vector_sum(sums[rank]);
    }
}

SIMD_FUNCTION void shrink_task(void *context, int32_t item, int32_t thread) {
    (void)thread;
    const CpuAdapting *job = context;
    size_t row_bytes = bytes_of(SIMD_ACTIVATIONS, job->matrix->inputs);
    int32_t first = item / job->shares * CPU_ITEM_ROWS;
    for (int32_t row = first; row < MIN(first + CPU_ITEM_ROWS, job->rows); row++) {
        const char *adapter = adapter_of(job, row);
        if (adapter == NULL) {
            continue;
        }
        const LoraEntry *entry = lora_entry(adapter, job->matrix);
        for (int32_t rank = item % job->shares * LORA_RANK_UNIT; rank < entry->rank;
             rank += job->shares * LORA_RANK_UNIT) {
            shrink_unit(adapter + entry->a + rank * row_bytes, job->input + row * row_bytes,
                        job->matrix->inputs, shrunk_row(job, row) + rank);
        }
    }
}

// `count` vectors of one part of a row, from its output `first`.
SIMD_INLINE void expand_run(const CpuAdapting *job, const char *adapter, const LoraPart *part,
                            int32_t outputs, const float *shrunk, int32_t first, int count,
                            float *output) {
    size_t offset = part->b + bytes_of(SIMD_ACTIVATIONS, first);
    Vector sums[EXPAND_VECTORS] = {0};
    for (int32_t rank = 0; rank < part->rank; rank++) {
        Vector factor = vector_of(shrunk[part->first_rank + rank]);
#pragma GCC unroll 4
        for (int i = 0; i < count; i++) {
            const char *weights =
                adapter + offset + bytes_of(SIMD_ACTIVATIONS, (size_t)i * SIMD_LANES);
            sums[i] =
                vector_multiply_add(vector_unpack(SIMD_ACTIVATIONS, weights), factor, sums[i]);
        }
        offset += bytes_of(SIMD_ACTIVATIONS, lora_stride(outputs));
    }
#pragma GCC unroll 4
    for (int i = 0; i < count; i++) {
        int32_t place = first + i * SIMD_LANES;
        Vector sum = vector_read(FORMAT_F32, output, place, outputs) + job->scale * sums[i];
        sum = job->cap != 0 ? job->cap * vector_tanh(sum / job->cap) : sum;
        vector_write(FORMAT_F32, output, place, outputs, sum);
    }
}

// One share of one part of a row. `adapter` may be NULL.
SIMD_INLINE void expand_part(const CpuAdapting *job, const char *adapter, int32_t index,
                             int32_t share, const float *shrunk, float *output) {
    const int32_t run = EXPAND_VECTORS * SIMD_LANES;
    LoraPart part =
        adapter != NULL ? lora_entry(adapter, job->matrix)->parts[index] : (LoraPart){0};
    int32_t outputs = job->matrix->part_outputs[index];
    int32_t width = ROUND_UP(DIVIDE_UP(outputs, job->shares), run);
    int32_t end = part.rank > 0 || job->cap != 0 ? MIN((share + 1) * width, outputs) : 0;
    int32_t first = share * width;
    for (; first + run <= end; first += run) {
        expand_run(job, adapter, &part, outputs, shrunk, first, EXPAND_VECTORS, output);
    }
    for (; first < end; first += SIMD_LANES) {
        expand_run(job, adapter, &part, outputs, shrunk, first, 1, output);
    }
}

SIMD_FUNCTION void expand_task(void *context, int32_t item, int32_t thread) {
    (void)thread;
    const CpuAdapting *job = context;
    int32_t first = item / job->shares * CPU_ITEM_ROWS;
    for (int32_t row = first; row < MIN(first + CPU_ITEM_ROWS, job->rows); row++) {
        float *output = job->output + (size_t)row * job->matrix->outputs;
        for (int32_t part = 0; part < job->matrix->part_count; part++) {
            expand_part(job, adapter_of(job, row), part, item % job->shares, shrunk_row(job, row),
                        output);
            output += job->matrix->part_outputs[part];
        }
    }
}
