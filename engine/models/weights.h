// A model's weights: found in a checkpoint by name and shape, and copied to a device.
#pragma once

#include "engine/models/architecture.h"

typedef struct {
    Norm attention_norm;
    Matrix *qkv;
    Norm query_norm; // This and the next are absent without QK-norm.
    Norm key_norm;
    Matrix *output;
    Norm feed_forward_norm;
    Matrix *gate_up;
    Matrix *down;
} LayerWeights;

// The backend owns all that these point to.
typedef struct {
    Matrix *embedding;
    Rotation rotation;
    LayerWeights layers[ARCHITECTURE_MAX_LAYERS];
    Norm final_norm;
    Matrix *head; // The embedding itself, if the two are tied.
} Weights;

typedef struct {
    HostTensor host;
    bool is_rotated; // Its outputs are queries or keys.
    bool may_be_fp8; // It is a layer's matrix.
} UsedTensor;

// In the order of the model's walk. The caller frees `items`.
typedef struct {
    UsedTensor *items;
    size_t count;
    size_t capacity;
} UsedTensors;

// Checks and lists every tensor that the architecture needs, and completes its shape with their
// formats, number and size.
Status weights_check(const Checkpoint *checkpoint, Architecture *architecture, UsedTensors *used,
                     Error *error);

// After that, has weights_load round to FP8, and changes the shape to match.
Status weights_choose_fp8(const UsedTensors *used, Architecture *architecture, Error *error);

Status weights_load(const Checkpoint *checkpoint, const Architecture *architecture,
                    Backend *backend, Weights *weights, Error *error);
