// What the recurrent and the chunked kernels of Kimi Delta Attention (KDA) share: a head's inputs,
// and its output. A block has one head. A warp handles one vector of it, four channels to a lane,
// and lanes past the head's size hold zeros.
//
// Shapes: q, k, v, decay, gate [rows][heads][size]; beta [rows][heads]; state [head][key][value]
// Source: Kimi Linear (2025, arXiv:2510.26692).
#pragma once

#include "kernels/cuda/ssm/causal_conv1d.cuh"

constexpr int DELTA_SIZE = LAYER_MAX_DELTA_SIZE;
constexpr int DELTA_WARPS = 8;
constexpr int DELTA_THREADS = DELTA_WARPS * WARP;

enum DeltaInput {
    QUERY,
    KEY,
    VALUE,
    LOG_DECAY,
    DELTA_INPUTS
};

struct DeltaArguments {
    ConvolutionArguments convolution;
    StateLayer state; // [head][key][value]
    const AttentionSequence *sequences;
    DeltaPlan plan;
    char *chunks;
    const void *qkv;
    const void *decays;
    const void *gates;
    const uint16_t *betas;
    const float *decay_biases;
    const float *rates;
    const float *norm_weight;
    void *output;
    Format format;
    int heads;
    int size;
    float epsilon;
    bool is_chunked; // For sequences of more than one row.

    DeltaArguments(const Gpu *gpu, const DeltaAttention *attention, void *output_rows)
        : convolution(gpu, &attention->convolution), state(gpu, attention->state),
          sequences(gpu->step.sequences), plan(gpu->step.delta), chunks(gpu->delta_chunks),
          qkv(view_address(attention->qkv)), decays(view_address(attention->decays)),
          gates(view_address(attention->gates)),
          betas(static_cast<const uint16_t *>(view_address(attention->betas))),
          decay_biases(floats_of(attention->decay_biases)), rates(floats_of(attention->rates)),
          norm_weight(floats_of(attention->norm.weight)), output(output_rows),
          format(gpu->base.activation_format), heads(gpu->base.limits.delta_heads),
          size(gpu->base.limits.delta_size), epsilon(attention->norm.epsilon),
          is_chunked(gpu_chunks_deltas(gpu)) {
    }

    __device__ static int head() {
        return blockIdx.y;
    }
    __device__ static int channel() {
        return 4 * (threadIdx.x % WARP);
    }
    __device__ bool has_channel() const {
        return channel() < size;
    }
    // In a row of all the heads. A lane with no channel reads the head's last.
    __device__ int column() const {
        return head() * size + min(channel(), size - 4);
    }
    __device__ size_t place(int row) const {
        return size_t(row) * heads * size + column();
    }
    __device__ float *head_state(const AttentionSequence &sequence) const {
        return state.of(sequence) + head() * size * size;
    }

    __device__ float beta(int row) const {
        return sigmoid(unpack_pair(format, betas[size_t(row) * heads + head()]).x);
    }

    // The norm's weight, under the row's gate.
    __device__ float4 output_weight(int row) const {
        return each_of(load_four(format, gates, place(row)), sigmoid) *
               load_four(FORMAT_F32, norm_weight, min(channel(), size - 4));
    }

    // `read` is q S.
    __device__ void finish(int row, float4 read, float4 weight) const {
        read = read * rsqrtf(float(size));
        float factor = rsqrtf(warp_reduce(sum_of_squares(read), Add()) / size + epsilon);
        if (has_channel()) {
            store_four(format, output, place(row), read * factor * weight);
        }
    }
};

// Gives a warp one of the inputs, for row after row of a sequence.
class DeltaReader {
  public:
    __device__ DeltaReader(const DeltaArguments &job, const AttentionSequence &sequence,
                           DeltaInput input)
        : job(job), input(input), first_row(sequence.first_row),
          convolver(job.convolution, sequence, convolved_column(job, input),
                    {job, convolved_column(job, input)}) {
    }

    __device__ void seek(int offset) {
        row = first_row + offset;
        if (input != LOG_DECAY) {
            convolver.seek(offset);
        }
    }

    __device__ float4 next() {
        float4 four = input == LOG_DECAY ? log_decay(row++) : convolved();
        four = job.has_channel() ? four : float4{};
        if (input == QUERY || input == KEY) {
            four = four * rsqrtf(warp_reduce(sum_of_squares(four), Add()) + LAYER_DELTA_EPSILON);
        }
        return four;
    }

    __device__ void save() {
        if (input != LOG_DECAY && job.has_channel()) {
            convolver.save();
        }
    }

  private:
    struct Rows {
        const DeltaArguments &job;
        int column;

        __device__ float4 operator()(int row) const {
            return load_four(job.format, job.qkv, size_t(row) * job.convolution.width + column);
        }
    };

    const DeltaArguments &job;
    DeltaInput input;
    int first_row;
    int row;
    Convolver<Rows> convolver;

    __device__ static int convolved_column(const DeltaArguments &job, DeltaInput input) {
        return input % LOG_DECAY * job.heads * job.size + job.column();
    }

    __device__ float4 convolved() {
        return each_of(convolver.next(), silu);
    }

    __device__ float4 log_decay(int own_row) const {
        float rate = job.rates[job.head()];
        float4 decays = load_four(job.format, job.decays, job.place(own_row)) +
                        load_four(FORMAT_F32, job.decay_biases, job.column());
        return each_of(decays,
                       [&](float decay) { return fmaxf(rate * softplus(decay), LEAST_LOG_DECAY); });
    }
};
