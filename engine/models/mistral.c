// Mistral 7B (arXiv 2310.06825): Llama, with attention over a sliding window. Ministral 8B has
// it in only some of its layers.
#include "engine/models/decoder.h"

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    TRY(decoder_repeat_gqa(config, (LayerShape){0}, architecture, error));
    return decoder_add_windows(config, architecture, error);
}

// clang-format off
#define MISTRAL \
    .defaults = { \
        .layers = 32, .hidden = 4096, .feed_forward = 14336, .query_heads = 32, .kv_heads = 8, \
        .vocabulary = 32000, .context = 131072, .norm_epsilon = 1e-6, .rope_theta = 1e4, \
        .uses_window = true, .window = 4096, \
    }, \
    .keys = {DECODER_KEYS, WINDOW_KEYS, ROPE_KEYS}, \
    .tensors = {DECODER_TENSORS}, \
    .list_layers = list_layers, \
    .gguf = {"llama", "attention.sliding_window", .interleaves_pairs = true, \
             .takes_divisors = true}

const Family mistral_family = {.name = "mistral", MISTRAL};
const Family ministral_family = {.name = "ministral", MISTRAL};
// clang-format on
