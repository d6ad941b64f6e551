// Everything that a configuration says about a model, checked, and free of its family's spelling.
#pragma once

#include "engine/architecture/head.h"
#include "engine/architecture/quantization.h"
#include "engine/architecture/rope.h"
#include "engine/load/checkpoint.h"

enum {
    ARCHITECTURE_MAX_LAYERS = 1024,
    ARCHITECTURE_MAX_WIDTH = 1 << 18,
    ARCHITECTURE_MAX_HEADS = 1024,
};

typedef struct Family Family;
typedef struct QuantRecipe QuantRecipe;

typedef enum {
    FEED_FORWARD_MLP,
    FEED_FORWARD_MOE,
    FEED_FORWARD_NONE,
} FeedForwardKind;

// A layer's own spec. A size is 0 where the layer has no such part.
typedef struct {
    MixerKind mixer;
    int32_t query_heads;
    int32_t kv_heads;
    int32_t head_size;    // In MLA, the latent and the shared key.
    int32_t value_size;   // Of a head's output.
    int32_t latent_size;  // MLA's.
    int32_t own_key_size; // Of an MLA head's key, without the shared part.
    int32_t window;       // 0 if it sees everything.
    double scale;         // Of the scores.
    bool has_rope;
    bool fuses_qkv; // The files hold the three matrices in one tensor.
    bool qk_norm;
    bool norms_values; // With no weights.
    KvSource kv_source;
    int32_t kv_layer; // Under KV_SHARED, the layer whose KV it reads.
    bool gates_output;
    bool has_sinks;
    bool is_bidirectional;
    bool sees_ahead;  // A picture's rows see one another.
    bool input_bias;  // On the mixer's first matrix.
    bool output_bias; // On its last.

    FeedForwardKind feed_forward;
    int32_t mlp_width;     // In a layer with experts, that of the shared ones together.
    Activation activation; // Of an MLP or experts with no gate, and else none.
    Glu glu;
    bool mlp_bias;
    bool expert_bias;  // On each expert's matrices.
    bool gates_shared; // The shared experts' output is multiplied by a sigmoid of their input's.
    // The router and the chosen experts have norms of their own before them, and those and the
    // shared ones each have one after. Each expert has a scale too.
    bool norms_experts;

    bool norms_outputs;  // Of both halves, before they join the residual.
    bool has_post_norms; // Each half has its norm after it, on the residual itself.
    bool has_gain;       // By which the layer ends by multiplying the residual.

    int32_t state_size;  // In floats. Set by weights_check.
    size_t weight_bytes; // Set by weights_check.
} LayerShape;

typedef struct {
    const Family *family;
    const Family *wrapper; // The one around it, if the files hold an encoder too.
    ModelShape shape;      // Less the formats, parameters, bytes and state: see weights_check.
    LayerShape layers[ARCHITECTURE_MAX_LAYERS];
    size_t embedding_bytes;  // Set by weights_check.
    size_t head_bytes;       // Set by weights_check.
    Rope rope;               // It has no pairs if nothing is rotated.
    Rope window_rope;        // If it has pairs, it is that of the layers with a window.
    int32_t claimed_context; // If not 0, a longer one that would need dual chunk attention.
    Quantization quantization;
    bool to_fp8;                     // The layers' matrices are rounded as they load.
    bool takes_adapters;             // A shared expert then keeps matrices of its own.
    const QuantRecipe *dummy_recipe; // If not NULL, the weights are dummies, in these formats.

    bool tied_embeddings;
    double embedding_scale;
    double residual_scale;
    double logits_divisor;
    double logit_cap; // As in StepLimits.

    Pooler pooler; // Set by pooling_read, as is most of `head`.
    HeadShape head;
} Architecture;

// Of its own.
static inline bool layer_has_kv(const LayerShape *layer) {
    return (layer->mixer == MIXER_ATTENTION && layer->kv_source != KV_SHARED) ||
           layer->mixer == MIXER_MLA;
}
