// Between the QKV GEMM and attention: each head's RMSNorm, RoPE, and the write to the KV cache.
// Also RoPE for the keys that a context shift moves.
//
// Shapes: [rows][query, gate, key and value heads][head_size] -> queries, and blocks of paged KV
// Source: RoFormer (Su et al., 2021, arXiv:2104.09864).
#pragma once

#include "kernels/cpu/simd/activation.h"
#include "kernels/cpu/simd/rows.h"

SIMD_FUNCTION void pack_kv(Format format, const float *values, int32_t count, void *packed) {
    if (format == FORMAT_FP8) {
        format_pack(format, values, count, packed);
    } else {
        convert(FORMAT_F32, values, count, 1, format, packed);
    }
}

SIMD_FUNCTION void compute_cos_sin(const RotaryEmbedding *rope, StepPlace place, float *cos_sin) {
    int32_t half = rope->pairs;
    const float *frequencies = view_address(rope->frequencies);
    for (int32_t i = 0; i < half; i++) {
        sincosf((float)ROPE_POSITION(*rope, place, i) * frequencies[i], &cos_sin[half + i],
                &cos_sin[i]);
    }
}

// MLA's shared part.
SIMD_FUNCTION void rotate_neighbours(int32_t pairs, float scale, const float *cos_sin,
                                     float *shared) {
    for (int32_t i = 0; i < pairs; i++) {
        float x = scale * shared[2 * i];
        float y = scale * shared[2 * i + 1];
        shared[2 * i] = x * cos_sin[i] - y * cos_sin[pairs + i];
        shared[2 * i + 1] = y * cos_sin[i] + x * cos_sin[pairs + i];
    }
}

SIMD_FUNCTION void rotate(const RotaryEmbedding *rope, const float *cos_sin, float *head) {
    float scale = rope->scale;
    int32_t half = rope->pairs;
    for (int32_t i = 0; i < half; i += SIMD_LANES) {
        Vector cosine = scale * vector_read(FORMAT_F32, cos_sin, i, half);
        Vector sine = scale * vector_read(FORMAT_F32, cos_sin + half, i, half);
        Vector x = vector_read(FORMAT_F32, head, i, half);
        Vector y = vector_read(FORMAT_F32, head + half, i, half);
        vector_write(FORMAT_F32, head, i, half, x * cosine - y * sine);
        vector_write(FORMAT_F32, head + half, i, half, y * cosine + x * sine);
    }
}

// A tile of keys is [head_size][token] and a tile of values [token][head_size]: each is the right
// side of a product as it lies.
SIMD_FUNCTION void store_kv(const Host *host, const AttentionSpec *spec, int32_t row, int32_t head,
                            const float *key, const float *value) {
    Format format = host->base.limits.kv_format;
    size_t size = spec->head_size;
    size_t block_size = host->base.limits.block_size;
    int32_t position = host->rows[row].position;
    const int32_t *blocks = host_blocks(host, spec, row);
    size_t token = position % block_size;
    char *keys = host_kv_tile(host, spec, blocks, position, HOST_KEYS, head);
    char *values = host_kv_tile(host, spec, blocks, position, HOST_VALUES, head);
    pack_kv(format, value, (int32_t)size, values + bytes_of(format, token * size));
    if (format == FORMAT_FP8) {
        for (size_t i = 0; i < size; i++) {
            format_pack(format, &key[i], 1, keys + i * block_size + token);
        }
        return;
    }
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

// `head` has its gate after it, if there are gates. `start` counts numbers of the step's queries.
SIMD_FUNCTION void store_query(const Attention *attention, const float *head, int32_t size,
                               float gain, size_t start) {
    size_t offset = bytes_of(SIMD_ACTIVATIONS, start);
    convert(FORMAT_F32, head, size, gain, SIMD_ACTIVATIONS,
            (char *)view_address(attention->queries) + offset);
    char *gates = view_address(attention->gates);
    for (int32_t i = 0; gates != NULL && i < size; i += SIMD_LANES) {
        vector_write(SIMD_ACTIVATIONS, gates + offset, i, size,
                     vector_sigmoid(vector_read(FORMAT_F32, head + size, i, size)));
    }
}

SIMD_FUNCTION void rope_and_store_row(const CpuRope *job, int32_t row) {
    const Host *host = job->host;
    const Attention *attention = job->attention;
    const AttentionSpec *spec = host_spec(host, attention->layer);
    int32_t size = spec->head_size;
    float *cos_sin = job->cos_sin + (size_t)row * 2 * spec->rope.pairs;
    if (!job->cos_sin_known) {
        compute_cos_sin(&spec->rope, host->rows[row].place, cos_sin);
    }

    float gain = attention_query_gain(attention, host->rows[row].position);
    float *head = host->product + (size_t)row * attention_product_heads(attention, spec) * size;
    for (int32_t i = 0; i < spec->query_heads; i++) {
        normalize_in_place(&attention->query_norm, head, size);
        rotate(&spec->rope, cos_sin, head);
        store_query(attention, head, size, gain, ((size_t)row * spec->query_heads + i) * size);
        head += attention_query_stride(attention) * size;
    }

    size_t to_values = attention->kv_source == KV_PROJECTED ? spec->kv_heads * size : 0;
    for (int32_t i = 0; i < spec->kv_heads && attention->kv_source != KV_SHARED; i++) {
        float value[BACKEND_MAX_HEAD_SIZE];
        memcpy(value, head + to_values, size * sizeof *value);
        normalize_in_place(&attention->value_norm, value, size);
        normalize_in_place(&attention->key_norm, head, size);
        rotate(&spec->rope, cos_sin, head);
        store_kv(host, spec, row, i, head, value);
        head += size;
    }
}

SIMD_FUNCTION void rope_and_store_task(void *context, int32_t item, int32_t thread) {
    const CpuRope *job = context;
    (void)thread;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(job->host, item); row++) {
        rope_and_store_row(job, row);
    }
}

