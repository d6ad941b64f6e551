// What a configuration says of a model as a whole, and the totals that `pagoda inspect` shows.
#pragma once

#include "kernels/ops.h"

enum {
    MODEL_MAX_END_TOKENS = 16,
    MODEL_MAX_VOCABULARY = 1 << 24,
    MODEL_MAX_CONTEXT = 1 << 24, // Up to here, float32 holds each position exactly.
};

// The half of a layer that looks at other tokens.
typedef enum {
    MIXER_ATTENTION,
    MIXER_MLA,
    MIXER_CONVOLUTION,
    MIXER_KDA,
    MIXER_GATED_DELTA,
    MIXER_MAMBA2,
    MIXER_ENCODER, // Attention that sees both ways, and keeps no KV.
    MIXER_NONE,
} MixerKind;

enum {
    MIXER_COUNT = MIXER_NONE + 1,
};

// As in Moe.
typedef struct {
    Scoring scoring;
    bool has_bias;
    bool renormalizes;
    double epsilon;
    double scale;
    int32_t groups; // As a default, 0 in a family that has none.
    int32_t chosen_groups;
} RouterShape;

// A size is 0 in a model that has no such part. A family lists its layers from these, and each
// layer's own shape then has the last word.
typedef struct {
    const char *family;
    Format format;       // Of most of the weights, or FP8 if any are.
    Format plain_format; // Of most of those that are not FP8.
    int32_t layers;
    int32_t mixer_layers[MIXER_COUNT];
    int32_t expert_layers;
    int32_t hidden;
    int32_t feed_forward;
    int32_t query_heads;
    int32_t kv_heads;             // As a default, 0 is one for each query head.
    int32_t head_size;            // As a default, 0 shares the hidden size among the query heads.
    int32_t full_kv_heads;        // Of the layers with no window, where their heads are others.
    int32_t full_head_size;       // Likewise.
    int32_t shared_kv_layers;     // The last layers, which read the KV of earlier ones.
    int32_t layer_embedding_size; // Of a token's embedding for one layer.
    int32_t latent_size;
    int32_t query_rank;   // MLA's, or 0 if its queries have their full rank.
    int32_t own_key_size; // MLA's, if qk_nope_head_dim is absent.
    int32_t value_size;   // MLA's, if v_head_dim is absent.
    int32_t state_size;
    int32_t delta_heads;
    int32_t delta_size;
    LinearShape linear;
    int32_t linear_width; // Its heads' values together. If given, it decides their size.
    int32_t taps;         // Of every convolution.
    int32_t experts;
    int32_t experts_per_token;
    int32_t shared_experts;
    int32_t expert_width;
    int32_t expert_latent; // If not 0, the chosen experts' inputs and outputs are this wide.
    int32_t shared_width;  // Of the shared experts together. If 0, each is as wide as the others.
    int32_t dense_layers;  // Before the first with experts.
    RouterShape router;
    int32_t vocabulary;
    int32_t context;
    int32_t positions;     // That have learned embeddings.
    int32_t token_types;   // Likewise.
    int32_t padding_token; // Those positions count from after it, and it has its own. May be -1.
    bool uses_window;
    int32_t window; // If sliding_window is absent.
    int32_t first_window_layer;
    int32_t window_period; // If not 0, the last of every so many layers has no window.
    bool attention_bias;
    bool mlp_bias;
    bool convolution_bias;
    bool offset_norms; // Safetensors hold the weights of those that role_may_be_offset names,
                       // less 1.
    bool outgrows_f16; // Its activations do, so F16 weights are no reason to compute in that.
    double norm_epsilon;
    double rotated_share;   // If partial_rotary_factor is absent. 0 in a family that takes none.
    double rope_theta;      // If the configuration gives none.
    double attention_scale; // 0 for the inverse square root of the head size.
    double query_growth; // As in Attention, with a period of the context that RoPE was trained on.
    int64_t parameters;
    size_t weight_bytes;
    size_t bytes_by_format[FORMAT_COUNT];
    int64_t active_parameters; // Those that one token is multiplied by.
    size_t active_bytes;
    int32_t end_tokens[MODEL_MAX_END_TOKENS]; // From config.json and generation_config.json.
    int32_t end_token_count;
} ModelShape;

// Whether it takes each input whole, and so keeps no KV.
static inline bool shape_is_encoder(const ModelShape *shape) {
    return shape->mixer_layers[MIXER_ENCODER] > 0;
}
