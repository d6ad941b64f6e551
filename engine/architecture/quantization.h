// Checkpoints that were published quantised. Their tensors say which matrices are, to how many
// bits, and how finely each is scaled. So `quantization_config` is read only for what they leave
// open, to refuse what would give them another meaning, and for dummy weights.
#pragma once

#include "engine/load/checkpoint.h"
#include "kernels/ops.h"

typedef enum {
    QUANT_METHOD_NONE,
    QUANT_METHOD_FP8, // fbgemm's too.
    QUANT_METHOD_COMPRESSED_TENSORS,
    QUANT_METHOD_MODELOPT,
    QUANT_METHOD_AWQ,
    QUANT_METHOD_GPTQ,
    QUANT_METHOD_MXFP4,
} QuantMethod;

typedef struct {
    QuantMethod method;
    int32_t block_outputs; // Of FP8's scales. 0 if the configuration gives no block.
    int32_t block_inputs;
    int32_t group_size;     // Of integers' scales. 0 if it gives none, or one scale a row.
    bool needs_zero_points; // In every matrix of integers.
    bool has_lowered_zeros; // Version 1 of GPTQ stores each zero point less 1.

    // For dummy weights.
    Format format;  // Of the first matrices that it describes.
    json_t *fields; // Within the model's configuration.
} Quantization;

// Of a model's configuration, which need not have one.
Status quantization_read(const json_t *config, Quantization *quantization, Error *error);

// Whether the configuration speaks of layers whose names have this prefix.
bool quantization_names_layers(const Quantization *quantization, const char *prefix);

// The format that a published checkpoint would have a layer's matrix in. `plain` has its name in
// transformers, and the format that it keeps if the configuration leaves it alone.
Format quantization_dummy_format(const Quantization *quantization, const HostTensor *plain,
                                 bool is_expert);

// The values of a matrix, after any scales and in its inputs' own order, as [rows][columns].
void quantization_dequantize(const MatrixPart *part, float *values);

// The scales of a matrix of floats, which has none unless it is FP8. The caller frees their values,
// even if it fails.
Status quantization_scales(const Checkpoint *checkpoint, const Quantization *quantization,
                           const HostTensor *weights, Fp8Scales *scales, Error *error);
