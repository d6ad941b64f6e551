// KDA's gated delta rule, a token at a time, for prefills too: it is a small share of a CPU's step,
// and a row's bits then do not depend on its chunk.
//
// The values of a state do not mix, so a head's state is cut into strips of them. Each is one run
// of memory, [key][value], that stays in the first-level cache for both of a token's passes.
//
// Shapes: q, k, v, decay, gate [rows][heads][size]; beta [rows][heads]; state [head][key][value]
// Source: Kimi Linear (2025, arXiv:2510.26692).
#pragma once

#include "kernels/cpu/simd/activation.h"
#include "kernels/cpu/simd/causal_conv1d.h"
#include "kernels/cpu/simd/rows.h"

enum {
    STRIP_VECTORS = 4,
};

typedef enum {
    DELTA_QUERY,
    DELTA_KEY,
    DELTA_VALUE,
    DELTA_PARTS,
} DeltaPart;

// One head of one token.
typedef struct {
    _Alignas(CACHE_LINE) float parts[DELTA_PARTS][LAYER_MAX_DELTA_SIZE];
    float decays[LAYER_MAX_DELTA_SIZE];
    float decayed_key[LAYER_MAX_DELTA_SIZE];
    float result[LAYER_MAX_DELTA_SIZE];
    float beta;
    bool recalls; // What the state gives for the key is taken from the value, as in a delta rule.
} DeltaToken;

// `index` counts the heads of all rows.
SIMD_INLINE const char *head_of(View view, size_t index, int32_t size) {
    return (const char *)view_address(view) + bytes_of(SIMD_ACTIVATIONS, index * size);
}

// A head's rows lie too far apart for the processor to foresee.
SIMD_INLINE void fetch_row(const CpuDelta *job, size_t row, int32_t head) {
    const DeltaAttention *attention = job->attention;
    size_t heads = job->host->base.limits.delta_heads;
    int32_t size = job->host->base.limits.delta_size;
    for (size_t i = 0; i < bytes_of(SIMD_ACTIVATIONS, size); i += CACHE_LINE) {
        for (size_t part = 0; part < DELTA_PARTS; part++) {
            __builtin_prefetch(
                head_of(attention->qkv, (row * DELTA_PARTS + part) * heads + head, size) + i);
        }
        __builtin_prefetch(head_of(attention->decays, row * heads + head, size) + i);
        __builtin_prefetch(head_of(attention->gates, row * heads + head, size) + i);
    }
}

// What gives a key a length of 1, and a query that over the square root of its size.
SIMD_INLINE float unit_scale(const float *numbers, int32_t size, bool is_query) {
    float squares = sum_squares(FORMAT_F32, numbers, size, 0) + LAYER_DELTA_EPSILON;
    return 1 / sqrtf(is_query ? squares * (float)size : squares);
}

SIMD_FUNCTION void read_parts(const CpuDelta *job, float *kept, int32_t row, int32_t head,
                              DeltaToken *token) {
    const Convolution *convolution = &job->attention->convolution;
    int32_t size = job->host->base.limits.delta_size;
    const char *qkv = head_of(job->attention->qkv, row, convolution->width);
    for (DeltaPart part = DELTA_QUERY; part < DELTA_PARTS; part++) {
        int32_t first = ((int32_t)part * job->host->base.limits.delta_heads + head) * size;
        float *numbers = token->parts[part];
        for (int32_t i = 0; i < size; i += SIMD_LANES) {
            Vector input = vector_read(SIMD_ACTIVATIONS, qkv, first + i, first + size);
            Vector sum = convolve(convolution, kept, first + i, first + size, input);
            vector_store(numbers + i, vector_silu(sum));
        }
        if (part != DELTA_VALUE) {
            float scale = unit_scale(numbers, size, part == DELTA_QUERY);
            convert(FORMAT_F32, numbers, ROUND_UP(size, SIMD_LANES), scale, FORMAT_F32, numbers);
        }
    }
}

SIMD_FUNCTION void read_decays(const CpuDelta *job, size_t index, int32_t head, DeltaToken *token) {
    const DeltaAttention *attention = job->attention;
    int32_t size = job->host->base.limits.delta_size;
    const char *decays = head_of(attention->decays, index, size);
    const float *biases = (const float *)view_address(attention->decay_biases) + head * size;
    float rate = ((const float *)view_address(attention->rates))[head];
    for (int32_t i = 0; i < size; i += SIMD_LANES) {
        Vector step = vector_softplus(vector_read(SIMD_ACTIVATIONS, decays, i, size) +
                                      vector_read(FORMAT_F32, biases, i, size));
        Vector decay = vector_exp(rate * step);
        vector_store(token->decays + i, decay);
        vector_store(token->decayed_key + i, decay * vector_load(token->parts[DELTA_KEY] + i));
    }
    Vector beta = vector_read(SIMD_ACTIVATIONS, head_of(attention->betas, index, 1), 0, 1);
    token->beta = vector_sigmoid(beta)[0];
    token->recalls = true;
}

