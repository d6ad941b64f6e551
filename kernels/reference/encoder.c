// The operations of a text encoder, whose sequences are whole and keep no KV.
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/reference/operations.h"

// `head` is where that head's query begins, in the product of the sequence's first row.
static void attend_head(const EncoderAttention *attention, const float *head, int32_t length,
                        int32_t position, float *result) {
    int32_t size = attention->head_size;
    size_t width = (size_t)attention->heads * size;
    int32_t begin = MAX(position - encoder_reach(attention), 0);
    int32_t end = MIN(position + encoder_reach(attention) + 1, length);
    AUTO_FREE double *scores = memory_allocate(end, sizeof *scores);
    double best = -INFINITY;
    for (int32_t token = begin; token < end; token++) {
        const float *key = head + (3 * token + 1) * width;
        scores[token] = attention->scale * row_dot(head + 3 * width * position, key, size);
        best = fmax(best, scores[token]);
    }
    double sums[ENCODER_MAX_HEAD_SIZE] = {0};
    double total = 0;
    for (int32_t token = begin; token < end; token++) {
        double weight = exp(scores[token] - best);
        total += weight;
        for (int32_t i = 0; i < size; i++) {
            sums[i] += weight * head[(3 * token + 2) * width + i];
        }
    }
    for (int32_t i = 0; i < size; i++) {
        result[i] = (float)(sums[i] / total);
    }
}

void reference_attend_encoder(Instance *instance, const EncoderAttention *attention, View output) {
    const Host *host = (Host *)instance;
    int32_t size = attention->head_size;
    size_t width = (size_t)3 * attention->heads * size;
    for (int32_t row = 0; row < host->row_count; row++) {
        for (int32_t head = 0; head < 2 * attention->heads; head++) {
            reference_apply_rope(&attention->rope, host->rows[row].place,
                                 host->product + row * width + head * size);
        }
    }
    for (int32_t row = 0; row < host->row_count; row++) {
        const StepSequence *sequence = host->rows[row].sequence;
        for (int32_t head = 0; head < attention->heads; head++) {
            attend_head(attention, host->product + sequence->first_row * width + head * size,
                        sequence->length, host->rows[row].position,
                        row_of(output, row * attention->heads + head, size));
        }
    }
}

void reference_post_norm(Instance *instance, int32_t width, const ResidualUpdate *update) {
    for (int32_t row = 0; row < ((Host *)instance)->row_count; row++) {
        float *residual = row_of(update->residual, row, width);
        row_normalize(&update->norm, residual, width, residual);
        row_normalize(&(Norm){0}, residual, width, row_of(update->normed, row, width));
    }
}
