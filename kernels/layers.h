// The parts of a layer, as the operations of ops.h take them, and the arithmetic of each.
#pragma once

#include <math.h>

#include "kernels/device.h"
#include "kernels/matrix.h"

enum {
    LAYER_MAX_TAPS = 4,
    LAYER_MAX_DELTA_SIZE = 128,
    LAYER_MAX_MAMBA_KEY_SIZE = 2 * LAYER_MAX_DELTA_SIZE,
    LAYER_MAX_LATENT_SIZE = 512,
    LAYER_MAX_SHARED_KEY_SIZE = 64,
    LAYER_MAX_EXPERTS = 512,
    LAYER_MAX_EXPERTS_PER_TOKEN = 24,
    LAYER_MAX_EXPERT_GROUPS = 32,
    LAYER_MAX_OTHER_NORMS = 2,
    ENCODER_MAX_HEAD_SIZE = 128,
    ENCODER_MAX_HIDDEN = 8192,
};

#define LAYER_DELTA_EPSILON 1e-6f
#define LAYER_GLU_LIMIT 7.0f
#define LAYER_GLU_SLOPE 1.702f

typedef enum {
    ACTIVATION_NONE,
    ACTIVATION_GELU,      // x * (1 + erf(x / sqrt(2))) / 2
    ACTIVATION_GELU_TANH, // x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x * x * x))) / 2
    ACTIVATION_RELU2,     // max(x, 0) * x
} Activation;

// A gated linear unit (GLU), which makes one number of a gate and an up.
typedef enum {
    GLU_SWIGLU, // gate * sigmoid(gate) * up
    GLU_GEGLU,  // ACTIVATION_GELU_TANH(gate) * up
    // gate * sigmoid(LAYER_GLU_SLOPE * gate) * (up + 1), once the gate has been cut to at most
    // LAYER_GLU_LIMIT, and the up to that on either side of 0.
    GLU_CLAMPED,
    // ACTIVATION_GELU(gate) * up. A GPU takes GLU_GEGLU for it, whose GELU is within 0.0005.
    GLU_GEGLU_ERF,
} Glu;

// RMSNorm: x * weight / sqrt(mean(x * x) + epsilon). With a bias it is LayerNorm: x first loses its
// mean, and the bias is added last. No norm of a head has one.
typedef struct {
    View weight; // float32
    float epsilon;
    View bias; // float32
    // As the `norm` of a ResidualUpdate, its result replaces the residual too. It is then a
    // LayerNorm, of at most ENCODER_MAX_HIDDEN numbers, and the update's only norm, with no gain.
    bool is_post;
} Norm;

// An RMSNorm of the same rows as another and with its epsilon, but with other weights.
typedef struct {
    View weight; // float32, or absent.
    View normed; // [rows][hidden] activations
} OtherNorm;

// The end of a sublayer, in which any norm and the gain may be absent:
//
//   residual = gain * (residual + scale * output_norm(its output))
//   normed = norm(residual), or is left as it is
typedef struct {
    View residual; // [rows][hidden] float32
    float scale;
    Norm norm;
    View normed;                             // [rows][hidden] activations
    OtherNorm others[LAYER_MAX_OTHER_NORMS]; // Only beside a `norm` that has no bias.
    Norm output_norm;                        // With no bias. An embedding has none.
    View gain;                               // One float32. An embedding has none.
    bool pads_given; // Only in an embedding: a given row is taken for token 0, the padding.
} ResidualUpdate;

// Its `norm` for an index of 0, and then the others. Any may be absent.
static inline Norm update_norm(const ResidualUpdate *update, int32_t index, View *normed) {
    Norm norm = update->norm;
    norm.weight = index > 0 ? update->others[index - 1].weight : norm.weight;
    *normed = index > 0 ? update->others[index - 1].normed : update->normed;
    return norm;
}

// RoPE: dimensions i and i + pairs turn by the float32 product position * frequencies[i], and are
// then multiplied by `scale`. Those from 2 * pairs on are left as they are. In MLA, pair i is
// dimensions 2i and 2i + 1 of the shared part, all of which turns.
typedef struct {
    View frequencies; // [pairs] float32
    float scale;
    int32_t pairs; // A multiple of 4.
    // M-RoPE: a bit for each pair whose position is the row of its StepPlace, or the column, and
    // not the time. Not in MLA.
    uint64_t row_pairs;
    uint64_t column_pairs;
} RotaryEmbedding;

#define ROPE_POSITION(rope, place, pair)                                                           \
    ((pair) >= 64                          ? (place).time                                          \
     : ((rope).row_pairs >> (pair)) & 1    ? (place).row                                           \
     : ((rope).column_pairs >> (pair)) & 1 ? (place).column                                        \
                                           : (place).time)

// What follows the queries in an attention layer's product.
typedef enum {
    KV_PROJECTED,      // The keys, then the values.
    KV_KEYS_AS_VALUES, // The keys, which are also the values as they come, before any norm or RoPE.
    KV_SHARED,         // Nothing. `layer` is an earlier one, which has stored its own.
} KvSource;

typedef struct {
    int32_t layer;   // In StepLimits.attention.
    Norm query_norm; // Over each head, before RoPE.
    Norm key_norm;   // Likewise. It is absent if that is, or under KV_SHARED.
    Norm value_norm; // Over each head. Only beside those two.
    KvSource kv_source;
    View queries; // [rows][query_heads][head_size] activations
    // Shaped as the queries, or absent. Each query's head is then followed in the product by a gate
    // of its size. project_qkv leaves the gates' sigmoids here, and attend multiplies its output by
    // them.
    View gates;
    // [query_heads] float32, or absent. Each is the score, already scaled, of one more key that
    // every row of the head sees, and whose value is 0.
    View sinks;
    float scale;           // Of the scores. Positive.
    bool is_bidirectional; // A row sees all of its sequence, as in an image. It then has no window.
    bool sees_ahead;       // By StepPlace.ahead. A window still begins as if it did not.
    // If not 0, a query is multiplied by 1 + growth * log(1 + floor(position / growth_period)).
    float query_growth;
    int32_t growth_period;
} Attention;

