// Reads a Hugging Face folder: config.json, generation_config.json if it is there, and either
// model.safetensors or the shards that model.safetensors.index.json lists.
#pragma once

#include "engine/load/checkpoint.h"

#define SAFETENSORS_FILE "model.safetensors"
#define SAFETENSORS_INDEX SAFETENSORS_FILE ".index.json"
#define MODELOPT_FILE "hf_quant_config.json"
#define ADAPTER_CONFIG_FILE "adapter_config.json"
#define ADAPTER_FILE "adapter_model.safetensors"

enum {
    // Of a header, the index or a configuration. Each may name every matrix of every expert, and a
    // quantised one is up to four tensors: for Qwen3-Next, 30 MB of names.
    SAFETENSORS_MAX_JSON_BYTES = 128 << 20,
};

// Fills the empty `checkpoint`, which the caller closes even if this fails.
Status safetensors_open(const char *folder, Checkpoint *checkpoint, Error *error);
// As safetensors_open with no tensors, so that the folder needs no weights.
Status safetensors_open_configuration(const char *folder, Checkpoint *checkpoint, Error *error);
// Adds the tensors of one file.
Status safetensors_open_file(const char *folder, const char *name, Checkpoint *checkpoint,
                             Error *error);
