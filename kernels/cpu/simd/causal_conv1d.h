// Short, causal, depthwise convolutions. The state is oldest first, and every token goes through
// it, so a chunk and its tokens one by one give the same bits.
//
// Shapes: b, c, x [rows][3][width], weights [taps][width], state [taps - 1][width] -> [rows][width]
#pragma once

#include "kernels/cpu/simd/vector.h"

// The sequence's state, of which these channels are cleared if it begins here.
SIMD_INLINE float *convolution_state(const Host *host, const Convolution *convolution,
                                     const StepSequence *sequence, int32_t first, int32_t end) {
    float *state = host_state(host, sequence->state_slot, convolution->state);
    for (int32_t tap = 0; host_sequence_begins(sequence) && tap < convolution->taps - 1; tap++) {
        memset(state + tap * convolution->width + first, 0, (end - first) * sizeof *state);
    }
    return state;
}

// One token's channels from `channel` on, short of `end`.
SIMD_INLINE Vector convolve(const Convolution *convolution, float *state, int32_t channel,
                            int32_t end, Vector input) {
    const float *weights = view_address(convolution->weights);
    int32_t width = convolution->width;
    Vector sum = {0};
    if (convolution->bias.buffer != NULL) {
        sum = vector_read(FORMAT_F32, view_address(convolution->bias), channel, end);
    }
    for (int32_t tap = convolution->taps - 1;; tap--) {
        Vector weight = vector_read(FORMAT_F32, weights + tap * width, channel, end);
        sum = vector_multiply_add(weight, input, sum);
        if (tap == 0) {
            return sum;
        }
        float *kept = state + (tap - 1) * width;
        Vector older = vector_read(FORMAT_F32, kept, channel, end);
        vector_write(FORMAT_F32, kept, channel, end, input);
        input = older;
    }
}

SIMD_FUNCTION void convolve_task(void *context, int32_t item, int32_t thread) {
    const CpuConvolving *job = context;
    const Host *host = job->host;
    int32_t width = job->convolution->width;
    int32_t first = item * CPU_ITEM_CHANNELS;
    int32_t end = MIN(first + CPU_ITEM_CHANNELS, width);
    (void)thread;
    for (int32_t index = 0; index < host->sequence_count; index++) {
        const StepSequence *sequence = &host->sequences[index];
        float *state = convolution_state(host, job->convolution, sequence, first, end);
        for (int32_t row = sequence->first_row; row < sequence->first_row + sequence->row_count;
             row++) {
            const float *projected = job->projected + (size_t)row * 3 * width;
            char *output = job->output + bytes_of(SIMD_ACTIVATIONS, (size_t)row * width);
            for (int32_t i = first; i < end; i += SIMD_LANES) {
                Vector b = vector_read(FORMAT_F32, projected, i, end);
                Vector c = vector_read(FORMAT_F32, projected + width, i, end);
                Vector x = vector_read(FORMAT_F32, projected + 2 * width, i, end);
                Vector result = c * convolve(job->convolution, state, i, end, b * x);
                vector_write(SIMD_ACTIVATIONS, output, i, end, result);
            }
            host_checkpoint_channels(host, row, job->convolution, first, end);
        }
    }
}
