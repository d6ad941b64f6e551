// Between GGUF's metadata and the configuration that transformers would have for the same model.
#pragma once

#include "engine/load/checkpoint.h"

// Gives a checkpoint that has its metadata and sorted tensors the rest: `config` and
// `interleaves_pairs`.
Status gguf_config_read(Checkpoint *checkpoint, Error *error);

// Rewrites a message about `config` to name the fields as the checkpoint's metadata does.
void gguf_config_respell(const Checkpoint *checkpoint, Error *error);
