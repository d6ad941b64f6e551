// A short, causal, depthwise convolution, for four channels of one sequence.
//
// Shapes: input [rows][width], weights [taps][width], state [taps - 1][width] -> [rows][width]
#pragma once

#include "kernels/cuda/runtime/device.cuh"

constexpr int PAST_INPUTS = LAYER_MAX_TAPS - 1;
// Nothing is left of a state after this, and a chunk's sums of them stay precise.
constexpr float LEAST_LOG_DECAY = -40;

__device__ inline float silu(float value) {
    return value * sigmoid(value);
}

__device__ inline float softplus(float value) {
    return fmaxf(value, 0) + log1pf(__expf(-fabsf(value)));
}

// One layer's part of each slot of state.
struct StateLayer {
    float *base;
    size_t slot_size;
    const StepSpeculation *speculation; // Null unless the step has draft tokens.

    StateLayer(const Gpu *gpu, int offset)
        : base(gpu->base.state_pool + offset), slot_size(gpu->base.limits.state_size),
          speculation(gpu->step.verifies ? gpu->step.speculation : nullptr) {
    }
    __device__ float *of(const AttentionSequence &sequence) const {
        return base + sequence.state_slot * slot_size;
    }
    // From a sequence's state to its checkpoint after the row at `offset`, in floats. 0 if it has
    // none.
    __device__ ptrdiff_t to_checkpoint(const AttentionSequence &sequence, int index,
                                       int offset) const {
        if (speculation == nullptr || offset + 1 >= sequence.row_count) {
            return 0;
        }
        return (speculation[index].checkpoint + offset - sequence.state_slot) *
               ptrdiff_t(slot_size);
    }
    // If not, what the slot holds is another's.
    __device__ static bool has_history(const AttentionSequence &sequence) {
        return sequence.length > sequence.row_count;
    }
};

struct ConvolutionArguments {
    StateLayer state; // [taps - 1][width], oldest first.
    const float *weights;
    const float *bias;
    int unused_taps; // The kernels always have LAYER_MAX_TAPS, and these first ones are zero.
    int width;

    ConvolutionArguments(const Gpu *gpu, const Convolution *convolution)
        : state(gpu, convolution->state), weights(floats_of(convolution->weights)),
          bias(floats_of(convolution->bias)), unused_taps(LAYER_MAX_TAPS - convolution->taps),
          width(convolution->width) {
    }
};

// Input is a function from a row of the step to its four channels.
//
// Threads may share a sequence in runs of at least PAST_INPUTS rows. Only the first then reads the
// state, so that one is to write it too.
template <typename Input>
class Convolver {
  public:
    __device__ Convolver(const ConvolutionArguments &job, const AttentionSequence &sequence,
                         int column, Input input)
        : job(job), sequence(sequence), state(job.state.of(sequence) + column), input(input),
          bias(job.bias != nullptr ? load_four(FORMAT_F32, job.bias, column) : float4{}) {
#pragma unroll
        for (int tap = 0; tap < LAYER_MAX_TAPS; tap++) {
            int index = (tap - job.unused_taps) * job.width + column;
            weights[tap] = index >= 0 ? load_four(FORMAT_F32, job.weights, index) : float4{};
        }
    }

    // To one of the sequence's rows in this step.
    __device__ void seek(int offset) {
        seek(offset, [&](int i) { return input(sequence.first_row + offset - PAST_INPUTS + i); });
    }

    // For a caller that has the inputs: earlier(i) is the i-th of the PAST_INPUTS before that row.
    template <typename Earlier>
    __device__ void seek(int offset, Earlier earlier) {
#pragma unroll
        for (int i = 0; i < PAST_INPUTS; i++) {
            int source = offset - PAST_INPUTS + i;
            int stored = offset + i - job.unused_taps;
            past[i] = {};
            if (source >= 0) {
                past[i] = earlier(i);
            } else if (stored >= 0 && StateLayer::has_history(sequence)) {
                past[i] = load_four(FORMAT_F32, state, stored * job.width);
            }
        }
        next_offset = offset;
    }

    __device__ float4 next() {
        return next(input(sequence.first_row + next_offset));
    }

    // What the earlier inputs give the next output.
    __device__ float4 carried() const {
        float4 sum = bias;
#pragma unroll
        for (int i = 0; i < PAST_INPUTS; i++) {
            sum = add_product(sum, weights[i], past[i]);
        }
        return sum;
    }

    __device__ float4 next(float4 newest) {
        float4 sum = add_product(carried(), weights[PAST_INPUTS], newest);
#pragma unroll
        for (int i = 0; i < PAST_INPUTS; i++) {
            past[i] = i + 1 < PAST_INPUTS ? past[(i + 1) % PAST_INPUTS] : newest;
        }
        next_offset++;
        return sum;
    }

    __device__ void save() {
        if (next_offset != sequence.row_count) {
            seek(sequence.row_count);
        }
        store(0);
    }

    // After `next`, for the step's sequence at `index`.
    __device__ void checkpoint(int index) {
        if (ptrdiff_t distance = job.state.to_checkpoint(sequence, index, next_offset - 1)) {
            store(distance);
        }
    }

  private:
    __device__ void store(ptrdiff_t distance) {
#pragma unroll
        for (int i = 0; i < PAST_INPUTS; i++) {
            if (i >= job.unused_taps) {
                store_four(FORMAT_F32, state + distance, (i - job.unused_taps) * job.width,
                           past[i]);
            }
        }
    }

    const ConvolutionArguments &job;
    AttentionSequence sequence;
    float *state;
    Input input;
    float4 bias;
    float4 weights[LAYER_MAX_TAPS];
    float4 past[PAST_INPUTS];
    int next_offset;

    __device__ static float4 add_product(float4 sum, float4 left, float4 right) {
        return {fmaf(left.x, right.x, sum.x), fmaf(left.y, right.y, sum.y),
                fmaf(left.z, right.z, sum.z), fmaf(left.w, right.w, sum.w)};
    }
};
