// The operations on the state pool, a token at a time.
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "kernels/reference/operations.h"

// The `count` floats of state from which a row goes on.
static float *state_before(const Host *host, const StepSequence *sequence, int32_t row,
                           int32_t offset, int32_t count) {
    float *state = host_state(host, sequence->state_slot, offset);
    if (host->rows[row].position == 0) {
        memset(state, 0, count * sizeof *state);
    }
    return state;
}

// In place. The state is [taps - 1][width], oldest first.
static void convolve(const Host *host, const Convolution *convolution, const StepSequence *sequence,
                     int32_t row, float *values) {
    int32_t width = convolution->width;
    int32_t kept = convolution->taps - 1;
    float *state = state_before(host, sequence, row, convolution->state, kept * width);
    for (int32_t i = 0; i < width; i++) {
        double sum = convolution->bias.buffer != NULL ? row_of(convolution->bias, 0, width)[i] : 0;
        for (int32_t tap = 0; tap < kept; tap++) {
            sum += (double)row_of(convolution->weights, tap, width)[i] * state[tap * width + i];
            state[tap * width + i] = tap + 1 < kept ? state[(tap + 1) * width + i] : values[i];
        }
        values[i] = (float)(sum + (double)row_of(convolution->weights, kept, width)[i] * values[i]);
    }
}

void reference_convolve(Instance *instance, const Convolution *convolution, View output) {
    const Host *host = (Host *)instance;
    int32_t width = convolution->width;
    const StepSequence *sequence = host->sequences;
    for (int32_t row = 0; row < host->row_count; row++) {
        sequence += row == sequence->first_row + sequence->row_count;
        float *b = host->product + (size_t)row * 3 * width;
        float *c = b + width;
        float *x = c + width;
        for (int32_t i = 0; i < width; i++) {
            x[i] *= b[i];
        }
        convolve(host, convolution, sequence, row, x);
        for (int32_t i = 0; i < width; i++) {
            row_of(output, row, width)[i] = c[i] * x[i];
        }
    }
}

static double softplus(double value) {
    return fmax(value, 0) + log1p(exp(-fabs(value)));
}

// `qkv` is the row's, after the convolution and silu. `state` is the head's, as [key][value].
static void attend_delta_head(const Host *host, const DeltaAttention *attention, int32_t row,
                              int32_t head, const float *qkv, float *state, View output) {
    int32_t size = host->base.limits.delta_size;
    int32_t width = host->base.limits.delta_heads * size;
    int32_t index = row * host->base.limits.delta_heads + head;
    const float *query = qkv + head * size;
    const float *key = query + width;
    const float *value = key + width;
    double query_length = sqrt(row_dot(query, query, size) + LAYER_DELTA_EPSILON);
    double key_length = sqrt(row_dot(key, key, size) + LAYER_DELTA_EPSILON);
    double beta = sigmoid(*row_of(attention->betas, index, 1));

    double recalled[LAYER_MAX_DELTA_SIZE] = {0};
    for (int32_t i = 0; i < size; i++) {
        double step = softplus((double)row_of(attention->decays, index, size)[i] +
                               row_of(attention->decay_biases, head, size)[i]);
        double decay = exp(*row_of(attention->rates, head, 1) * step);
        for (int32_t j = 0; j < size; j++) {
            state[i * size + j] = (float)(state[i * size + j] * decay);
            recalled[j] += key[i] / key_length * state[i * size + j];
        }
    }
    double sums[LAYER_MAX_DELTA_SIZE] = {0};
    for (int32_t i = 0; i < size; i++) {
        for (int32_t j = 0; j < size; j++) {
            state[i * size + j] += (float)(key[i] / key_length * beta * (value[j] - recalled[j]));
            sums[j] += query[i] / query_length * state[i * size + j];
        }
    }

    float *result = row_of(output, index, size);
    for (int32_t j = 0; j < size; j++) {
        result[j] = (float)(sums[j] / sqrt(size));
    }
    row_normalize(&attention->norm, result, size, result);
    for (int32_t j = 0; j < size; j++) {
        result[j] = (float)(result[j] * sigmoid(row_of(attention->gates, index, size)[j]));
    }
}

void reference_attend_delta(Instance *instance, const DeltaAttention *attention, View output) {
    const Host *host = (Host *)instance;
    int32_t heads = host->base.limits.delta_heads;
    int32_t head_state = host->base.limits.delta_size * host->base.limits.delta_size;
    int32_t width = attention->convolution.width;
    float *qkv = memory_allocate(width, sizeof *qkv);
    const StepSequence *sequence = host->sequences;
    for (int32_t row = 0; row < host->row_count; row++) {
        sequence += row == sequence->first_row + sequence->row_count;
        memcpy(qkv, row_of(attention->qkv, row, width), width * sizeof *qkv);
        convolve(host, &attention->convolution, sequence, row, qkv);
        for (int32_t i = 0; i < width; i++) {
            qkv[i] = (float)(qkv[i] * sigmoid(qkv[i]));
        }
        float *state = state_before(host, sequence, row, attention->state, heads * head_state);
        for (int32_t head = 0; head < heads; head++) {
            attend_delta_head(host, attention, row, head, qkv, state + head * head_state, output);
        }
    }
    free(qkv);
}

