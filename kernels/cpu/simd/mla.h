// Multi-head latent attention (MLA) in its absorbed form, between the grouped GEMMs with its maps.
//
// The pool has one copy of a token, in a tile of [token][head_size], which suits the sum of values.
// So the scores are found the other way about: the queries are transposed, and lanes are heads.
//
// Shapes: queries [heads][rows] and KV [token], of latent + shared -> [heads][rows][latent]
// Source: DeepSeek-V2 (2024, arXiv:2405.04434).
#pragma once

#include "kernels/cpu/simd/paged_attention.h"
#include "kernels/cpu/simd/rope.h"

enum {
    LATENT_KEY_SIZE = LAYER_MAX_LATENT_SIZE + LAYER_MAX_SHARED_KEY_SIZE,
    LATENT_PIECE = 16, // Tokens that are widened at a time. They lie in one block.
};

_Static_assert(CPU_LATENT_QUERIES *LATENT_KEY_SIZE <= CPU_ATTENTION_QUERIES * BACKEND_MAX_HEAD_SIZE,
               "a QueryGroup has room for latent queries");

// A head's own part, which its shared part follows.
SIMD_INLINE float *projected_part(const CpuMla *job, int32_t row, int32_t head) {
    const AttentionSpec *spec = job->spec;
    return job->projected + (size_t)row * job->projected_width +
           head * (job->own_size + spec->head_size - spec->latent_size);
}

SIMD_INLINE size_t head_start(const CpuMla *job, int32_t row, int32_t head, int32_t size) {
    return ((size_t)head * job->host->row_count + row) * size;
}

// The key ends the row's product.
SIMD_FUNCTION void store_latent(const CpuMla *job, int32_t row, const float *cos_sin) {
    const Host *host = job->host;
    const StepLimits *limits = &host->base.limits;
    const AttentionSpec *spec = job->spec;
    float *key = job->projected + (size_t)(row + 1) * job->projected_width - spec->head_size;
    normalize(&job->attention->latent_norm, FORMAT_F32, key, spec->latent_size, FORMAT_F32, key);
    rotate_neighbours(spec->rope.pairs, spec->rope.scale, cos_sin, key + spec->latent_size);
    int32_t position = host->rows[row].position;
    size_t start = (size_t)(position % limits->block_size) * spec->head_size;
    char *tile = host_kv_tile(host, spec, host_blocks(host, spec, row), position, HOST_KEYS, 0);
    pack_kv(limits->kv_format, key, spec->head_size, tile + bytes_of(limits->kv_format, start));
}

SIMD_FUNCTION void store_latents_task(void *context, int32_t item, int32_t thread) {
    const CpuMla *job = context;
    const Mla *attention = job->attention;
    int32_t rank = attention->query_map->inputs;
    char *latents = view_address(attention->query_latents);
    (void)thread;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(job->host, item); row++) {
        float cos_sin[LAYER_MAX_SHARED_KEY_SIZE];
        compute_cos_sin(&job->spec->rope, job->host->rows[row].place, cos_sin);
        store_latent(job, row, cos_sin);
        normalize(&attention->query_norm, FORMAT_F32, projected_part(job, row, 0), rank,
                  SIMD_ACTIVATIONS, latents + bytes_of(SIMD_ACTIVATIONS, (size_t)row * rank));
    }
}

// The shared parts are turned where they lie.
SIMD_FUNCTION void split_latents_task(void *context, int32_t item, int32_t thread) {
    const CpuMla *job = context;
    const RotaryEmbedding *rope = &job->spec->rope;
    (void)thread;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(job->host, item); row++) {
        float cos_sin[LAYER_MAX_SHARED_KEY_SIZE];
        compute_cos_sin(rope, job->host->rows[row].place, cos_sin);
        for (int32_t head = 0; head < job->spec->query_heads; head++) {
            float *own = projected_part(job, row, head);
            size_t start = bytes_of(SIMD_ACTIVATIONS, head_start(job, row, head, job->own_size));
            convert(FORMAT_F32, own, job->own_size, 1, SIMD_ACTIVATIONS, job->activations + start);
            rotate_neighbours(rope->pairs, rope->scale, cos_sin, own + job->own_size);
        }
        if (job->attention->query_map == NULL) {
            store_latent(job, row, cos_sin);
        }
    }
}

// The group's `heads` are [head_size][CPU_LATENT_QUERIES].
SIMD_FUNCTION void score_latents(QueryGroup *group, int32_t begin, int32_t end) {
    const StepLimits *limits = &group->host->base.limits;
    int32_t size = group->spec->head_size;
    _Alignas(CACHE_LINE) float keys[LATENT_PIECE * LATENT_KEY_SIZE];
    _Alignas(CACHE_LINE) float scores[LATENT_PIECE][CPU_LATENT_QUERIES] = {0};
    convert(limits->kv_format, kv_address(group, HOST_KEYS, begin, size), (end - begin) * size, 1,
            FORMAT_F32, keys);
    gemm(&(SimdGemm){
        .rows = end - begin,
        .columns = group->count,
        .depth = size,
        .left = keys,
        .left_stride = size,
        .right = (const char *)group->heads,
        .right_stride = CPU_LATENT_QUERIES,
        .right_format = FORMAT_F32,
        .sums = scores[0],
        .sums_stride = CPU_LATENT_QUERIES,
        .upcoming = kv_address(group, HOST_KEYS, MIN(end, group->end - 1), size),
    });
    for (int32_t token = begin; token < end; token++) {
        for (int32_t i = 0; i < group->count; i++) {
            group->scores[i][token % SPAN] = scores[token - begin][i];
        }
    }
}

SIMD_FUNCTION void attend_mla_span(QueryGroup *group, int32_t span) {
    int32_t end = MIN(span + SPAN, group->end);
    for (int32_t token = span; token < end; token += LATENT_PIECE) {
        score_latents(group, token, MIN(token + LATENT_PIECE, end));
    }
    gather_span(group, span, HOST_KEYS);
}

SIMD_INLINE void add_latent_query(QueryGroup *group, const CpuMla *job, int32_t row, int32_t head) {
    const AttentionSpec *spec = job->spec;
    int32_t latent_size = spec->latent_size;
    size_t start = head_start(job, row, head, latent_size);
    const float *shared = projected_part(job, row, head) + job->own_size;
    for (int32_t i = 0; i < spec->head_size; i++) {
        float number = i < latent_size ? job->mapped[start + i] : shared[i - latent_size];
        group->heads[i * CPU_LATENT_QUERIES + group->count] = job->attention->scale * number;
    }
    group->queries[group->count++] = (Query){
        .best = -FLT_MAX,
        .end = job->host->rows[row].position + 1,
        .offset = bytes_of(SIMD_ACTIVATIONS, start),
    };
}

SIMD_FUNCTION void attend_mla_task(void *context, int32_t item, int32_t thread) {
    const CpuMla *job = context;
    const AttentionSpec *spec = job->spec;
    int32_t row = item % job->host->row_count;
    int32_t first = item / job->host->row_count * CPU_LATENT_QUERIES;
    (void)thread;
    QueryGroup group;
    begin_group(&group, job->host, spec, row, 0, spec->latent_size);
    memset(group.heads, 0, (size_t)spec->head_size * CPU_LATENT_QUERIES * sizeof(float));
    for (int32_t head = first; head < MIN(first + CPU_LATENT_QUERIES, spec->query_heads); head++) {
        add_latent_query(&group, job, row, head);
    }
    attend_group(&group, attend_mla_span, job->activations);
}
