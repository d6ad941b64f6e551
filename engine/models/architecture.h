// Everything that a configuration says about a model, checked, and free of its family's spelling.
#pragma once

#include "engine/load/checkpoint.h"
#include "engine/models/model.h"
#include "engine/models/quantization.h"
#include "engine/models/rope.h"

enum {
    ARCHITECTURE_MAX_LAYERS = 1024,
};

typedef struct {
    ModelShape shape; // Less the format, parameters and bytes, which the tensors decide.
    Rope rope;
    Quantization quantization;
    bool to_fp8;                              // The layers' matrices are rounded as they load.
    int32_t windows[ARCHITECTURE_MAX_LAYERS]; // 0 where a layer sees everything.

    bool tied_embeddings;
    bool qkv_bias;
    bool output_bias;
    bool mlp_bias;
    bool qk_norm;

    double norm_epsilon;
    double embedding_scale;
    double attention_scale;
    double residual_scale;
    double logits_divisor;
} Architecture;

Status architecture_read(const Checkpoint *checkpoint, Architecture *architecture, Error *error);
