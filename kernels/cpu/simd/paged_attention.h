// Paged attention of the queries that share a KV head under GQA, a span of 64 tokens at a time,
// with an online softmax. Spans begin at multiples of their length, and a token that a query may
// not see adds exactly 0, so a row's result is the same in a decode as in any chunk of a prefill.
//
// Shapes: queries [rows][query_heads][head_size], and blocks of paged KV -> as the queries
// Source: PagedAttention (Kwon et al., 2023, arXiv:2309.06180), online softmax (Milakov and
// Gimelshein, 2018, arXiv:1805.02867).
#pragma once

#include <float.h>

#include "kernels/cpu/simd/gemm.h"

enum {
    SPAN = 64,
};

typedef struct {
    Vector total;  // Of the weights so far, lane by lane.
    float best;    // The score that has weight 1.
    int32_t begin; // The tokens that it sees.
    int32_t end;
    size_t offset; // In the queries and the output, in bytes.
} Query;

// Queries of one sequence and one KV head, in the order of their positions.
typedef struct {
    const Host *host;
    const AttentionSpec *spec;
    int32_t kv_head;
    const int32_t *blocks;
    const char *gates; // As in Attention, or NULL.
    int32_t count;
    int32_t begin; // The tokens that any of them sees.
    int32_t end;
    int32_t value_size;
    size_t stride; // Of `heads` and `sums`: that size, in whole vectors.
    Query queries[CPU_ATTENTION_QUERIES];
    _Alignas(CACHE_LINE) float scores[CPU_ATTENTION_QUERIES][SPAN];
    float heads[CPU_ATTENTION_QUERIES * BACKEND_MAX_HEAD_SIZE];
    float sums[CPU_ATTENTION_QUERIES * BACKEND_MAX_HEAD_SIZE];
} QueryGroup;

// Where the token at `position` begins in its tile, if tokens are `token_stride` numbers apart.
SIMD_INLINE const char *kv_address(const QueryGroup *group, HostKvPart part, int32_t position,
                                   size_t token_stride) {
    const Host *host = group->host;
    size_t token = position & (host->base.limits.block_size - 1);
    return host_kv_tile(host, group->spec, group->blocks, position, part, group->kv_head) +
           bytes_of(host->base.limits.kv_format, token * token_stride);
}

// Scores whole vectors of tokens. What unwritten keys give stays in their own lanes.
SIMD_FUNCTION void score_piece(QueryGroup *group, int32_t begin, int32_t end) {
    const StepLimits *limits = &group->host->base.limits;
    begin -= begin % SIMD_LANES;
    gemm(&(SimdGemm){
        .rows = group->count,
        .columns = end - begin,
        .depth = group->spec->head_size,
        .left = group->heads,
        .left_stride = group->stride,
        .right = kv_address(group, HOST_KEYS, begin, 1),
        .right_stride = limits->block_size,
        .right_format = limits->kv_format,
        .sums = &group->scores[0][begin % SPAN],
        .sums_stride = SPAN,
        .upcoming = kv_address(group, HOST_VALUES, begin, group->spec->head_size),
    });
}

SIMD_FUNCTION void gather_piece(QueryGroup *group, HostKvPart values, int32_t begin, int32_t end) {
    const StepLimits *limits = &group->host->base.limits;
    int32_t upcoming = MIN(begin + SPAN, group->end - 1);
    gemm(&(SimdGemm){
        .rows = group->count,
        .columns = group->value_size,
        .depth = end - begin,
        .left = &group->scores[0][begin % SPAN],
        .left_stride = SPAN,
        .right = kv_address(group, values, begin, group->spec->head_size),
        .right_stride = group->spec->head_size,
        .right_format = limits->kv_format,
        .sums = group->sums,
        .sums_stride = group->stride,
        .upcoming = kv_address(group, HOST_KEYS, upcoming, group->spec->head_size),
    });
}

// Turns a query's scores into weights, and rescales what it has summed if they hold a new best.
SIMD_INLINE void online_softmax(QueryGroup *group, int32_t index, int32_t span) {
    Query *query = &group->queries[index];
    float *scores = group->scores[index];
    Vector bests = vector_of(query->best);
    for (int32_t i = 0; i < SPAN; i += SIMD_LANES) {
        Mask tokens = vector_count_from(span + i);
        Mask seen = (tokens >= query->begin) & (tokens < query->end);
        Vector masked = vector_select(seen, vector_load(scores + i), vector_of(-INFINITY));
        vector_store(scores + i, masked);
        bests = vector_max(masked, bests);
    }
    float best = vector_largest(bests);
    if (best > query->best) {
        float shrink = vector_exp(vector_of(query->best - best))[0];
        float *sums = group->sums + index * group->stride;
        convert(FORMAT_F32, sums, (int32_t)group->stride, shrink, FORMAT_F32, sums);
        query->total *= shrink;
        query->best = best;
    }
    for (int32_t i = 0; i < SPAN; i += SIMD_LANES) {
        Vector weights = vector_exp(vector_load(scores + i) - best);
        vector_store(scores + i, weights);
        query->total += weights;
    }
}