// The strip of `width` values from `first`. They take `vectors`, which is a constant.
SIMD_INLINE void update_strip(DeltaToken *token, float *state, int32_t keys, int32_t first,
                              int32_t width, int vectors) {
    float *strip = state + first * keys;
    Vector changes[STRIP_VECTORS] = {0};
    for (int32_t key = 0; key < keys && token->recalls; key++) {
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            Vector kept = vector_read(FORMAT_F32, strip + key * width, v * SIMD_LANES, width);
            changes[v] = vector_multiply_add(vector_of(token->decayed_key[key]), kept, changes[v]);
        }
    }
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) {
        Vector value = vector_load(token->parts[DELTA_VALUE] + first + v * SIMD_LANES);
        changes[v] = token->beta * (value - changes[v]);
    }
    Vector sums[STRIP_VECTORS] = {0};
    for (int32_t key = 0; key < keys; key++) {
        Vector decay = vector_of(token->decays[key]);
        Vector own_key = vector_of(token->parts[DELTA_KEY][key]);
        Vector query = vector_of(token->parts[DELTA_QUERY][key]);
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            Vector kept = vector_read(FORMAT_F32, strip + key * width, v * SIMD_LANES, width);
            kept = vector_multiply_add(own_key, changes[v], decay * kept);
            vector_write(FORMAT_F32, strip + key * width, v * SIMD_LANES, width, kept);
            sums[v] = vector_multiply_add(query, kept, sums[v]);
        }
    }
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) {
        vector_store(token->result + first + v * SIMD_LANES, sums[v]);
    }
}

SIMD_FUNCTION void update_state(DeltaToken *token, float *state, int32_t keys, int32_t size) {
    const int32_t wide = STRIP_VECTORS * SIMD_LANES;
    int32_t first = 0;
    for (; first + wide <= size; first += wide) {
        update_strip(token, state, keys, first, wide, STRIP_VECTORS);
    }
    for (; first < size; first += SIMD_LANES) {
        update_strip(token, state, keys, first, MIN(SIMD_LANES, size - first), 1);
    }
}

SIMD_FUNCTION void write_result(const CpuDelta *job, size_t index, DeltaToken *token) {
    int32_t size = job->host->base.limits.delta_size;
    const char *gates = head_of(job->attention->gates, index, size);
    char *output = job->output + bytes_of(SIMD_ACTIVATIONS, index * size);
    normalize(&job->attention->norm, FORMAT_F32, token->result, size, FORMAT_F32, token->result);
    for (int32_t i = 0; i < size; i += SIMD_LANES) {
        Vector gate = vector_sigmoid(vector_read(SIMD_ACTIVATIONS, gates, i, size));
        vector_write(SIMD_ACTIVATIONS, output, i, size, gate * vector_load(token->result + i));
    }
}

SIMD_FUNCTION void attend_delta_sequence(const CpuDelta *job, const StepSequence *sequence,
                                         int32_t head) {
    const Host *host = job->host;
    int32_t heads = host->base.limits.delta_heads;
    int32_t size = host->base.limits.delta_size;
    float *kept = NULL;
    for (int32_t first = head * size; first < DELTA_PARTS * heads * size; first += heads * size) {
        kept = convolution_state(host, &job->attention->convolution, sequence, first, first + size);
    }
    float *state = host_state(host, sequence->state_slot, job->attention->state);
    state += head * size * size;
    if (host_sequence_begins(sequence)) {
        memset(state, 0, (size_t)size * size * sizeof *state);
    }
    for (int32_t row = sequence->first_row; row < sequence->first_row + sequence->row_count;
         row++) {
        size_t index = (size_t)row * heads + head;
        DeltaToken token;
        read_parts(job, kept, row, head, &token);
        read_decays(job, index, head, &token);
        fetch_row(job, MIN(row + 1, host->row_count - 1), head);
        update_state(&token, state, size, size);
        write_result(job, index, &token);
    }
}

SIMD_FUNCTION void attend_delta_task(void *context, int32_t item, int32_t thread) {
    const CpuDelta *job = context;
    (void)thread;
    for (int32_t index = 0; index < job->host->sequence_count; index++) {
        attend_delta_sequence(job, &job->host->sequences[index], item);
    }
}
