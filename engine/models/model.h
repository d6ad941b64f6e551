// A model: its description, its weights on a device, and its forward pass.
#pragma once

#include <jansson.h>

#include "kernels/backend.h"

typedef struct Model Model;

enum {
    MODEL_MAX_END_TOKENS = 16,
    MODEL_MAX_CONTEXT = 1 << 24, // Up to here, float32 holds each position exactly.
};

typedef struct {
    const char *family;
    Format format;       // Of most of the weights, or FP8 if any are.
    Format plain_format; // Of most of those that are not FP8.
    int32_t layers;
    int32_t hidden;
    int32_t feed_forward;
    int32_t query_heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t vocabulary;
    int32_t context;
    int64_t parameters;
    size_t weight_bytes;
    size_t bytes_by_format[FORMAT_COUNT];
    int32_t end_tokens[MODEL_MAX_END_TOKENS]; // From config.json and generation_config.json.
    int32_t end_token_count;
} ModelShape;

// Reads the configuration in a folder or a GGUF file, and checks each tensor against it. Touches no
// device.
Status model_open(const char *path, Model **model, Error *error);
void model_free(Model *model);

const ModelShape *model_shape(const Model *model);
// NULL if it has no generation_config.json.
const json_t *model_generation_config(const Model *model);

// Has model_load round the layers' matrices to FP8. A model published in FP8 stays as it is.
Status model_choose_fp8(Model *model, Error *error);

// Copies the weights to `backend`, which then owns them, and lets go of the files.
Status model_load(Model *model, Backend *backend, Error *error);

// Completes `limits` with the model's own (vocabulary, width, window and heads), prepares the
// backend, and allocates the activations.
Status model_prepare(Model *model, StepLimits *limits, Error *error);

const Rotation *model_rotation(const Model *model);

// Queues the forward pass of the batch last planned.
void model_forward(Model *model);

// Queues its logits and sampling, a slice of rows at a time.
void model_sample(Model *model, int32_t sample_count);
