// What Kimi Linear keeps of DeepSeek-V3: latent attention, and shared experts.
#pragma once

#include "engine/models/decoder.h"

#define DEEPSEEK_ROUTER SCORING_SIGMOID, .has_bias = true, .renormalizes = true, .epsilon = 1e-20

extern const ConfigKey DEEPSEEK_KEYS[];
extern const ConfigKey DEEPSEEK_ROUTER_KEYS[];
extern const TensorSpec DEEPSEEK_TENSORS[];
extern const MtpLayout DEEPSEEK_MTP;

// With no RoPE.
Status deepseek_read_mla(const json_t *config, ModelShape *shape, LayerShape *layer, Error *error);
// As decoder_add_experts, with the shared ones counted.
Status deepseek_add_experts(const json_t *config, Architecture *architecture, Error *error);
