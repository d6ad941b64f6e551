// Between GGUF's metadata and the configuration that transformers would have for the same model.
#pragma once

#include "engine/architecture/family.h"
#include "engine/load/gguf/header.h"

// A field that transformers lacks. It multiplies the scale of RoPE, of any type.
#define GGUF_ROPE_GAIN "rope_gain"
#define GGUF_ROPE_GAIN_KEY "rope.scaling.attn_factor"

// Another. It stands for both of YaRN's mscale and mscale_all_dim, in GgufFamily.yarn_unit.
#define GGUF_YARN_WEIGHT "yarn_weight"
#define GGUF_YARN_WEIGHT_KEY "rope.scaling.yarn_log_multiplier"

// Values of expert_gating_func.
enum {
    GGUF_GATING_SOFTMAX = 1,
    GGUF_GATING_SIGMOID = 2,
};

// Gives a checkpoint that has its metadata and sorted tensors its `config`.
Status gguf_config_read(Checkpoint *checkpoint, Error *error);

// The value of a key, named less the architecture, or NULL.
json_t *gguf_config_get(const json_t *metadata, const char *name);
// Refuses a key, named less the architecture, that has any other value. A boolean is 1 or 0.
Status gguf_config_require(const json_t *metadata, const char *name, double value, Error *error);

// `name` is less the layer's prefix.
bool gguf_config_layer_has(const Checkpoint *checkpoint, size_t layer, const char *name);

// Rewrites a message about `config` to name the fields as `metadata` does.
void gguf_config_respell(const json_t *metadata, Error *error);

// The other way. `fields` is flat, with RoPE's among the rest. `entries` are the integers, and
// lists of booleans or integers, that are no field, by their keys less the architecture's name.
void gguf_config_write(const Family *family, const json_t *fields, json_t *entries,
                       GgufHeader *header);
// Adds GGUF_ROPE_GAIN's entry for the architecture of `metadata`, and takes over `gain` or NULL.
void gguf_config_write_rope_gain(const json_t *metadata, json_t *gain, GgufHeader *header);
