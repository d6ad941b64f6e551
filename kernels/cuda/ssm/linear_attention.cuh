// What the kernels of linear attention share: their arguments, and how a token's inputs are
// read. A warp handles one vector of a head, four channels to a lane.
//
// Shapes: product [splits][rows][outputs], state [head][key][value] -> [rows][heads][value]
// Source: kernels/linear_attention.h.
#pragma once

#include <initializer_list>

#include "kernels/cuda/ssm/causal_conv1d.cuh"

constexpr int LINEAR_SIZE = LAYER_MAX_DELTA_SIZE;

// What a token does to a head's state.
struct LinearStep {
    float log_decay;
    float strength; // Of what it writes: its beta, or in Mamba-2 its step.
};

struct HeadDecay {
    float bias; // Of its steps.
    float rate;
};

// A lane's four channels of a convolved input. One past the vector's end has the last four.
struct LinearLane {
    int column;
    int channel;
    bool is_live;

    __device__ LinearLane(const LinearLayout &layout, LinearInput input, int head, int offset) {
        int size = linear_size(&layout.shape, input);
        is_live = offset < size;
        column = linear_column(&layout, input, head) + min(offset, size - 4);
        channel = linear_channel(&layout, input, head) + min(offset, size - 4);
    }
};

struct LinearArguments {
    ConvolutionArguments convolution;
    StateLayer state; // [head][key][value]
    LinearLayout layout;
    int width; // Of the product.
    int steps_width;
    SplitKOutput product;
    SplitKOutput steps;
    const AttentionSequence *sequences;
    const int32_t *live_rows;
    DeltaPlan plan;
    char *chunks;
    unsigned *readers;
    const void *key_steps; // These three are KDA's.
    const void *gates;
    const uint16_t *betas;
    const float *step_biases;
    const float *rates;
    const float *skips;
    const float *norm_weight;
    void *output;
    Format format;
    float epsilon;
    bool is_delta;
    bool is_kda;
    bool saves_values = true; // Their convolution's state.

    LinearArguments(const Gpu *gpu, const LinearPass *pass)
        : LinearArguments(gpu, pass, pass->attention) {
        if (pass->key_count < layout.shape.key_size) {
            take_keys(pass->first_key, pass->key_count);
        }
    }

    __device__ int output_width() const {
        return layout.shape.heads * layout.shape.value_size;
    }
    __device__ float *head_state(const AttentionSequence &sequence, int head) const {
        return state.of(sequence) + head * layout.shape.key_size * layout.shape.value_size;
    }
    __device__ float4 input(int row, int column) const {
        return product.load(size_t(row) * width + column);
    }

    // KDA has none, but one for each key.
    __device__ HeadDecay head_decay(int head) const {
        return is_kda ? HeadDecay{} : HeadDecay{step_biases[head], rates[head]};
    }
    // A step or a beta, as it is projected.
    __device__ float step_number(int row, LinearInput input, int head) const {
        if (is_kda) {
            return unpack_pair(format, betas[row * layout.shape.heads + head]).x;
        }
        int column = linear_column(&layout, input, head);
        float4 four = steps.load(size_t(row) * steps_width + column / 4 * 4);
        return column % 4 < 2 ? (column % 2 ? four.y : four.x) : (column % 2 ? four.w : four.z);
    }
    __device__ LinearStep step_of(HeadDecay decay, float projected, float beta) const {
        float step = softplus(projected + decay.bias);
        return {fmaxf(decay.rate * step, LEAST_LOG_DECAY), is_delta ? sigmoid(beta) : step};
    }

