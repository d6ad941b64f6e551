// What the families share: the tables of a Llama-like decoder and of its usual additions, and the
// steps from which a family's function lists its layers.
#pragma once

#include "engine/architecture/family.h"
#include "engine/architecture/fields.h"

extern const ConfigKey DECODER_KEYS[];
extern const ConfigKey BIAS_KEYS[];
extern const ConfigKey WINDOW_KEYS[];
extern const ConfigKey ROPE_KEYS[];
extern const ConfigKey MULTIPLIER_KEYS[];
extern const ConfigKey EXPERT_KEYS[];
extern const TensorSpec DECODER_TENSORS[];
extern const TensorSpec MAMBA2_TENSORS[];
extern const TensorSpec EXPERT_TENSORS[];

// GGUF gives the size of linear attention's values only by this, which transformers lacks.
#define LINEAR_WIDTH_KEY                                                                           \
    { "ssm_inner_size", "ssm.inner_size", TO_WIDTH(shape.linear_width, ARCHITECTURE_MAX_WIDTH), 0 }

// An attention layer with the biases that BIAS_KEYS ask for, and nothing else yet.
static inline LayerShape decoder_biases(const ModelShape *shape) {
    bool has_bias = shape->attention_bias;
    return (LayerShape){
        .input_bias = has_bias, .output_bias = has_bias, .mlp_bias = shape->mlp_bias};
}

// Makes every layer like `layer`, with a gated MLP.
Status decoder_repeat(LayerShape layer, Architecture *architecture, Error *error);
// As decoder_repeat, with grouped-query attention and RoPE as the configuration has them.
Status decoder_repeat_gqa(const json_t *config, LayerShape layer, Architecture *architecture,
                          Error *error);
// A Llama's layers: that, with decoder_biases.
Status decoder_list_layers(const json_t *config, Architecture *architecture, Error *error);
// For a model with no positions.
void decoder_remove_rope(Architecture *architecture);
// Gives the window to the layers that layer_types names, or else as `first_window_layer` and
// `window_period` say.
Status decoder_add_windows(const json_t *config, Architecture *architecture, Error *error);
// Puts Gated DeltaNet or Mamba-2 in the place of attention, in the layers that do not attend.
Status decoder_add_linear(MixerKind mixer, const bool *attends, Architecture *architecture,
                          Error *error);
// Puts experts in the place of the MLP, in the layers that the configuration says.
Status decoder_add_experts(const json_t *config, Architecture *architecture, Error *error);
// Its last step, for a family that places its experts itself.
Status decoder_read_router(const json_t *config, ModelShape *shape, Error *error);

// Sets `listed[layer]` for those in a list of layers' numbers, which start from `first`.
Status decoder_read_numbers(const json_t *config, const char *name, int32_t first, int32_t layers,
                            bool *listed, Error *error);
// Sets `differs[layer]` from a list with a word for each layer. `other` may be NULL.
Status decoder_read_words(const json_t *config, const char *name, const char *usual,
                          const char *other, int32_t layers, bool *differs, Error *error);
