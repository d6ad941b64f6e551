// An encoder's weights: found in a checkpoint by name and shape, and copied to a device.
#pragma once

#include "engine/image/description.h"
#include "engine/layers/layer.h"

// The backend owns the matrices and norms.
typedef struct {
    const Matrix *patches;
    int32_t patch_width;    // Its inputs: a patch's numbers, and then padding.
    bool has_channel_first; // They are [channel][y][x], and not [y][x][channel].
    float *positions;       // [position_side][position_side][hidden]. The caller frees them.
    int32_t position_side;
    Layer layers[ENCODER_MAX_LAYERS];
    Norm final_norm;

    Norm projector_norm;        // May be absent.
    const Matrix *projector_up; // May be absent.
    int32_t projector_width;
    const Matrix *projector;

    int64_t parameters;
    Format format; // Of the layers' queries.
} EncoderWeights;

// Fills the zeroed `weights`. With no backend it only checks the tensors, and gives their sizes.
Status encoder_weights_load(const Checkpoint *checkpoint, const EncoderDescription *description,
                            Instance *instance, EncoderWeights *weights, Error *error);