    // KDA's, for a lane's four keys in each of some rows. It calls pdl_wait.
    template <int COUNT, typename Row>
    __device__ void key_log_decays(int head, Row row, float4 (&logs)[COUNT]) const {
        int size = layout.shape.key_size;
        int column = head * size + min(4 * int(threadIdx.x % WARP), size - 4);
        float rate = rates[head];
        float4 biases = load_four(FORMAT_F32, step_biases, column);
        pdl_wait();
        uint2 fours[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            fours[i] = static_cast<const uint2 *>(
                key_steps)[(size_t(row(i)) * output_width() + column) / 4];
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            logs[i] = each_of(unpack_four(format, fours[i]) + biases, [&](float step) {
                return fmaxf(rate * softplus(step), LEAST_LOG_DECAY);
            });
        }
    }

    // From the sums of the convolution.
    __device__ float4 activate(LinearInput input, LinearLane lane, float4 sums) const {
        float4 four = lane.is_live ? each_of(sums, silu) : float4{};
        if (is_delta && input != LINEAR_VALUE) {
            four = four * rsqrtf(warp_reduce(sum_of_squares(four), Add()) + LAYER_DELTA_EPSILON);
        }
        return four;
    }

    // A delta rule's norm's weight under its gate, for a lane's four values. It calls pdl_wait.
    __device__ float4 output_weight(int row, int head) const {
        int offset = min(4 * int(threadIdx.x % WARP), layout.shape.value_size - 4);
        int column = linear_column(&layout, LINEAR_GATE, head) + offset;
        float4 weight = load_four(FORMAT_F32, norm_weight, offset);
        pdl_wait();
        if (is_kda) {
            size_t place = size_t(row) * output_width() + head * layout.shape.value_size + offset;
            return each_of(load_four(format, gates, place), sigmoid) * weight;
        }
        return each_of(input(row, column), silu) * weight;
    }

    // A delta rule's end, by a warp. `read` is q S.
    __device__ void finish_head(int row, int head, float4 read, float4 weight) const {
        int size = layout.shape.value_size;
        int offset = 4 * (threadIdx.x % WARP);
        read = offset < size ? read * rsqrtf(float(layout.shape.key_size)) : float4{};
        float factor = rsqrtf(warp_reduce(sum_of_squares(read), Add()) / size + epsilon);
        if (offset < size) {
            store_four(format, output, size_t(row) * output_width() + head * size + offset,
                       read * factor * weight);
        }
    }

  private:
    // As if a head had no other keys. What the values alone decide is left to the last pass.
    void take_keys(int first, int count) {
        LinearShape &shape = layout.shape;
        saves_values = first + count == shape.key_size;
        skips = saves_values ? skips : nullptr;
        state.base += shape.heads * first * shape.value_size;
        shape.key_size = count;
        for (LinearInput input : {LINEAR_QUERY, LINEAR_KEY}) {
            layout.places[input].first += first;
            layout.places[input].channel += first;
        }
    }

    LinearArguments(const Gpu *gpu, const LinearPass *pass, const LinearAttention *attention)
        : convolution(gpu, &attention->convolution), state(gpu, attention->state),
          layout(attention->layout), width(pass->width),
          steps_width(attention->steps != nullptr ? attention->steps->outputs : width),
          product(gpu, width, gpu->product_splits),
          steps(attention->steps != nullptr ? SplitKOutput(gpu, gpu->steps, gpu->step.row_count,
                                                           steps_width, gpu->step_splits)
                                            : product),
          sequences(gpu->step.sequences), live_rows(gpu->step.live_rows), plan(gpu->step.delta),
          chunks(gpu->delta_chunks), readers(gpu->group_readers),
          key_steps(view_address(attention->kda.steps)), gates(view_address(attention->kda.gates)),
          betas(static_cast<const uint16_t *>(view_address(attention->kda.betas))),
          step_biases(floats_of(attention->step_biases)), rates(floats_of(attention->rates)),
          skips(floats_of(attention->skips)), norm_weight(floats_of(attention->norm.weight)),
          output(pass->output), format(gpu->base.activation_format),
          epsilon(attention->norm.epsilon), is_delta(attention->rule != LINEAR_MAMBA2),
          is_kda(attention->rule == LINEAR_KDA) {
    }
};