// One row of linear attention.
typedef struct {
    const LinearAttention *attention;
    const float *product;
    const float *steps;
    float *convolved; // After silu.
} LinearRow;

static void convolve_linear_row(const Host *host, const LinearRow *own, int32_t row) {
    const LinearLayout *layout = &own->attention->layout;
    for (int32_t head = 0; head < layout->shape.heads; head++) {
        for (LinearInput input = LINEAR_QUERY; input <= LINEAR_VALUE; input++) {
            memcpy(own->convolved + linear_channel(layout, input, head),
                   own->product + linear_column(layout, input, head),
                   linear_size(&layout->shape, input) * sizeof(float));
        }
    }
    convolve(host, &own->attention->convolution, host->rows[row].sequence, row, own->convolved);
    for (int32_t i = 0; i < own->attention->convolution.width; i++) {
        own->convolved[i] = (float)(own->convolved[i] * sigmoid(own->convolved[i]));
    }
}

// Gives the head's result before the norm and the gate. `state` is the head's, as [value][key].
static void attend_linear_head(const LinearRow *own, int32_t head, float *state, float *result) {
    const LinearAttention *attention = own->attention;
    const LinearLayout *layout = &attention->layout;
    bool is_delta = attention->rule == LINEAR_GATED_DELTA;
    int32_t keys = layout->shape.key_size;
    int32_t size = layout->shape.value_size;
    const float *query = own->convolved + linear_channel(layout, LINEAR_QUERY, head);
    const float *key = own->convolved + linear_channel(layout, LINEAR_KEY, head);
    const float *value = own->convolved + linear_channel(layout, LINEAR_VALUE, head);
    double query_length =
        is_delta ? sqrt((row_dot(query, query, keys) + LAYER_DELTA_EPSILON) * keys) : 1;
    double key_length = is_delta ? sqrt(row_dot(key, key, keys) + LAYER_DELTA_EPSILON) : 1;
    double step = softplus((double)own->steps[linear_column(layout, LINEAR_STEP, head)] +
                           *row_of(attention->step_biases, head, 1));
    double decay = exp(*row_of(attention->rates, head, 1) * step);
    double strength =
        is_delta ? sigmoid(own->steps[linear_column(layout, LINEAR_BETA, head)]) : step;
    for (int32_t j = 0; j < size; j++) {
        float *kept = state + j * keys;
        double recalled = is_delta ? row_dot(key, kept, keys) * decay / key_length : 0;
        double written = strength * (value[j] - recalled) / key_length;
        for (int32_t i = 0; i < keys; i++) {
            kept[i] = (float)(decay * kept[i] + key[i] * written);
        }
        double skipped = is_delta ? 0 : *row_of(attention->skips, head, 1) * value[j];
        result[j] = (float)(row_dot(query, kept, keys) / query_length + skipped);
    }
}

static void gate_linear_row(const LinearRow *own, float *result) {
    const LinearLayout *layout = &own->attention->layout;
    int32_t size = layout->shape.value_size;
    for (int32_t i = 0; i < layout->shape.heads * size; i++) {
        double gate = own->product[linear_column(layout, LINEAR_GATE, i / size) + i % size];
        result[i] = (float)(result[i] * gate * sigmoid(gate));
    }
}

static void finish_linear_row(const LinearRow *own, float *result) {
    const LinearAttention *attention = own->attention;
    const LinearShape *shape = &attention->layout.shape;
    bool is_delta = attention->rule == LINEAR_GATED_DELTA;
    int32_t width = linear_norm_heads(attention) * shape->value_size;
    if (!is_delta) {
        gate_linear_row(own, result);
    }
    for (int32_t first = 0; first < shape->heads * shape->value_size; first += width) {
        const float *weights = row_of(attention->norm.weight, is_delta ? 0 : first, 1);
        float *part = result + first;
        double length = sqrt(row_dot(part, part, width) / width + attention->norm.epsilon);
        for (int32_t i = 0; i < width; i++) {
            part[i] = (float)(part[i] / length * weights[i]);
        }
    }
    if (is_delta) {
        gate_linear_row(own, result);
    }
}

void reference_attend_linear(Instance *instance, const Matrix *matrix,
                             const LinearAttention *attention, View output) {
    const Host *host = (Host *)instance;
    const LinearShape *shape = &attention->layout.shape;
    int32_t head_state = shape->key_size * shape->value_size;
    LinearRow own = {attention,
                     .convolved = memory_allocate(attention->convolution.width, sizeof(float))};
    for (int32_t row = 0; row < host->row_count; row++) {
        own.product = host->product + (size_t)row * matrix->outputs;
        own.steps = attention->steps != NULL ? host->steps + (size_t)row * attention->steps->outputs
                                             : own.product;
        convolve_linear_row(host, &own, row);
        float *state = state_before(host, host->rows[row].sequence, row, attention->state,
                                    shape->heads * head_state);
        float *result = row_of(output, row, shape->heads * shape->value_size);
        for (int32_t head = 0; head < shape->heads; head++) {
            attend_linear_head(&own, head, state + head * head_state,
                               result + head * shape->value_size);
        }
        finish_linear_row(&own, result);
    }
    free(own.convolved);
}
