// From a token's spelling to the bytes that it stands for.
#pragma once

#include "engine/text/tokenizer/description.h"
#include "engine/text/tokenizer/slices.h"

// Fills the empty `texts` with the bytes of each of `spellings`, as a text's first token or as a
// later one.
void decoder_run(const Decoder *decoder, const Slice *spellings, size_t count, bool starts_text,
                 SliceList *texts);
