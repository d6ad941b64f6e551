// An encoder's sizes and its processor's settings, from a folder's JSON files or a GGUF's metadata.
#pragma once

#include "engine/architecture/family.h"
#include "engine/image/processor.h"

enum {
    ENCODER_MAX_LAYERS = 128,
    ENCODER_MAX_INNER = 4, // Projectors of inner layers.
    ENCODER_MAX_WIDTH = 1 << 16,
    ENCODER_MAX_PATCHES = 1 << 14, // In a tile.
    ENCODER_MAX_SIDE = 4096,       // Of a tile, or of an image that has been scaled.
};

typedef struct {
    Processor processor;
    int32_t layers; // With none, only a matrix and its norms come before the projector.
    int32_t
        inner_layers[ENCODER_MAX_INNER]; // [processor.inner_rows], in order: those that give them.
    int32_t hidden;
    int32_t feed_forward;
    int32_t heads;
    double norm_epsilon;
    Activation activation;
    Activation projector_activation;
    // Or 0. Half of a head's pairs turn with a patch's row, and half with its column.
    double rope_theta;
    const VisionFamily *family;
} EncoderDescription;

// The part of a family's file that is about images.
struct VisionFamily {
    const char *title;          // For people.
    const char *projector_type; // clip.projector_type, in GGUF.
    const char *merge_key;      // In config.json, or its vision_config. May be NULL.
    // Of the encoder's tensors in a folder, where "model." may come before any name. The second
    // may be NULL.
    const char *prefixes[2];
    const char *layer_prefix;
    TensorTables tensors;            // At most two.
    const TensorAlias *aliases;      // May be NULL.
    const TensorSpec *inner_tensors; // An inner layer's projector, if there may be any.
    LayerShape layer;                // How its layers differ from SigLIP's.
    bool has_patch_convolution;      // In a folder, a patch's numbers are then [channel][y][x].
    bool aligns_corners; // Positions are stretched so that the corners keep theirs, and never
                         // blurred.
    bool pools;          // A row comes of its patches' mean, and not of all of them side by side.
    bool keeps_levels;   // do_normalize is false, unless it is given.
    bool centers_levels; // The encoder begins by doubling them, and taking 1 away.
    EncoderDescription defaults;
    // Finishes what the usual keys have given. `config` is NULL for a GGUF. May be NULL.
    Status (*complete)(const json_t *config, EncoderDescription *description, Error *error);
    // Reads the image processor's settings that only this family has.
    Status (*read_settings)(const json_t *settings, Processor *processor, Error *error);
};

extern const TensorSpec SIGLIP_TENSORS[];

// The inputs of a projector.
static inline int32_t description_merged_width(const EncoderDescription *description) {
    int32_t merge = description->family->pools ? 1 : description->processor.merge;
    return description->hidden * merge * merge;
}

// `families` ends with NULL. Gives NULL unless a config.json is of one that has an encoder.
const VisionFamily *description_find(const Family *const *families, const json_t *config);

// `settings` is the image processor's object, or NULL. `row_width` is the text model's hidden size.
Status description_read_folder(const VisionFamily *family, const json_t *config,
                               const json_t *settings, int32_t row_width,
                               EncoderDescription *description, Error *error);
Status description_read_gguf(const Family *const *families, const json_t *metadata,
                             int32_t row_width, EncoderDescription *description, Error *error);

// Refuses a setting that is given, and does not agree with the encoder.
Status description_expect(const json_t *object, const char *key, int32_t expected, Error *error);