// A piece is the part of a span that lies in one block.
SIMD_INLINE int32_t piece_end(const QueryGroup *group, int32_t begin) {
    int32_t longest = MIN(group->host->base.limits.block_size, SPAN);
    return MIN((begin | (longest - 1)) + 1, group->end);
}

// Adds a span's values to the sums, once it has been scored.
SIMD_INLINE void gather_span(QueryGroup *group, int32_t span, HostKvPart values) {
    for (int32_t i = 0; i < group->count; i++) {
        online_softmax(group, i, span);
    }
    int32_t end = MIN(span + SPAN, group->end);
    for (int32_t token = MAX(span, group->begin); token < end; token = piece_end(group, token)) {
        gather_piece(group, values, token, piece_end(group, token));
    }
}

SIMD_FUNCTION void attend_span(QueryGroup *group, int32_t span) {
    int32_t begin = MAX(span, group->begin);
    int32_t end = MIN(span + SPAN, group->end);
    memset(group->scores, 0, group->count * sizeof group->scores[0]);
    for (int32_t token = begin; token < end; token = piece_end(group, token)) {
        score_piece(group, token, piece_end(group, token));
    }
    gather_span(group, span, HOST_VALUES);
}

// A group is too large to clear.
SIMD_INLINE void begin_group(QueryGroup *group, const Host *host, const AttentionSpec *spec,
                             int32_t row, int32_t kv_head, int32_t value_size) {
    group->host = host;
    group->spec = spec;
    group->kv_head = kv_head;
    group->blocks = host_blocks(host, spec, row);
    group->gates = NULL;
    group->value_size = value_size;
    group->stride = ROUND_UP((size_t)value_size, SIMD_LANES);
    group->count = 0;
}

SIMD_INLINE void add_query(QueryGroup *group, const Attention *attention, int32_t row,
                           int32_t head) {
    const AttentionSpec *spec = group->spec;
    HostKeys seen = host_visible(group->host, attention, row);
    size_t start = ((size_t)row * spec->query_heads + head) * spec->head_size;
    Query *query = &group->queries[group->count];
    const float *sinks = view_address(attention->sinks);
    *query = (Query){
        .total = {sinks != NULL ? 1.0f : 0},
        .best = sinks != NULL ? sinks[head] : -FLT_MAX,
        .begin = seen.begin,
        .end = seen.end,
        .offset = bytes_of(SIMD_ACTIVATIONS, start),
    };
    const char *stored = (const char *)view_address(attention->queries) + query->offset;
    float *scaled = group->heads + group->count++ * group->stride;
    convert(SIMD_ACTIVATIONS, stored, spec->head_size, attention->scale, FORMAT_F32, scaled);
}

SIMD_FUNCTION void attend_group(QueryGroup *group, void (*attend)(QueryGroup *, int32_t span),
                                char *output) {
    group->begin = group->queries[0].begin;
    group->end = group->queries[group->count - 1].end;
    memset(group->sums, 0, group->count * group->stride * sizeof(float));
    for (int32_t span = group->begin / SPAN * SPAN; span < group->end; span += SPAN) {
        attend(group, span);
    }
    for (int32_t i = 0; i < group->count; i++) {
        const Query *query = &group->queries[i];
        float *sums = group->sums + i * group->stride;
        for (int32_t j = 0; group->gates != NULL && j < group->value_size; j += SIMD_LANES) {
            Vector gates =
                vector_read(SIMD_ACTIVATIONS, group->gates + query->offset, j, group->value_size);
            vector_store(sums + j, vector_load(sums + j) * gates);
        }
        convert(FORMAT_F32, sums, group->value_size, 1 / vector_sum(query->total), SIMD_ACTIVATIONS,
                output + query->offset);
    }
}

SIMD_FUNCTION void attend_task(void *context, int32_t item, int32_t thread) {
    const CpuAttending *job = context;
    const AttentionSpec *spec = host_spec(job->host, job->attention->layer);
    const CpuRun *run = &job->runs[item % job->run_count];
    (void)thread;
    QueryGroup group;
    begin_group(&group, job->host, spec, run->first_row, item / job->run_count, spec->head_size);
    group.gates = view_address(job->attention->gates);

    int32_t sharing = spec->query_heads / spec->kv_heads;
    int32_t count = run->row_count * sharing;
    for (int32_t i = 0; i < count; i++) {
        add_query(&group, job->attention, run->first_row + i / sharing,
                  group.kv_head * sharing + i % sharing);
        if (group.count == CPU_ATTENTION_QUERIES || i == count - 1) {
            attend_group(&group, attend_span, job->output);
            group.count = 0;
        }
    }
}
