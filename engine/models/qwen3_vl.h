// What Qwen3.5 keeps of Qwen3-VL.
#pragma once

#include "engine/architecture/family.h"

extern const VisionFamily qwen3_vl_vision;

// M-RoPE's sections, which are `usual` if the configuration has none.
Status qwen3_vl_read_sections(const json_t *config, const int32_t usual[3], Rope *rope,
                              Error *error);
// The same, in the hooks of a GgufFamily.
Status qwen3_vl_read_gguf(const Checkpoint *checkpoint, Error *error);
void qwen3_vl_describe_sections(const Architecture *architecture, json_t *entries);
