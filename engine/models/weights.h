// A model's weights: found in a checkpoint by name and shape, and copied to a device.
#pragma once

#include "engine/layers/layer.h"

// Those of a run of layers. The backend owns all that they point to.
typedef struct {
    int32_t first_layer;
    int32_t layer_count;
    const Matrix *embedding;      // NULL unless the run begins the model.
    View positions;               // Absent unless it does, and the model has learned them.
    RotaryEmbedding rope;         // May be absent.
    RotaryEmbedding window_rope;  // Absent unless the layers with a window have their own.
    PerLayerEmbeddings per_layer; // May be absent.
    Layer *layers;                // The caller frees them.
    Norm final_norm;              // Absent unless the run ends the model.
    // NULL unless the run ends a model that generates. The embedding itself, if the two are tied
    // and in one run.
    const Matrix *head;
    PoolingHead pooling; // In its place, in a model that pools.
    LayerNeeds needs;
    NamedMatrices named; // If the model takes adapters. The caller frees the items.
} Weights;

// Outside any layer, and with the prefix that these files have. The caller frees it.
WeightLoader weights_loader(const Checkpoint *checkpoint, const Architecture *architecture,
                            Error *error);

// Checks and lists every tensor that the architecture needs, and completes its shape with their
// formats, number and size.
Status weights_check(const Checkpoint *checkpoint, Architecture *architecture, UsedTensors *used,
                     Error *error);

// After weights_check, has weights_load round to FP8, and changes the shape to match.
Status weights_choose_fp8(const UsedTensors *used, Architecture *architecture, Error *error);

// Fills `weights`, which is zeroed but for its first two fields.
Status weights_load(const Checkpoint *checkpoint, const Architecture *architecture,
                    Instance *instance, Weights *weights, Error *error);
