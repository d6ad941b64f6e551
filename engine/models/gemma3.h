// What Gemma 4 keeps of Gemma 3.
#pragma once

#include "engine/models/decoder.h"

#define GEMMA_ACTIVATION "gelu_pytorch_tanh"

extern const ConfigKey GEMMA_KEYS[];
extern const TensorSpec GEMMA_TENSORS[];

// Makes every layer like `layer`, with Gemma's norms and MLP, and the heads and RoPE of those that
// have the window, which it gives them.
Status gemma_repeat(const json_t *config, LayerShape layer, Architecture *architecture,
                    Error *error);
// Reads the RoPE of the layers that have no window.
Status gemma_read_full_rope(const json_t *config, int32_t head_size, Architecture *architecture,
                            Error *error);

// These are for a GgufFamily, or for its functions to call.
void gemma_read_gguf(json_t *config);
void gemma_describe(const Architecture *architecture, json_t *fields, json_t *entries);
Status gemma_check_gguf(const Architecture *architecture, Error *error);
