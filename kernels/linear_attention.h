// Linear attention: Gated DeltaNet (arXiv 2412.06464), Kimi Delta Attention (KDA, arXiv 2510.26692)
// and Mamba-2 (arXiv 2405.21060), whose C, B and x are the queries, keys and values. The heads of a
// group share their queries and keys. For each head and token, with a state S of [key][value]:
//
//   q, k, v = silu(convolution(q, k, v))
//   step = softplus(step + step_bias)
//   S *= exp(rate * step)
//
// Then in Gated DeltaNet, once q and k are divided by sqrt(their squares' sum + an epsilon):
//
//   S += k * sigmoid(beta) * (v - k S)
//   output = norm(q S / sqrt(key_size)) * silu(gate)
//
// KDA is the same, but each key has a step of its own, and the gate is a sigmoid. In Mamba-2:
//
//   S += k * step * v
//   output = norm((q S + skip * v) * silu(gate))
#pragma once

#include "kernels/layers.h"

#ifdef __CUDACC__
#define LINEAR_FUNCTION static inline __host__ __device__
#else
#define LINEAR_FUNCTION static inline
#endif

enum {
    LINEAR_MAX_NORM_WIDTH = 16384,
};

typedef enum {
    LINEAR_GATED_DELTA,
    LINEAR_KDA, // Its groups are of one head, and its keys as large as its values.
    LINEAR_MAMBA2,
} LinearRule;

typedef struct {
    int32_t heads;  // A multiple of the groups, and except in KDA of BACKEND_WIDTH_UNIT.
    int32_t groups; // Also called key heads.
    // Multiples of BACKEND_WIDTH_UNIT, up to LAYER_MAX_DELTA_SIZE or LAYER_MAX_MAMBA_KEY_SIZE.
    int32_t key_size;
    int32_t value_size;
} LinearShape;

// What a token's projections give each head. The first three are convolved.
typedef enum {
    LINEAR_QUERY,
    LINEAR_KEY,
    LINEAR_VALUE,
    LINEAR_GATE,
    LINEAR_STEP,
    LINEAR_BETA,
    LINEAR_INPUTS,
} LinearInput;

// Files arrange the inputs in several ways, and packed weights are not easily put in another order.
// So each is found in a row of its product, in as many runs as there are groups.
typedef struct {
    int32_t first;
    int32_t stride;         // From one run to the next.
    int32_t channel;        // Its first in the convolution, where it is all in one run.
    int32_t channel_stride; // From one head's or group's to the next's.
} LinearPlace;

typedef struct {
    LinearShape shape;
    bool is_tiled; // The heads take the groups in turn. Otherwise a group's are neighbours.
    LinearPlace places[LINEAR_INPUTS];
} LinearLayout;

typedef struct {
    LinearRule rule;
    LinearLayout layout;
    // Gives Gated DeltaNet its steps and betas. Mamba-2's steps are with the rest.
    const Matrix *steps;
    struct {
        View steps; // [rows][heads][key_size] activations
        View gates; // [rows][heads][value_size] activations
        View betas; // [rows][heads] activations
    } kda;          // Its product has only what is convolved.
    Convolution convolution;
    View step_biases; // [heads] float32, or in KDA [heads][key_size].
    View rates;       // [heads] float32, negative.
    View skips;       // [heads] float32, in Mamba-2.
    // It is over each head, with the same weights. But in Mamba-2 it is over each group, of at most
    // LINEAR_MAX_NORM_WIDTH outputs, and each output has a weight of its own.
    Norm norm;
    int32_t state; // Of heads * key_size * value_size floats.
} LinearAttention;

LINEAR_FUNCTION int32_t linear_group_heads(const LinearShape *shape) {
    return shape->heads / shape->groups;
}

LINEAR_FUNCTION int32_t linear_group(const LinearLayout *layout, int32_t head) {
    return layout->is_tiled ? head % layout->shape.groups
                            : head / linear_group_heads(&layout->shape);
}

// A group's heads are its members, counted from 0.
LINEAR_FUNCTION int32_t linear_head(const LinearLayout *layout, int32_t group, int32_t member) {
    return layout->is_tiled ? member * layout->shape.groups + group
                            : group * linear_group_heads(&layout->shape) + member;
}

// How many numbers of an input a head takes.
LINEAR_FUNCTION int32_t linear_size(const LinearShape *shape, LinearInput input) {
    return input <= LINEAR_KEY ? shape->key_size : input <= LINEAR_GATE ? shape->value_size : 1;
}

// Where they begin in a row of their product.
LINEAR_FUNCTION int32_t linear_column(const LinearLayout *layout, LinearInput input, int32_t head) {
    LinearPlace place = layout->places[input];
    int32_t run = linear_group_heads(&layout->shape);
    return input <= LINEAR_KEY ? place.first + linear_group(layout, head) * place.stride
                               : place.first + head / run * place.stride +
                                     head % run * linear_size(&layout->shape, input);
}

// Where they begin in the convolution.
LINEAR_FUNCTION int32_t linear_channel(const LinearLayout *layout, LinearInput input,
                                       int32_t head) {
    int32_t index = input <= LINEAR_KEY ? linear_group(layout, head) : head;
    return layout->places[input].channel + index * layout->places[input].channel_stride;
}

// How many numbers of an input a group takes.
int32_t linear_run_width(const LinearShape *shape, LinearInput input);

// Lays `count` inputs out one after another, each whole, and returns their width. With
// `by_group`, a group's runs of all of them are side by side instead.
int32_t linear_arrange(LinearLayout *layout, const LinearInput *inputs, int32_t count,
                       bool by_group);

static inline int32_t linear_norm_heads(const LinearAttention *attention) {
    return attention->rule != LINEAR_MAMBA2 ? 1 : linear_group_heads(&attention->layout.shape);
}

// The convolution's.
static inline int32_t linear_channels(const LinearShape *shape) {
    return 2 * shape->groups * shape->key_size + shape->heads * shape->value_size;
}
