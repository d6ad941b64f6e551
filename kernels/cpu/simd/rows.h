// The work that needs a whole row: RMSNorm and LayerNorm, the embedding, and MoE's weighted sum.
//
// Shapes: residual [rows][hidden] float32 -> normed [rows][hidden] activations
// Source: RMSNorm (Zhang and Sennrich, 2019, arXiv:1910.07467), LayerNorm (Ba et al., 2016,
// arXiv:1607.06450).
#pragma once

#include "kernels/cpu/simd/vector.h"

// The sum of the squares of each number less `mean`.
SIMD_INLINE float sum_squares(Format format, const void *numbers, int32_t count, float mean) {
    Vector squares = {0};
    for (int32_t i = 0; i < count; i += SIMD_LANES) {
        Vector vector = vector_read(format, numbers, i, count) - mean;
        vector = vector_select(vector_count_from(i) < count, vector, vector_of(0));
        squares = vector_multiply_add(vector, vector, squares);
    }
    return vector_sum(squares);
}

SIMD_INLINE float mean_of(Format format, const void *numbers, int32_t count) {
    Vector sums = {0};
    for (int32_t i = 0; i < count; i += SIMD_LANES) {
        sums += vector_read(format, numbers, i, count);
    }
    return vector_sum(sums) / (float)count;
}

SIMD_INLINE float norm_scale(const Norm *norm, Format format, const void *numbers, int32_t count,
                             float mean) {
    return 1 / sqrtf(sum_squares(format, numbers, count, mean) / (float)count + norm->epsilon);
}

SIMD_INLINE void normalize(const Norm *norm, Format input_format, const void *input, int32_t width,
                           Format output_format, void *output) {
    const float *weight = view_address(norm->weight);
    const float *bias = view_address(norm->bias);
    float mean = bias != NULL ? mean_of(input_format, input, width) : 0;
    float scale = norm_scale(norm, input_format, input, width, mean);
    for (int32_t i = 0; i < width; i += SIMD_LANES) {
        Vector normed = scale * (vector_read(input_format, input, i, width) - mean);
        normed *= vector_read(FORMAT_F32, weight, i, width);
        if (bias != NULL) {
            normed += vector_read(FORMAT_F32, bias, i, width);
        }
        vector_write(output_format, output, i, width, normed);
    }
}

// An absent norm changes nothing.
SIMD_FUNCTION void normalize_in_place(const Norm *norm, float *numbers, int32_t count) {
    if (norm->weight.buffer != NULL) {
        normalize(norm, FORMAT_F32, numbers, count, FORMAT_F32, numbers);
    }
}

SIMD_FUNCTION void norm_task(void *context, int32_t item, int32_t thread) {
    const CpuNorming *job = context;
    (void)thread;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(job->host, item); row++) {
        size_t start = bytes_of(SIMD_ACTIVATIONS, (size_t)row * job->width);
        normalize(job->norm, job->format,
                  job->input + bytes_of(job->format, (size_t)row * job->width), job->width,
                  SIMD_ACTIVATIONS, job->output + start);
    }
}

SIMD_INLINE float *residual_of(const CpuUpdating *job, int32_t row) {
    return (float *)view_address(job->update->residual) + (size_t)row * job->hidden;
}

SIMD_FUNCTION void norm_residual_task(void *context, int32_t item, int32_t thread) {
    const CpuUpdating *job = context;
    (void)thread;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(job->host, item); row++) {
        size_t start = bytes_of(SIMD_ACTIVATIONS, (size_t)row * job->hidden);
        if (job->update->norm.is_post) {
            normalize_in_place(&job->update->norm, residual_of(job, row), job->hidden);
            convert(FORMAT_F32, residual_of(job, row), job->hidden, 1, SIMD_ACTIVATIONS,
                    (char *)view_address(job->update->normed) + start);
            continue;
        }
        for (int32_t i = 0; i <= LAYER_MAX_OTHER_NORMS; i++) {
            View normed;
            Norm norm = update_norm(job->update, i, &normed);
            if (norm.weight.buffer != NULL) {
                normalize(&norm, FORMAT_F32, residual_of(job, row), job->hidden, SIMD_ACTIVATIONS,
                          (char *)view_address(normed) + start);
            }
        }
    }
}

SIMD_FUNCTION void embed_task(void *context, int32_t item, int32_t thread) {
    const CpuUpdating *job = context;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(job->host, item); row++) {
        float *residual = residual_of(job, row);
        const float *given = host_given_row(job->host, row);
        if (given != NULL && !job->update->pads_given) {
            memcpy(residual, given, job->hidden * sizeof(float));
        } else {
            cpu_matrix_read(job->table, host_row_token(job->host, row), residual);
            convert(FORMAT_F32, residual, job->hidden, job->update->scale, FORMAT_F32, residual);
        }
    }
    norm_residual_task(context, item, thread);
}

// sums = gain * (sums + scale * added)
SIMD_FUNCTION void accumulate(float *sums, float scale, const float *added, float gain,
                              int32_t count) {
    for (int32_t i = 0; i < count; i += SIMD_LANES) {
        Vector sum = scale * vector_read(FORMAT_F32, added, i, count) +
                     vector_read(FORMAT_F32, sums, i, count);
        vector_write(FORMAT_F32, sums, i, count, gain * sum);
    }
}

SIMD_INLINE void add_output(const CpuUpdating *job, int32_t row, float *output) {
    const ResidualUpdate *update = job->update;
    const float *gain = view_address(update->gain);
    normalize_in_place(&update->output_norm, output, job->hidden);
    accumulate(residual_of(job, row), update->scale, output, gain != NULL ? *gain : 1, job->hidden);
}

SIMD_FUNCTION void add_task(void *context, int32_t item, int32_t thread) {
    const CpuUpdating *job = context;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(job->host, item); row++) {
        add_output(job, row, job->host->product + (size_t)row * job->hidden);
    }
    norm_residual_task(context, item, thread);
}

// A row's experts are added in the order in which it chose them, wherever their outputs lie. The
// sum takes the place of the first.
SIMD_INLINE float *sum_experts(const CpuUpdating *job, int32_t row) {
    int32_t hidden = job->hidden;
    int32_t chosen = moe_row_members(job->experts, job->host->base.limits.experts_per_token);
    const CpuChoice *choices = job->choices + (size_t)row * chosen;
    float *sums = job->outputs + (size_t)choices->place * hidden;
    for (int32_t i = 0; i < hidden; i += SIMD_LANES) {
        Vector sum = {0};
        for (const CpuChoice *choice = choices; choice < choices + chosen; choice++) {
            const float *output = job->outputs + (size_t)choice->place * hidden;
            sum = vector_multiply_add(vector_of(choice->weight),
                                      vector_read(FORMAT_F32, output, i, hidden), sum);
        }
        vector_write(FORMAT_F32, sums, i, hidden, sum);
    }
    return sums;
}

SIMD_FUNCTION void combine_task(void *context, int32_t item, int32_t thread) {
    const CpuUpdating *job = context;
    const Moe *experts = job->experts;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(job->host, item); row++) {
        float *sums = sum_experts(job, row);
        normalize_in_place(&experts->norm, sums, job->hidden);
        if (experts->shared.down != NULL) {
            float *shared = job->host->product + (size_t)row * job->hidden;
            normalize_in_place(&experts->shared.norm, shared, job->hidden);
            accumulate(sums, job->shared_weights[row], shared, 1, job->hidden);
        }
        add_output(job, row, sums);
    }
    norm_residual_task(context, item, thread);
}
