// Reads the stages of tokenizer.json that surround the model.
#pragma once

#include <jansson.h>

#include "engine/text/tokenizer/description.h"

// Describes the normalizer, pre-tokenizer, post-processor and decoder in `root`, whose strings it
// borrows. The caller frees `before` and `after`, even on failure.
Status tokenizer_read_stages(const json_t *root, TokenizerDescription *description, Error *error);
