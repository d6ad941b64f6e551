// Granite 3, whose architecture is PowerLM's (arXiv 2408.13359): Llama, with multipliers on the
// embedding, the scores, the residual and the logits.
#include "engine/models/decoder.h"
#include "engine/models/gguf_config.h"

static Status read_gguf(const Checkpoint *checkpoint, Error *error) {
    // To Granite, false means that nothing is rotated.
    return gguf_config_require(checkpoint->metadata, "rope.scaling.finetuned", 1, error);
}

// clang-format off
const Family granite_family = {
    .name = "granite",
    .defaults = {
        .layers = 32, .hidden = 4096, .feed_forward = 11008, .query_heads = 32,
        .vocabulary = 32000, .context = 2048, .norm_epsilon = 1e-6, .rope_theta = 1e4,
        .attention_scale = 1,
    },
    .keys = {DECODER_KEYS, BIAS_KEYS, MULTIPLIER_KEYS, ROPE_KEYS},
    .tensors = {DECODER_TENSORS},
    .list_layers = decoder_list_layers,
    .gguf = {"granite", .interleaves_pairs = true, .takes_divisors = true, .read = read_gguf},
};
// clang-format on
