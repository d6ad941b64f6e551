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
    host_checkpoint_channels(host, row, convolution, 0, width);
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

// One row of linear attention.
typedef struct {
    const LinearAttention *attention;
    const float *product;
    const float *steps;
    float *convolved; // After silu.
    int32_t row;
} LinearRow;

static void convolve_linear_row(const Host *host, const LinearRow *own) {
    const LinearLayout *layout = &own->attention->layout;
    for (int32_t head = 0; head < layout->shape.heads; head++) {
        for (LinearInput input = LINEAR_QUERY; input <= LINEAR_VALUE; input++) {
            memcpy(own->convolved + linear_channel(layout, input, head),
                   own->product + linear_column(layout, input, head),
                   linear_size(&layout->shape, input) * sizeof(float));
        }
    }
    convolve(host, &own->attention->convolution, host->rows[own->row].sequence, own->row,
             own->convolved);
    for (int32_t i = 0; i < own->attention->convolution.width; i++) {
        own->convolved[i] = (float)(own->convolved[i] * sigmoid(own->convolved[i]));
    }
}

// A number of one of KDA's inputs, of which a head has `size`.
static float kda_number(const LinearRow *own, View input, int32_t size, int32_t head, int32_t i) {
    return row_of(input, own->row * own->attention->layout.shape.heads + head, size)[i];
}

static double step_of(const LinearRow *own, int32_t head, int32_t key) {
    const LinearAttention *attention = own->attention;
    int32_t keys = attention->layout.shape.key_size;
    if (attention->rule == LINEAR_KDA) {
        return softplus((double)kda_number(own, attention->kda.steps, keys, head, key) +
                        row_of(attention->step_biases, head, keys)[key]);
    }
    return softplus((double)own->steps[linear_column(&attention->layout, LINEAR_STEP, head)] +
                    *row_of(attention->step_biases, head, 1));
}

static double strength_of(const LinearRow *own, int32_t head) {
    const LinearAttention *attention = own->attention;
    if (attention->rule == LINEAR_MAMBA2) {
        return step_of(own, head, 0);
    }
    return sigmoid(attention->rule == LINEAR_KDA
                       ? kda_number(own, attention->kda.betas, 1, head, 0)
                       : own->steps[linear_column(&attention->layout, LINEAR_BETA, head)]);
}

// Gives the head's result before the norm and the gate. `state` is the head's, as [value][key].
static void attend_linear_head(const LinearRow *own, int32_t head, float *state, float *result) {
    const LinearAttention *attention = own->attention;
    const LinearLayout *layout = &attention->layout;
    bool is_delta = attention->rule != LINEAR_MAMBA2;
    int32_t keys = layout->shape.key_size;
    int32_t size = layout->shape.value_size;
    const float *query = own->convolved + linear_channel(layout, LINEAR_QUERY, head);
    const float *key = own->convolved + linear_channel(layout, LINEAR_KEY, head);
    const float *value = own->convolved + linear_channel(layout, LINEAR_VALUE, head);
    double query_length =
        is_delta ? sqrt((row_dot(query, query, keys) + LAYER_DELTA_EPSILON) * keys) : 1;
    double key_length = is_delta ? sqrt(row_dot(key, key, keys) + LAYER_DELTA_EPSILON) : 1;
    double strength = strength_of(own, head);
    double decays[LAYER_MAX_MAMBA_KEY_SIZE];
    float decayed_key[LAYER_MAX_MAMBA_KEY_SIZE];
    for (int32_t i = 0; i < keys; i++) {
        decays[i] = exp(*row_of(attention->rates, head, 1) * step_of(own, head, i));
        decayed_key[i] = (float)(decays[i] * key[i] / key_length);
    }
    for (int32_t j = 0; j < size; j++) {
        float *kept = state + j * keys;
        double recalled = is_delta ? row_dot(decayed_key, kept, keys) : 0;
        double written = strength * (value[j] - recalled) / key_length;
        for (int32_t i = 0; i < keys; i++) {
            kept[i] = (float)(decays[i] * kept[i] + key[i] * written);
        }
        double skipped = is_delta ? 0 : *row_of(attention->skips, head, 1) * value[j];
        result[j] = (float)(row_dot(query, kept, keys) / query_length + skipped);
    }
}

static void gate_linear_row(const LinearRow *own, float *result) {
    const LinearLayout *layout = &own->attention->layout;
    int32_t size = layout->shape.value_size;
    for (int32_t i = 0; i < layout->shape.heads * size; i++) {
        bool is_kda = own->attention->rule == LINEAR_KDA;
        double gate = is_kda
                          ? kda_number(own, own->attention->kda.gates, size, i / size, i % size)
                          : own->product[linear_column(layout, LINEAR_GATE, i / size) + i % size];
        result[i] = (float)(result[i] * (is_kda ? 1 : gate) * sigmoid(gate));
    }
}

static void finish_linear_row(const LinearRow *own, float *result) {
    const LinearAttention *attention = own->attention;
    const LinearShape *shape = &attention->layout.shape;
    bool is_delta = attention->rule != LINEAR_MAMBA2;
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
        own.row = row;
        own.product = host->product + (size_t)row * matrix->outputs;
        own.steps = attention->steps != NULL ? host->steps + (size_t)row * attention->steps->outputs
                                             : own.product;
        convolve_linear_row(host, &own);
        float *state = state_before(host, host->rows[row].sequence, row, attention->state,
                                    shape->heads * head_state);
        float *result = row_of(output, row, shape->heads * shape->value_size);
        for (int32_t head = 0; head < shape->heads; head++) {
            attend_linear_head(&own, head, state + head * head_state,
                               result + head * shape->value_size);
        }
        host_checkpoint(host, row, attention->state, shape->heads * head_state);
        finish_linear_row(&own, result);
    }
    free(own.convolved);
}
