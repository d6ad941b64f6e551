// The work that needs a whole row or a whole head, and so follows a projection.
#pragma once

#include "kernels/cpu/simd/vector.h"

SIMD_INLINE void normalize(const Norm *norm, const float *input, int32_t width, Format format,
                           void *output) {
    Vector squares = {0};
    for (int32_t i = 0; i < width; i += SIMD_LANES) {
        Vector vector = vector_read(FORMAT_F32, input, i, width);
        squares = vector_multiply_add(vector, vector, squares);
    }
    float scale = 1 / sqrtf(vector_sum(squares) / (float)width + norm->epsilon);
    const float *weight = host_address(norm->weight);
    for (int32_t i = 0; i < width; i += SIMD_LANES) {
        Vector scaled = scale * vector_read(FORMAT_F32, input, i, width);
        vector_write(format, output, i, width, scaled * vector_read(FORMAT_F32, weight, i, width));
    }
}

SIMD_INLINE int32_t item_end(const Host *host, int32_t item) {
    return MIN((item + 1) * CPU_ITEM_ROWS, host->row_count);
}

SIMD_FUNCTION void norm_task(void *context, int32_t item, int32_t thread) {
    const CpuNorming *job = context;
    const ResidualUpdate *update = job->update;
    (void)thread;
    for (int32_t row = item * CPU_ITEM_ROWS; row < item_end(job->host, item); row++) {
        size_t start = (size_t)row * job->hidden;
        float *residual = (float *)host_address(update->residual) + start;
        if (job->table != NULL) {
            cpu_matrix_read(job->table, job->host->rows[row].token, residual);
            convert(FORMAT_F32, residual, job->hidden, update->scale, FORMAT_F32, residual);
        }
        char *normed = (char *)host_address(update->normed) + bytes_of(SIMD_ACTIVATIONS, start);
        normalize(&update->norm, residual, job->hidden, SIMD_ACTIVATIONS, normed);
    }
}

SIMD_FUNCTION void compute_turns(const Rotation *rotation, int32_t position, int32_t half,
                                 float *turns) {
    const float *frequencies = host_address(rotation->frequencies);
    for (int32_t i = 0; i < half; i++) {
        sincosf((float)position * frequencies[i], &turns[half + i], &turns[i]);
    }
}

SIMD_FUNCTION void norm_and_rotate(const Norm *norm, const float *turns, float scale, int32_t size,
                                   float *head) {
    if (norm->weight.buffer != NULL) {
        normalize(norm, head, size, FORMAT_F32, head);
    }
    int32_t half = size / 2;
    for (int32_t i = 0; i < half; i += SIMD_LANES) {
        Vector cosine = scale * vector_read(FORMAT_F32, turns, i, half);
        Vector sine = scale * vector_read(FORMAT_F32, turns + half, i, half);
        Vector x = vector_read(FORMAT_F32, head, i, half);
        Vector y = vector_read(FORMAT_F32, head + half, i, half);
        vector_write(FORMAT_F32, head, i, half, x * cosine - y * sine);
        vector_write(FORMAT_F32, head + half, i, half, y * cosine + x * sine);
    }
}

// A tile of keys is [head_size][token] and a tile of values [token][head_size]: each is the right
// side of a product as it lies.
SIMD_FUNCTION void store_kv(const Host *host, int32_t layer, const HostRow *row, int32_t head,
                            const float *key, const float *value) {
    Format format = host->limits.kv_format;
    size_t size = host->limits.head_size;
    size_t block_size = host->limits.block_size;
    size_t token = row->position % block_size;
    char *keys = host_kv_tile(host, layer, row->blocks, row->position, HOST_KEYS, head);
    char *values = host_kv_tile(host, layer, row->blocks, row->position, HOST_VALUES, head);
    if (format == FORMAT_FP8) {
        format_pack(format, value, size, values + token * size);
        for (size_t i = 0; i < size; i++) {
            format_pack(format, &key[i], 1, keys + i * block_size + token);
        }
        return;
    }
    convert(FORMAT_F32, value, (int32_t)size, 1, format, values + bytes_of(format, token * size));
    if (format == FORMAT_F32) {
        for (size_t i = 0; i < size; i++) {
            ((float *)keys)[i * block_size + token] = key[i];
        }
        return;
    }
    uint16_t packed[BACKEND_MAX_HEAD_SIZE];
    convert(FORMAT_F32, key, (int32_t)size, 1, format, packed);
    for (size_t i = 0; i < size; i++) {
        ((uint16_t *)keys)[i * block_size + token] = packed[i];
    }
}

SIMD_FUNCTION void place_row(const CpuPlacing *job, int32_t row) {
    const Host *host = job->host;
    const Attention *attention = job->attention;
    int32_t size = host->limits.head_size;
    int32_t query_width = host->limits.query_heads * size;
    int32_t kv_width = host->limits.kv_heads * size;
    float scale = attention->rotation.scale;
    float *turns = job->turns + (size_t)row * size;
    if (!job->turns_known) {
        compute_turns(&attention->rotation, host->rows[row].position, size / 2, turns);
    }

    float *queries = job->heads + (size_t)row * (query_width + 2 * kv_width);
    for (int32_t start = 0; start < query_width; start += size) {
        norm_and_rotate(&attention->query_norm, turns, scale, size, queries + start);
    }
    char *stored = host_address(attention->queries);
    stored += bytes_of(SIMD_ACTIVATIONS, (size_t)row * query_width);
    convert(FORMAT_F32, queries, query_width, 1, SIMD_ACTIVATIONS, stored);

    for (int32_t head = 0; head < host->limits.kv_heads; head++) {
        float *key = queries + query_width + (size_t)head * size;
        norm_and_rotate(&attention->key_norm, turns, scale, size, key);
        store_kv(host, attention->layer, &host->rows[row], head, key, key + kv_width);
    }
}

SIMD_FUNCTION void place_task(void *context, int32_t item, int32_t thread) {
    const CpuPlacing *job = context;
    (void)thread;
    for (int32_t row = item * CPU_ITEM_ROWS; row < item_end(job->host, item); row++) {
        place_row(job, row);
    }
}
