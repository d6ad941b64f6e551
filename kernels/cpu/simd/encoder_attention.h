// A text encoder's attention, straight from the QKV GEMM's product. One head of one sequence is
// copied out so that it stays in the cache, and its queries then come a group at a time.
//
// Shapes: [rows][queries, keys, values][heads][head_size] -> [rows][heads][head_size]
// Source: Attention Is All You Need (Vaswani et al., 2017, arXiv:1706.03762).
#pragma once

#include <float.h>

#include "kernels/cpu/simd/gemm.h"
#include "kernels/cpu/simd/rope.h"

SIMD_FUNCTION void rope_encoder_task(void *context, int32_t item, int32_t thread) {
    const CpuEncoding *job = context;
    const EncoderAttention *attention = job->attention;
    size_t width = (size_t)3 * attention->heads * attention->head_size;
    (void)thread;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(job->host, item); row++) {
        float cos_sin[ENCODER_MAX_HEAD_SIZE];
        compute_cos_sin(&attention->rope, job->host->rows[row].place, cos_sin);
        for (int32_t head = 0; head < 2 * attention->heads; head++) {
            rotate(&attention->rope, cos_sin,
                   job->host->product + row * width + head * attention->head_size);
        }
    }
}

// One head of one sequence.
typedef struct {
    const EncoderAttention *attention;
    int32_t length;
    size_t stride;        // Of `keys` and `scores`.
    const float *queries; // In the product.
    float *keys;          // [head_size][stride]
    float *values;        // [length][head_size]
    float *scores;        // [CPU_ATTENTION_QUERIES][stride]
    char *output;
} EncoderHead;

// Turns the scores from `begin` to `end` into weights, of which those outside the query's window
// are 0. Returns their sum.
SIMD_INLINE float softmax_weights(const EncoderAttention *attention, int32_t position,
                                  int32_t begin, int32_t end, float *scores) {
    int32_t first = position - encoder_reach(attention);
    int32_t last = MIN(position + encoder_reach(attention), end - 1);
    Vector bests = vector_of(-FLT_MAX);
    for (int32_t i = begin; i < end; i += SIMD_LANES) {
        Mask tokens = vector_count_from(i);
        Vector masked =
            vector_select((tokens >= first) & (tokens <= last),
                          attention->scale * vector_load(scores + i), vector_of(-INFINITY));
        vector_store(scores + i, masked);
        bests = vector_max(masked, bests);
    }
    float best = vector_largest(bests);
    Vector total = {0};
    for (int32_t i = begin; i < end; i += SIMD_LANES) {
        Vector weights = vector_exp(vector_load(scores + i) - best);
        vector_store(scores + i, weights);
        total += weights;
    }
    return vector_sum(total);
}

SIMD_FUNCTION void attend_queries(const EncoderHead *head, int32_t first, int32_t count) {
    const EncoderAttention *attention = head->attention;
    int32_t size = attention->head_size;
    size_t width = (size_t)attention->heads * size;
    int32_t begin = MAX(first - encoder_reach(attention), 0) / SIMD_LANES * SIMD_LANES;
    int32_t end = MIN(first + count + encoder_reach(attention), head->length);
    for (int32_t i = 0; i < count; i++) {
        memset(head->scores + i * head->stride + begin, 0,
               ROUND_UP(end - begin, SIMD_LANES) * sizeof(float));
    }
    const char *keys = (const char *)(head->keys + begin);
    gemm(&(SimdGemm){count, end - begin, size, head->queries + 3 * width * first, 3 * width, keys,
                     head->stride, FORMAT_F32, false, head->scores + begin, head->stride, keys});
    float totals[CPU_ATTENTION_QUERIES];
    for (int32_t i = 0; i < count; i++) {
        totals[i] =
            softmax_weights(attention, first + i, begin, end, head->scores + i * head->stride);
    }
    float sums[CPU_ATTENTION_QUERIES][ENCODER_MAX_HEAD_SIZE];
    memset(sums, 0, count * sizeof sums[0]);
    const char *values = (const char *)(head->values + (size_t)begin * size);
    gemm(&(SimdGemm){count, size, end - begin, head->scores + begin, head->stride, values, size,
                     FORMAT_F32, false, sums[0], ENCODER_MAX_HEAD_SIZE, values});
    for (int32_t i = 0; i < count; i++) {
        convert(FORMAT_F32, sums[i], size, 1 / totals[i], SIMD_ACTIVATIONS,
                head->output + bytes_of(SIMD_ACTIVATIONS, (first + i) * width));
    }
}

SIMD_FUNCTION void attend_encoder_task(void *context, int32_t item, int32_t thread) {
    const CpuEncoding *job = context;
    const EncoderAttention *attention = job->attention;
    const StepSequence *sequence = &job->host->sequences[item / attention->heads];
    size_t size = attention->head_size;
    size_t width = attention->heads * size;
    size_t column = item % attention->heads * size;
    EncoderHead head = {
        .attention = attention,
        .length = sequence->length,
        .stride = cpu_encoder_stride(sequence->length),
        .queries = job->host->product + 3 * width * sequence->first_row + column,
        .keys = job->scratch + thread * cpu_encoder_floats(&job->host->base.limits),
        .output = job->output + bytes_of(SIMD_ACTIVATIONS, sequence->first_row * width + column),
    };
    head.values = head.keys + size * head.stride;
    head.scores = head.values + size * head.stride;
    // Past the sequence's end, stale numbers could be subnormal, and slow the products down.
    memset(head.keys, 0, 2 * size * head.stride * sizeof(float));
    for (int32_t token = 0; token < head.length; token++) {
        const float *key = head.queries + (3 * token + 1) * width;
        for (size_t i = 0; i < size; i++) {
            head.keys[i * head.stride + token] = key[i];
        }
        memcpy(head.values + token * size, key + width, size * sizeof *key);
    }
    for (int32_t first = 0; first < head.length; first += CPU_ATTENTION_QUERIES) {
        attend_queries(&head, first, MIN(CPU_ATTENTION_QUERIES, head.length - first));
    }
}
