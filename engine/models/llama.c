// Llama 2 (arXiv 2307.09288), and the many models that took its name: in every layer, RMSNorm,
// grouped-query attention with RoPE, RMSNorm, and a SwiGLU MLP.
#include "engine/models/decoder.h"

// clang-format off
const Family llama_family = {
    .name = "llama",
    .defaults = {
        .layers = 32, .hidden = 4096, .feed_forward = 11008, .query_heads = 32,
        .vocabulary = 32000, .context = 2048, .norm_epsilon = 1e-6, .rope_theta = 1e4,
    },
    .keys = {DECODER_KEYS, BIAS_KEYS, ROPE_KEYS},
    .tensors = {DECODER_TENSORS},
    .list_layers = decoder_list_layers,
    .gguf = {"llama", .interleaves_pairs = true, .takes_divisors = true},
};
// clang-format on
