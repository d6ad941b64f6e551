#include "kernels/work.h"

#include <math.h>

#include "config/base/numbers.h"

Work work_of_upload(const StepLimits *limits, const StepBatch *batch, int32_t group_count) {
    size_t words =
        batch->row_count + batch->ban_count + (size_t)batch->given_count * limits->hidden;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        words += (size_t)group_count * DIVIDE_UP(batch->sequences[i].length, limits->block_size);
    }
    return work_of_bytes(words * sizeof(int32_t) + batch->sample_count * sizeof(StepSample));
}

Work work_of_moves(const BlockMove *moves, int32_t count, size_t block_bytes) {
    size_t passes = 0;
    for (int32_t i = 0; i < count; i++) {
        passes += moves[i].from == moves[i].to ? 1 : 2; // Values that stay need not be touched.
    }
    return work_of_bytes(passes * block_bytes);
}

Work work_of_embedding(const StepLimits *limits, const StepBatch *batch, const Matrix *table) {
    size_t looked_up = table != NULL ? table->bytes / table->outputs : 0;
    return work_of_bytes(sizeof(float) * limits->hidden * batch->given_count +
                         looked_up * (batch->row_count - batch->given_count));
}

Work work_of_product(Matrix matrix, int32_t rows) {
    return (Work){(double)matrix.bytes, 2.0 * matrix.inputs * matrix.outputs * rows};
}

Work work_of_moe(const StepLimits *limits, Matrix router, Matrix gate_up, Matrix down,
                 int32_t rows) {
    double passed_over = pow(1 - (double)limits->experts_per_token / limits->experts, rows);
    Work experts = work_add(work_of_product(gate_up, rows), work_of_product(down, rows));
    experts.bytes *= limits->experts * (1 - passed_over) + limits->shared_members;
    experts.operations *= limits->experts_per_token + limits->shared_members;
    return work_add(work_of_product(router, rows), experts);
}

// The keys that a sequence's first `tokens` see, added up.
static double keys_seen(double tokens, double window) {
    double growing = MIN(tokens, window);
    return growing * (growing + 1) / 2 + (tokens - growing) * window;
}

Work work_of_attention(const StepLimits *limits, const StepBatch *batch, int32_t layer,
                       bool is_bidirectional) {
    const AttentionSpec *spec = &limits->attention[layer];
    double widest = spec->window > 0 ? spec->window : limits->length;
    size_t token_bytes = format_bytes(limits->kv_format, spec_token_numbers(spec));
    int32_t value_size = spec->latent_size > 0 ? spec->latent_size : spec->head_size;
    Work work = {0};
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        double length = batch->sequences[i].length;
        double rows = batch->sequences[i].row_count;
        double seen = is_bidirectional
                          ? rows * length
                          : keys_seen(length, widest) - keys_seen(length - rows, widest);
        work.bytes += (double)token_bytes * MIN(length, widest + rows - 1);
        work.operations += 2.0 * spec->query_heads * (spec->head_size + value_size) * seen;
    }
    return work;
}

Work work_of_encoder_attention(const StepBatch *batch, const EncoderAttention *attention) {
    Work work = {0};
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        double length = batch->sequences[i].length;
        double seen = 2 * keys_seen(length, encoder_reach(attention) + 1) - length;
        work.operations += 4.0 * attention->heads * attention->head_size * seen;
    }
    return work;
}

Work work_of_mla(const StepLimits *limits, const StepBatch *batch, int32_t layer, Matrix matrix,
                 Matrix key_map, Matrix value_map) {
    int32_t heads = limits->attention[layer].query_heads;
    int32_t rows = batch->row_count;
    Work maps = work_add(work_of_product(key_map, rows), work_of_product(value_map, rows));
    maps = (Work){heads * maps.bytes, heads * maps.operations};
    return work_add(work_add(work_of_product(matrix, rows), maps),
                    work_of_attention(limits, batch, layer, false));
}

static double state_bytes(const StepBatch *batch, double floats) {
    int32_t passes = 0;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        passes += batch->sequences[i].length > batch->sequences[i].row_count ? 2 : 1;
    }
    return passes * floats * sizeof(float);
}

Work work_of_convolution(const StepBatch *batch, const Convolution *convolution) {
    double weights = (double)convolution->taps * convolution->width;
    return (Work){weights * sizeof(float) + state_bytes(batch, weights - convolution->width),
                  2 * weights * batch->row_count};
}

Work work_of_linear(const StepBatch *batch, const LinearAttention *attention,
                    Format activation_format) {
    const LinearShape *shape = &attention->layout.shape;
    size_t width = (size_t)shape->heads * shape->value_size;
    double state = (double)width * shape->key_size;
    // What is convolved, the gates, the output, and KDA's steps.
    size_t others = (attention->rule == LINEAR_KDA ? 3 : 2) * width;
    size_t numbers = (attention->convolution.width + others) * batch->row_count;
    // Each number of the state decays, and is in two products, or under the delta rule three.
    Work rule = {state_bytes(batch, state) + (double)format_bytes(activation_format, numbers),
                 (attention->rule == LINEAR_MAMBA2 ? 5 : 7) * state * batch->row_count};
    return work_add(work_of_convolution(batch, &attention->convolution), rule);
}
