// The metadata of a GGUF file that is made from a folder.
#pragma once

#include "engine/architecture/architecture.h"
#include "engine/load/gguf/header.h"

// Adds the model's entries.
Status describe_architecture(const Architecture *architecture, const Log *log, GgufHeader *header,
                             Error *error);

// Fills in GGUF_ROPE_DIVISORS, or returns false if the entries say all there is about RoPE.
bool describe_rope_divisors(const Architecture *architecture, float *divisors);
// The value of GGUF_ROPE_GAIN, or NULL if the scale is the usual one.
json_t *describe_rope_gain(const Architecture *architecture);

// Adds the entries of the folder's tokenizer and chat template.
Status describe_text(const char *folder, const Settings *settings, const ModelShape *shape,
                     GgufHeader *header, Error *error);