// A vector holds one dimension of several tokens, which all turn by the same angle.
SIMD_FUNCTION void rope_keys(const StepLimits *limits, int32_t half, const float *cos_sin,
                             char *tile) {
    enum {
        LARGEST_BLOCK = 256
    };
    Format format = limits->kv_format;
    int32_t tokens = limits->block_size;
    for (int32_t i = 0; i < half; i++) {
        char *first = tile + bytes_of(format, (size_t)i * tokens);
        char *second = tile + bytes_of(format, (size_t)(half + i) * tokens);
        float rotated[2][LARGEST_BLOCK];
        for (int32_t token = 0; token < tokens; token += SIMD_LANES) {
            Vector x = vector_read(format, first, token, tokens);
            Vector y = vector_read(format, second, token, tokens);
            vector_store(rotated[0] + token, x * cos_sin[i] - y * cos_sin[half + i]);
            vector_store(rotated[1] + token, y * cos_sin[i] + x * cos_sin[half + i]);
        }
        pack_kv(format, rotated[0], tokens, first);
        pack_kv(format, rotated[1], tokens, second);
    }
}

// MLA's tile is [token][head_size].
SIMD_FUNCTION void rope_shared_keys(const StepLimits *limits, const AttentionSpec *spec,
                                    const float *cos_sin, char *tile) {
    Format format = limits->kv_format;
    int32_t pairs = spec->rope.pairs;
    for (int32_t token = 0; token < limits->block_size; token++) {
        char *stored = tile + bytes_of(format, (size_t)token * spec->head_size + spec->latent_size);
        float shared[LAYER_MAX_SHARED_KEY_SIZE];
        convert(format, stored, 2 * pairs, 1, FORMAT_F32, shared);
        rotate_neighbours(pairs, 1, cos_sin, shared);
        pack_kv(format, shared, 2 * pairs, stored);
    }
}

SIMD_FUNCTION void move_task(void *context, int32_t item, int32_t thread) {
    const CpuMoving *job = context;
    const Host *host = job->host;
    const BlockMove *move = &job->moves[item / host->base.kv_rows];
    (void)thread;
    const AttentionSpec *spec = host_copy_block(host, item % host->base.kv_rows, move);
    if (spec == NULL) {
        return;
    }
    float cos_sin[BACKEND_MAX_HEAD_SIZE];
    compute_cos_sin(&spec->rope, step_text_place(-move->distance), cos_sin);
    for (int32_t head = 0; head < spec->kv_heads; head++) {
        char *tile = host_kv_tile(host, spec, &move->to, 0, HOST_KEYS, head);
        if (spec->latent_size > 0) {
            rope_shared_keys(&host->base.limits, spec, cos_sin, tile);
        } else {
            rope_keys(&host->base.limits, spec->rope.pairs, cos_sin, tile);
        }
    }
}
