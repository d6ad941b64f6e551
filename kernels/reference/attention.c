// The operations on the KV pool.
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/reference/operations.h"

enum {
    MAX_KEY_SIZE = LAYER_MAX_LATENT_SIZE + LAYER_MAX_SHARED_KEY_SIZE,
};

static void turn_pair(const RotaryEmbedding *rope, int32_t pair, StepPlace place, float *first,
                      float *second) {
    double angle = (float)ROPE_POSITION(*rope, place, pair) *
                   ((const float *)view_address(rope->frequencies))[pair];
    double x = *first;
    double y = *second;
    *first = (float)((x * cos(angle) - y * sin(angle)) * rope->scale);
    *second = (float)((y * cos(angle) + x * sin(angle)) * rope->scale);
}

void reference_apply_rope(const RotaryEmbedding *rope, StepPlace place, float *head) {
    for (int32_t i = 0; i < rope->pairs; i++) {
        turn_pair(rope, i, place, &head[i], &head[rope->pairs + i]);
    }
}

static void turn_shared(const RotaryEmbedding *rope, StepPlace place, float *shared) {
    for (int32_t i = 0; i < rope->pairs; i++) {
        turn_pair(rope, i, place, &shared[2 * i], &shared[2 * i + 1]);
    }
}

// A tile is [token][head_size].
static void *kv_address(const Host *host, const AttentionSpec *spec, int32_t row, int32_t position,
                        HostKvPart part, int32_t head) {
    const StepLimits *limits = &host->base.limits;
    size_t offset = (size_t)(position % limits->block_size) * spec->head_size;
    return host_kv_tile(host, spec, host_blocks(host, spec, row), position, part, head) +
           format_bytes(limits->kv_format, offset);
}

static void rope_queries(const Host *host, const Attention *attention, int32_t row,
                         const float *heads) {
    const AttentionSpec *spec = host_spec(host, attention->layer);
    int32_t size = spec->head_size;
    for (int32_t head = 0; head < spec->query_heads; head++) {
        const float *given = heads + (size_t)head * attention_query_stride(attention) * size;
        int32_t place = row * spec->query_heads + head;
        float *query = row_of(attention->queries, place, size);
        row_normalize(&attention->query_norm, given, size, query);
        reference_apply_rope(&spec->rope, host->rows[row].place, query);
        for (int32_t i = 0; i < size; i++) {
            query[i] *= attention_query_gain(attention, host->rows[row].position);
        }
        for (int32_t i = 0; attention->gates.buffer != NULL && i < size; i++) {
            row_of(attention->gates, place, size)[i] = (float)sigmoid(given[size + i]);
        }
    }
}

static void store_kv(const Host *host, const Attention *attention, int32_t row, const float *keys) {
    const AttentionSpec *spec = host_spec(host, attention->layer);
    Format format = host->base.limits.kv_format;
    int32_t size = spec->head_size;
    int32_t position = host->rows[row].position;
    const float *values = keys + (attention->kv_source == KV_PROJECTED ? spec->kv_heads * size : 0);
    for (int32_t head = 0; head < spec->kv_heads; head++) {
        float stored[BACKEND_MAX_HEAD_SIZE];
        row_normalize(&attention->key_norm, keys + head * size, size, stored);
        reference_apply_rope(&spec->rope, host->rows[row].place, stored);
        format_pack(format, stored, size, kv_address(host, spec, row, position, HOST_KEYS, head));
        row_normalize(&attention->value_norm, values + head * size, size, stored);
        format_pack(format, stored, size, kv_address(host, spec, row, position, HOST_VALUES, head));
    }
}

void reference_rope_and_store(Instance *instance, const Attention *attention) {
    const Host *host = (Host *)instance;
    const AttentionSpec *spec = host_spec(host, attention->layer);
    size_t width = (size_t)attention_product_heads(attention, spec) * spec->head_size;
    int32_t first_key = attention_query_stride(attention) * spec->query_heads * spec->head_size;
    for (int32_t row = 0; row < host->row_count; row++) {
        rope_queries(host, attention, row, host->product + row * width);
        if (attention->kv_source != KV_SHARED) {
            store_kv(host, attention, row, host->product + row * width + first_key);
        }
    }
}

// One query over the tokens that its row sees. A latent is the start of its own key.
static void attend_head(const Host *host, const Attention *attention, int32_t row, int32_t head,
                        const float *query, float *result) {
    const StepLimits *limits = &host->base.limits;
    const AttentionSpec *spec = host_spec(host, attention->layer);
    int32_t size = spec->head_size;
    int32_t value_size = spec->latent_size > 0 ? spec->latent_size : size;
    HostKvPart values = spec->latent_size > 0 ? HOST_KEYS : HOST_VALUES;
    int32_t kv_head = head / (spec->query_heads / spec->kv_heads);
    HostKeys seen = host_visible(host, attention, row);
    float stored[MAX_KEY_SIZE];

    double *scores = memory_allocate(seen.end, sizeof *scores);
    const float *sinks = view_address(attention->sinks);
    double sink = sinks != NULL ? sinks[head] : -INFINITY;
    double best = sink;
    for (int32_t token = seen.begin; token < seen.end; token++) {
        const void *key = kv_address(host, spec, row, token, HOST_KEYS, kv_head);
        format_unpack(limits->kv_format, key, size, stored);
        scores[token] = attention->scale * row_dot(query, stored, size);
        best = fmax(best, scores[token]);
    }

    double sums[MAX_KEY_SIZE] = {0};
    double total = exp(sink - best);
    for (int32_t token = seen.begin; token < seen.end; token++) {
        const void *value = kv_address(host, spec, row, token, values, kv_head);
        format_unpack(limits->kv_format, value, value_size, stored);
        double weight = exp(scores[token] - best);
        total += weight;
        for (int32_t i = 0; i < value_size; i++) {
            sums[i] += weight * stored[i];
        }
    }
    free(scores);

    for (int32_t i = 0; i < value_size; i++) {
        result[i] = (float)(sums[i] / total);
    }
}

