// Pagoda's own entry in a GGUF file, for what the standard ones cannot say of a tokenizer. It holds
// JSON: the stages and ignore_merges of tokenizer.json, and the options of added tokens by id.
// llama.cpp ignores it.
#pragma once

#include <jansson.h>

#include "engine/text/tokenizer/description.h"

#define GGUF_TOKENIZER_EXTRAS "pagoda.tokenizer"

// The entry's value, for a description that has a `source`.
json_t *gguf_extras_write(const TokenizerDescription *description);

// Puts the entry's stages in the place of the description's, and sets the options of `added`, which
// are its added tokens. They borrow from `*extras`, which the caller releases even if this fails.
Status gguf_extras_read(const json_t *entry, json_t **extras, AddedToken *added,
                        TokenizerDescription *description, Error *error);
