// A run of a model's layers on one device, and its forward pass. Most models are a single stage.
// One that does not begin the model takes the residual as a batch's given rows, and one that does
// not end it leaves the residual, for every row, in its activations.
#pragma once

#include "engine/models/weights.h"

// As in AttentionSpec.
typedef struct {
    int32_t group;
    int32_t row;
    int32_t offset;
} KvPlace;

// A copy that the forward pass makes before one of its layers, or after the last.
typedef struct {
    int32_t layer;
    RowCopy copy;
} StageTap;

typedef struct Stage Stage;

struct Stage {
    const Architecture *architecture;
    Instance *instance;
    Weights weights;
    // The caller sets the limits that are not the model's: rows, sequences, length, bans, block
    // size, KV format and given rows.
    StepLimits limits;
    int32_t inner_rows; // As in the Processor of the model's pictures, in the first stage alone.
    const KvPlace *kv_places; // [stage_layer_count]
    int32_t kv_rows;
    int32_t kv_groups;    // Of the model.
    int32_t *first_pages; // By slab, if its KV is in an arena.
    AttentionSpec *specs; // Those of `limits`.
    Activations activations;
    View logits; // [limits.sequences][vocabulary] float32

    // A drafter's layers, on the same instance, or NULL. Their KV is placed as that of further
    // layers of this stage.
    Stage *guest;
    size_t guest_bytes;
    const StageTap *taps;
    int32_t tap_count;
    bool keeps_rows; // Those with no sample too, to the end of the pass.
};

// Of its own layers and then its guest's.
int32_t stage_layer_count(const Stage *stage);
const LayerShape *stage_layer(const Stage *stage, int32_t index);

// Sizes on this device, which need only the run of layers, their cache groups and the KV format.
size_t stage_layer_token_bytes(const Stage *stage, const LayerShape *layer);
size_t stage_token_bytes(const Stage *stage);
// What the model's weights take on its device, over what they take in their files.
double stage_weight_growth(const Stage *stage);
// On its device.
size_t stage_weight_bytes(const Stage *stage);
size_t stage_state_bytes(const Stage *stage);

// Completes the limits from the loaded weights, prepares the backend, and allocates the
// activations.
Status stage_prepare(Stage *stage, Error *error);

// Queues the forward pass of the batch last planned.
void stage_forward(Stage *stage);
// The part of it that follows the embedding, for a pass of the caller's own. `input` takes the
// place of the first layer's normed input. With `only_kv`, it ends once the last layer has stored
// that.
void stage_run_layers(const Stage *stage, View input, bool only_kv);

// In the last stage, queues the batch's pooling, or its logits and sampling a slice at a time.
void stage_sample(Stage *stage, int32_t sample_count);