static inline float attention_query_gain(const Attention *attention, int32_t position) {
    int32_t periods = attention->query_growth != 0 ? position / attention->growth_period : 0;
    return periods > 0 ? 1 + attention->query_growth * log1pf((float)periods) : 1;
}

// A text encoder's attention, in which a row sees both ways. Every sequence is whole in its step,
// so no KV is kept. A row of the product has the queries, the keys and then the values.
typedef struct {
    int32_t heads;
    int32_t head_size;    // At most ENCODER_MAX_HEAD_SIZE.
    int32_t window;       // A row sees the tokens that are fewer than this away; 0 for all.
    float scale;          // Of the scores. Positive.
    RotaryEmbedding rope; // May be absent. It is not M-RoPE.
} EncoderAttention;

// The furthest that a row sees, which can be added to any position.
static inline int32_t encoder_reach(const EncoderAttention *attention) {
    return attention->window > 0 ? attention->window - 1 : INT32_MAX / 2;
}

// Multi-head latent attention (MLA): causal, and every head has the same key: a token's normed
// latent, then its shared key. A head's query is key_maps[head] * (its own part), then its shared
// part, and its output is value_maps[head] * (the weighted mean of the latents). Any RoPE turns
// the shared parts.
typedef struct {
    int32_t layer; // In StepLimits.attention.
    Norm latent_norm;
    const MatrixGroup *key_maps; // [query_heads], each with latent_size outputs and no more inputs.
    const MatrixGroup
        *value_maps; // [query_heads], each with latent_size inputs and no more outputs.
    float scale;     // Of the scores. Positive.
    // If not NULL, the queries have a low rank: they are query_map * query_norm(a latent of their
    // own).
    const Matrix *query_map;
    Norm query_norm;
    View query_latents; // [rows][query_map's inputs] activations
} Mla;

// State lies at an offset in the sequence's slot, counted in floats and a multiple of
// BACKEND_WIDTH_UNIT, in a layout of the backend's own. A sequence whose rows begin at position 0
// starts from zeros, whatever its slot holds.

// Causal, and for each channel alone: y[t] = bias + the sum of weights[i] * x[t - taps + 1 + i].
typedef struct {
    View weights; // [taps][width] float32
    View bias;    // [width] float32, or absent.
    int32_t taps; // At least 2.
    int32_t width;
    int32_t state; // Of (taps - 1) * width floats: the last inputs.
} Convolution;

typedef enum {
    SCORING_SOFTMAX,
    SCORING_SIGMOID,
} Scoring;

// The second half of an MLP that every row takes, beside the experts that it chooses. It gives
// norm(down * input), times the sigmoid of a further logit of the router's if it is gated.
typedef struct {
    const Matrix *down; // NULL if there is none, or it is a member.
    View input;         // [rows][down's inputs] activations
    Norm norm;          // With no bias, or absent.
    bool is_gated;
    // In place of the first three: it is whole, and the last member of both of the Moe's groups.
    // That then has no `norm`, and StepLimits.shared_members is 1.
    bool is_member;
} SharedExpert;

// A mixture of experts (MoE). A row's scores come from the router's first StepLimits.experts
// logits, in float32. It takes the `experts_per_token` whose score plus bias is highest, the lower
// index winning a tie, and as many different ones if any is NaN. An expert's weight is scale *
// score * its own scale, and its output is down * glu(gate * input, up * input). The result is
// norm(their weighted sum), plus what the shared expert gives.
typedef struct {
    const Matrix *router; // With any number of outputs. It is never FP8.
    Scoring scoring;
    View bias;         // [experts] float32, or absent.
    bool renormalizes; // The weights are divided by the chosen scores' sum, plus `epsilon`.
    float epsilon;
    float scale;
    const MatrixGroup *gate_up; // MATRIX_GATE_UP
    const MatrixGroup *down;
    Glu glu;
    // If there is one, `gate_up` has only the ups, and this takes the place of the GLU.
    Activation activation;
    View router_input;  // [rows][hidden] activations. If absent, it is the experts' input.
    View expert_scales; // [experts] float32, or absent. They take no part in renormalising.
    Norm norm;          // With no bias, or absent.
    SharedExpert shared;
    // If over 1, the experts are in so many equal runs, of two or more. A run is worth its two
    // highest scores plus biases, and a row's experts come from the `chosen_groups` that are worth
    // most.
    int32_t groups;
    int32_t
        chosen_groups; // They have `experts_per_token` between them. The lower index wins a tie.
} Moe;

// How many of the groups' members a row takes, of which the router chooses `experts_per_token`.
static inline int32_t moe_row_members(const Moe *experts, int32_t experts_per_token) {
    return experts_per_token + experts->shared.is_member;
}

static inline View moe_router_input(const Moe *experts, View input) {
    return experts->router_input.buffer != NULL ? experts->router_input : input;
}

// Per-layer embeddings, as one layer takes them: a row's is embedded + norm(projected), each being
// that layer's `width` numbers.
typedef struct {
    View embedded;  // [rows][layers][width] float32
    View projected; // [rows][layers][width] activations
    Norm norm;      // With no bias.
    int32_t layers;
    int32_t layer;
} LayerEmbedding;
