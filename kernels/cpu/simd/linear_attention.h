// Linear attention, in three passes that work in place on the product: the convolution, since a
// group's heads share part of it; each head's state; and the norm, which may span heads.
//
// Shapes: product [rows][outputs] float32, state [head][key][value] -> [rows][heads][value]
// Source: kernels/linear_attention.h.
#pragma once

#include "kernels/cpu/simd/activation.h"
#include "kernels/cpu/simd/causal_conv1d.h"
#include "kernels/cpu/simd/delta_rule.h"

SIMD_INLINE float *linear_input(const CpuLinear *job, int32_t row, LinearInput input,
                                int32_t head) {
    return job->host->product + (size_t)row * job->width +
           linear_column(&job->attention->layout, input, head);
}

// Of one of KDA's inputs, of which a head has `size` activations.
SIMD_INLINE const char *kda_input(const CpuLinear *job, View input, int32_t size, size_t row,
                                  int32_t head) {
    size_t index = row * job->attention->layout.shape.heads + head;
    return (const char *)view_address(input) + bytes_of(SIMD_ACTIVATIONS, index * size);
}

SIMD_FUNCTION void convolve_input(const CpuLinear *job, const StepSequence *sequence,
                                  LinearInput input, int32_t head) {
    const LinearAttention *attention = job->attention;
    int32_t size = linear_size(&attention->layout.shape, input);
    int32_t first = linear_channel(&attention->layout, input, head);
    float *kept =
        convolution_state(job->host, &attention->convolution, sequence, first, first + size);
    for (int32_t row = sequence->first_row; row < sequence->first_row + sequence->row_count;
         row++) {
        float *numbers = linear_input(job, row, input, head);
        for (int32_t i = 0; i < size; i += SIMD_LANES) {
            Vector sum = convolve(&attention->convolution, kept, first + i, first + size,
                                  vector_read(FORMAT_F32, numbers, i, size));
            vector_write(FORMAT_F32, numbers, i, size, vector_silu(sum));
        }
        host_checkpoint_channels(job->host, row, &attention->convolution, first, first + size);
        if (attention->rule != LINEAR_MAMBA2 && input != LINEAR_VALUE) {
            float squares = sum_squares(FORMAT_F32, numbers, size, 0) + LAYER_DELTA_EPSILON;
            float scale = 1 / sqrtf(input == LINEAR_QUERY ? squares * (float)size : squares);
            convert(FORMAT_F32, numbers, size, scale, FORMAT_F32, numbers);
        }
    }
}

// An item is one input of one head. A group's first head stands for the others' queries and keys.
SIMD_FUNCTION void convolve_linear_task(void *context, int32_t item, int32_t thread) {
    const CpuLinear *job = context;
    const LinearLayout *layout = &job->attention->layout;
    int32_t groups = layout->shape.groups;
    LinearInput input = item < groups       ? LINEAR_QUERY
                        : item < 2 * groups ? LINEAR_KEY
                                            : LINEAR_VALUE;
    int32_t head =
        input == LINEAR_VALUE ? item - 2 * groups : linear_head(layout, item % groups, 0);
    (void)thread;
    for (int32_t index = 0; index < job->host->sequence_count; index++) {
        convolve_input(job, &job->host->sequences[index], input, head);
    }
}

SIMD_FUNCTION void read_key_steps(const CpuLinear *job, int32_t row, int32_t head,
                                  DeltaToken *token) {
    const LinearAttention *attention = job->attention;
    int32_t keys = attention->layout.shape.key_size;
    const char *steps = kda_input(job, attention->kda.steps, keys, row, head);
    const float *biases = (const float *)view_address(attention->step_biases) + head * keys;
    float rate = ((const float *)view_address(attention->rates))[head];
    for (int32_t i = 0; i < keys; i += SIMD_LANES) {
        Vector step = vector_softplus(vector_read(SIMD_ACTIVATIONS, steps, i, keys) +
                                      vector_read(FORMAT_F32, biases, i, keys));
        vector_store(token->decays + i, vector_exp(rate * step));
    }
    const char *beta = kda_input(job, attention->kda.betas, 1, row, head);
    token->beta = vector_sigmoid(vector_read(SIMD_ACTIVATIONS, beta, 0, 1))[0];
}

SIMD_FUNCTION void read_head_step(const CpuLinear *job, int32_t row, int32_t head,
                                  DeltaToken *token) {
    const LinearAttention *attention = job->attention;
    const LinearLayout *layout = &attention->layout;
    const float *steps = token->recalls ? job->host->steps + (size_t)row * attention->steps->outputs
                                        : job->host->product + (size_t)row * job->width;
    float bias = ((const float *)view_address(attention->step_biases))[head];
    Vector step =
        vector_softplus(vector_of(steps[linear_column(layout, LINEAR_STEP, head)] + bias));
    Vector decay = vector_exp(((const float *)view_address(attention->rates))[head] * step);
    for (int32_t i = 0; i < layout->shape.key_size; i += SIMD_LANES) {
        vector_store(token->decays + i, decay);
    }
    token->beta =
        token->recalls
            ? vector_sigmoid(vector_of(steps[linear_column(layout, LINEAR_BETA, head)]))[0]
            : step[0];
}

