// The parts of the encoder, which vision.c puts together.
#pragma once

#include "engine/image/description.h"
#include "engine/image/vision.h"
#include "engine/layers/layer.h"

// weights.c: its weights, found in a checkpoint by name and shape, and copied to a device.

typedef struct {
    Norm norm;        // May be absent.
    Norm pooled_norm; // After it, if the family pools.
    const Matrix *up; // May be absent.
    const Matrix *down;
} Projector;

// The backend owns the matrices and norms.
typedef struct {
    Norm patch_norm; // Only where there are no layers.
    const Matrix *patches;
    int32_t patch_width;    // Its inputs: a patch's numbers, and then padding.
    bool has_channel_first; // They are [channel][y][x], and not [y][x][channel].
    // [position_side][position_side][hidden], or [column, row][position_side][hidden], whose two
    // are added. The caller frees them.
    float *positions;
    bool has_axes; // They are the second.
    int32_t position_side;
    RotaryEmbedding rope; // May be absent.
    Layer layers[ENCODER_MAX_LAYERS];
    Norm final_norm; // May be absent.
    // [bias, scale][hidden], or NULL: a mean of patches loses the first, and is multiplied by the
    // second. The caller frees them.
    float *standards;

    Projector projectors[1 + ENCODER_MAX_INNER]; // The last layer's, and then the inner layers'.
    int32_t projector_width;                     // The most that any has between its matrices.

    int64_t parameters;
    Format format; // Of the layers' queries.
} EncoderWeights;

// Fills the zeroed `weights`. With no backend it only checks the tensors, and gives their sizes.
Status encoder_weights_load(const Checkpoint *checkpoint, const EncoderDescription *description,
                            Instance *instance, EncoderWeights *weights, Error *error);

// positions.c: the embeddings of the places in a tile of `shape` patches, as [y][x][hidden]. `grid`
// starts as zeros.
void encoder_find_positions(const EncoderDescription *description, const EncoderWeights *weights,
                            Size shape, float *grid);

// stored_encoder.c: its files, found, opened and checked against one another.

typedef struct {
    Checkpoint checkpoint;
    EncoderDescription description;
    EncoderWeights sizes; // On no device.
} StoredEncoder;

// Fills the zeroed `stored`, whose checkpoint the caller closes even if this fails. A model that
// has no encoder leaves it with no tensors.
Status stored_encoder_open(const VisionReader *reader, const Log *log, StoredEncoder *stored,
                           Error *error);

// encoder.c: the forward pass, from one tile's pixels to its rows. It may pause after any layer.

typedef struct Encoder Encoder;

// Loads the weights, and allocates all else. `backend` and `description` must outlive the encoder,
// which the caller frees even if this fails.
Status encoder_create(const Checkpoint *checkpoint, const EncoderDescription *description,
                      Instance *instance, Encoder **created, Error *error);
void encoder_free(Encoder *encoder);

// Drops any tile that was begun before, and copies this one.
void encoder_begin(Encoder *encoder, ImageTile tile);
int32_t encoder_layers_left(const Encoder *encoder);
// The multiplications in one layer of the tile last begun.
double encoder_layer_cost(const Encoder *encoder);
// Waits for the device.
Status encoder_run(Encoder *encoder, int32_t layer_count, Error *error);
// Once no layer is left. Waits for the device.
Status encoder_finish(Encoder *encoder, float *rows, Error *error);
