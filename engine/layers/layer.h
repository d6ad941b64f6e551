// A layer is a mixer, which looks at other tokens, and then a feed-forward, which does not. It may
// lack either. Each kind has a file here, which loads its tensors and queues its operations.
#pragma once

#include "engine/layers/weight_loader.h"

// The activations, which all layers share. Each is [rows][its width], in the backend's format.
typedef struct {
    View residual;   // [hidden] float32
    View normed;     // [hidden]: the input of each half of a layer, and lastly of the head.
    View projected;  // What a mixer makes of its input.
    View mixed;      // What it hands to its output matrix.
    View head_gates; // Attention's, as wide as `projected`.
    View other_normed[LAYER_MAX_OTHER_NORMS]; // [hidden]: further inputs of a feed-forward.
    View embedded;                            // [all layers' embeddings] float32: from their table.
    View mapped; // [all layers' embeddings]: from the token's own embedding.
    View gated;  // Between a feed-forward's two matrices.
    View narrow; // Between the halves of a low-rank map of KDA's.
    View decays; // KDA's.
    View gates;  // KDA's.
    View betas;  // KDA's.
} Activations;

// Two maps, into a narrow space and out of it.
typedef struct {
    const Matrix *in;
    const Matrix *out;
} LowRank;

typedef struct {
    const Matrix *gate_up; // With no gate, only the up projection.
    const Matrix *down;
    Activation activation; // With no gate.
    Glu glu;
} Mlp;

// The backend owns all that this points to.
typedef struct {
    Norm mixer_norm;
    const Matrix *input;
    union { // With no activations.
        Attention attention;
        EncoderAttention encoder;
        Mla latent;
        Convolution convolution;
        LinearAttention linear;
        struct {
            LinearAttention attention;
            LowRank decay;
            LowRank gate;
            const Matrix *beta;
        } delta;
    };
    bool gates_output; // Of attention.
    int32_t mixed_width;
    const Matrix *output;
    Norm mixer_output_norm; // May be absent, as may the next ones of its kind and the gain.

    Norm feed_forward_norm;
    View other_norms[LAYER_MAX_OTHER_NORMS]; // The weights for Activations.other_normed.
    Mlp mlp; // In a layer with experts, the shared ones, if there are any.
    Moe experts;
    LowRank latent_maps; // Around the experts, or NULL if they take the residual's own width.
    Norm feed_forward_output_norm;

    const Matrix *ple_gate; // NULL unless the model has per-layer embeddings.
    const Matrix *ple_output;
    Norm ple_output_norm;
    View gain;
} Layer;

// What the layers' embeddings share.
typedef struct {
    const Matrix *table; // NULL if the model has none.
    const Matrix *projection;
    LayerEmbedding embedding; // With no activations, and for no layer.
    Norm identity;            // It gives the residual itself.
} PerLayerEmbeddings;

typedef struct {
    Status (*load)(WeightLoader *loader, Layer *layer);
    // From `normed` to `mixed`.
    void (*run)(Instance *instance, const Layer *layer, const Activations *activations);
} Mixer;

typedef struct {
    Status (*load)(WeightLoader *loader, Layer *layer);
    // From `normed` to the update.
    void (*run)(Instance *instance, const Layer *layer, const Activations *activations,
                const ResidualUpdate *update);
} FeedForward;

extern const Mixer attention_mixer;
extern const Mixer encoder_mixer;
extern const Mixer mla_mixer;
extern const Mixer convolution_mixer;
extern const Mixer kda_mixer;
extern const Mixer gated_delta_mixer;
extern const Mixer mamba2_mixer;
extern const FeedForward mlp_feed_forward;
extern const FeedForward moe_feed_forward;

const Mixer *mixer_of(MixerKind kind);
const FeedForward *feed_forward_of(const LayerShape *shape);

// With its norms.
Status layer_load(WeightLoader *loader, int32_t index, Layer *layer);
// The post norm that ends layer `index`, or for LOADER_NO_LAYER the embedding.
Status layer_load_post_norm(WeightLoader *loader, int32_t index, Norm *norm);
// For a mixer: its last matrix, whose inputs are `mixed`.
Status layer_load_output(WeightLoader *loader, TensorRole role, Layer *layer);
// For a mixer whose state decays: each head's rate.
Status layer_load_rates(WeightLoader *loader, TensorRole role, View *view);
// The part of an attention layer that later tokens need of these rows: its keys and values.
void attention_store(Instance *instance, const Layer *layer, const Activations *activations);
// For a feed-forward: an MLP's matrices, from the role of its gate, even if it has none.
Status mlp_load(WeightLoader *loader, TensorRole gate, Mlp *mlp);
// Its first half, up to the input of `down`.
void mlp_run_up(Instance *instance, const Mlp *mlp, View input, View output);

// per_layer_embeddings.c
Status per_layer_load(WeightLoader *loader, PerLayerEmbeddings *shared);
Status per_layer_load_own(WeightLoader *loader, Layer *layer);
// Before the first layer, and with the tokens' embeddings themselves in `normed`.
void per_layer_embed(Instance *instance, const PerLayerEmbeddings *shared,
                     const Activations *activations);
// After the feed-forward of layer `index`, and with the residual itself in `normed`.
void per_layer_run(Instance *instance, const PerLayerEmbeddings *shared, const Layer *layer,
                   int32_t index, const Activations *activations, const ResidualUpdate *update);

// transformers keeps each head's map from the latent to keys and then its map to values, in one
// matrix, `both`. This transposes the first kind, so that they take a query to the latent.
void latent_key_maps(const LayerShape *layer, const float *both, float *maps);