SIMD_FUNCTION void read_linear_token(const CpuLinear *job, int32_t row, int32_t head,
                                     DeltaToken *token) {
    const LinearShape *shape = &job->attention->layout.shape;
    for (LinearInput input = LINEAR_QUERY; input <= LINEAR_VALUE; input++) {
        size_t bytes = linear_size(shape, input) * sizeof(float);
        memcpy(token->parts[input], linear_input(job, row, input, head), bytes);
        // A head's rows lie too far apart for the processor to foresee.
        const float *next = linear_input(job, MIN(row + 1, job->host->row_count - 1), input, head);
        for (size_t i = 0; i < bytes; i += CACHE_LINE) {
            __builtin_prefetch((const char *)next + i);
        }
    }
    token->recalls = job->attention->rule != LINEAR_MAMBA2;
    if (job->attention->rule == LINEAR_KDA) {
        read_key_steps(job, row, head, token);
    } else {
        read_head_step(job, row, head, token);
    }
    for (int32_t i = 0; i < shape->key_size; i += SIMD_LANES) {
        vector_store(token->decayed_key + i,
                     vector_load(token->decays + i) * vector_load(token->parts[LINEAR_KEY] + i));
    }
}

// An item is one head of every sequence. Its results take the place of its values.
SIMD_FUNCTION void attend_linear_task(void *context, int32_t head, int32_t thread) {
    const CpuLinear *job = context;
    const Host *host = job->host;
    const LinearAttention *attention = job->attention;
    int32_t keys = attention->layout.shape.key_size;
    int32_t size = attention->layout.shape.value_size;
    const float *skips = view_address(attention->skips);
    DeltaToken token = {0};
    (void)thread;
    for (int32_t row = 0; row < host->row_count; row++) {
        int32_t slot = host->rows[row].sequence->state_slot;
        float *state = host_state(host, slot, attention->state + head * keys * size);
        if (host->rows[row].position == 0) {
            memset(state, 0, (size_t)keys * size * sizeof *state);
        }
        read_linear_token(job, row, head, &token);
        update_state(&token, state, keys, size);
        host_checkpoint(host, row, attention->state + head * keys * size, keys * size);
        float *values = linear_input(job, row, LINEAR_VALUE, head);
        for (int32_t i = 0; i < size; i += SIMD_LANES) {
            Vector skipped =
                (skips != NULL ? skips[head] : 0) * vector_load(token.parts[LINEAR_VALUE] + i);
            vector_write(FORMAT_F32, values, i, size, vector_load(token.result + i) + skipped);
        }
    }
}

SIMD_INLINE Vector read_gate(const CpuLinear *job, int32_t row, int32_t head, int32_t first) {
    int32_t size = job->attention->layout.shape.value_size;
    if (job->attention->rule == LINEAR_KDA) {
        const char *gates = kda_input(job, job->attention->kda.gates, size, row, head);
        return vector_sigmoid(vector_read(SIMD_ACTIVATIONS, gates, first, size));
    }
    return vector_silu(
        vector_read(FORMAT_F32, linear_input(job, row, LINEAR_GATE, head), first, size));
}

// The heads from `first` that share a norm.
SIMD_FUNCTION void finish_linear_heads(const CpuLinear *job, int32_t row, int32_t first) {
    const LinearAttention *attention = job->attention;
    const LinearShape *shape = &attention->layout.shape;
    bool is_delta = attention->rule != LINEAR_MAMBA2;
    int32_t size = shape->value_size;
    int32_t end = first + linear_norm_heads(attention);
    float squares = 0;
    for (int32_t head = first; head < end; head++) {
        float *results = linear_input(job, row, LINEAR_VALUE, head);
        squares += is_delta ? sum_squares(FORMAT_F32, results, size, 0) : 0;
        for (int32_t i = 0; i < size; i += SIMD_LANES) {
            Vector gate = read_gate(job, row, head, i);
            vector_write(FORMAT_F32, results, i, size,
                         gate * vector_read(FORMAT_F32, results, i, size));
        }
        squares += is_delta ? 0 : sum_squares(FORMAT_F32, results, size, 0);
    }
    float scale = 1 / sqrtf(squares / (float)((end - first) * size) + attention->norm.epsilon);
    for (int32_t head = first; head < end; head++) {
        const float *results = linear_input(job, row, LINEAR_VALUE, head);
        const float *weights = view_address(attention->norm.weight);
        weights += is_delta ? 0 : head * size;
        size_t start = ((size_t)row * shape->heads + head) * size;
        for (int32_t i = 0; i < size; i += SIMD_LANES) {
            vector_write(SIMD_ACTIVATIONS, job->output + bytes_of(SIMD_ACTIVATIONS, start), i, size,
                         scale * vector_read(FORMAT_F32, results, i, size) *
                             vector_read(FORMAT_F32, weights, i, size));
        }
    }
}

SIMD_FUNCTION void finish_linear_task(void *context, int32_t item, int32_t thread) {
    const CpuLinear *job = context;
    const LinearShape *shape = &job->attention->layout.shape;
    (void)thread;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(job->host, item); row++) {
        for (int32_t head = 0; head < shape->heads; head += linear_norm_heads(job->attention)) {
            finish_linear_heads(job, row, head);
        }
    }
}