void reference_attend(Instance *instance, const Attention *attention, View output) {
    const Host *host = (Host *)instance;
    const AttentionSpec *spec = host_spec(host, attention->layer);
    int32_t size = spec->head_size;
    for (int32_t row = 0; row < host->row_count; row++) {
        for (int32_t head = 0; head < spec->query_heads; head++) {
            int32_t index = row * spec->query_heads + head;
            attend_head(host, attention, row, head, row_of(attention->queries, index, size),
                        row_of(output, index, size));
            for (int32_t i = 0; attention->gates.buffer != NULL && i < size; i++) {
                row_of(output, index, size)[i] *= row_of(attention->gates, index, size)[i];
            }
        }
    }
}

// The key ends the row's product.
static void store_latent(const Host *host, const Matrix *matrix, const Mla *attention,
                         int32_t row) {
    const AttentionSpec *spec = host_spec(host, attention->layer);
    int32_t position = host->rows[row].position;
    float *key = host->product + (size_t)(row + 1) * matrix->outputs - spec->head_size;
    row_normalize(&attention->latent_norm, key, spec->latent_size, key);
    turn_shared(&spec->rope, host->rows[row].place, key + spec->latent_size);
    format_pack(host->base.limits.kv_format, key, spec->head_size,
                kv_address(host, spec, row, position, HOST_KEYS, 0));
}

void reference_store_latents(Instance *instance, const Matrix *matrix, const Mla *attention) {
    const Host *host = (Host *)instance;
    int32_t rank = attention->query_map->inputs;
    for (int32_t row = 0; row < host->row_count; row++) {
        store_latent(host, matrix, attention, row);
        row_normalize(&attention->query_norm, host->product + (size_t)row * matrix->outputs, rank,
                      row_of(attention->query_latents, row, rank));
    }
}

// It and the rows before it have stored their latents.
static void attend_latent_row(const Host *host, const Mla *attention, int32_t row,
                              const float *projected, View output) {
    const AttentionSpec *spec = host_spec(host, attention->layer);
    int32_t latent_size = spec->latent_size;
    int32_t shared_size = spec->head_size - latent_size;
    int32_t own_size = attention->key_maps->member.inputs;
    Attention causal = {.layer = attention->layer, .scale = attention->scale};
    for (int32_t head = 0; head < spec->query_heads; head++) {
        const float *own = projected + head * (own_size + shared_size);
        float query[MAX_KEY_SIZE];
        row_project_all(host_member(attention->key_maps, head), own, query);
        row_adapt(host, row, matrix_member(attention->key_maps, head), own, query);
        memcpy(query + latent_size, own + own_size, shared_size * sizeof(float));
        turn_shared(&spec->rope, host->rows[row].place, query + latent_size);
        float mean[LAYER_MAX_LATENT_SIZE];
        attend_head(host, &causal, row, head, query, mean);
        const Matrix *map = host_member(attention->value_maps, head);
        float *value = row_of(output, row * spec->query_heads + head, map->outputs);
        row_project_all(map, mean, value);
        row_adapt(host, row, matrix_member(attention->value_maps, head), mean, value);
    }
}

void reference_attend_mla(Instance *instance, const Matrix *matrix, const Mla *attention,
                          View output) {
    const Host *host = (Host *)instance;
    for (int32_t row = 0; row < host->row_count; row++) {
        if (attention->query_map == NULL) {
            store_latent(host, matrix, attention, row);
        }
        attend_latent_row(host, attention, row, host->product + (size_t)row * matrix->outputs,
                          output);
    }
}

static void rope_keys(const Host *host, const AttentionSpec *spec, const BlockMove *move) {
    const StepLimits *limits = &host->base.limits;
    RotaryEmbedding unscaled = {spec->rope.frequencies, .scale = 1, spec->rope.pairs};
    for (int32_t head = 0; head < spec->kv_heads; head++) {
        char *tile = host_kv_tile(host, spec, &move->to, 0, HOST_KEYS, head);
        for (int32_t token = 0; token < limits->block_size; token++) {
            char *stored = tile + format_bytes(limits->kv_format, token * spec->head_size);
            float key[MAX_KEY_SIZE];
            format_unpack(limits->kv_format, stored, spec->head_size, key);
            (spec->latent_size > 0 ? turn_shared : reference_apply_rope)(
                &unscaled, step_text_place(-move->distance), key + spec->latent_size);
            format_pack(limits->kv_format, key, spec->head_size, stored);
        }
    }
}

void reference_move_blocks(Instance *instance, const BlockMove *moves, int32_t count) {
    const Host *host = (Host *)instance;
    for (const BlockMove *move = moves; move < moves + count; move++) {
        for (int32_t row = 0; row < host->base.kv_rows; row++) {
            const AttentionSpec *turned = host_copy_block(host, row, move);
            if (turned != NULL) {
                rope_keys(host, turned, move);
            }
        }
    }
}
