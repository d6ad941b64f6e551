// An encoder's learned embeddings of positions and of token types. They are added up as they load,
// into one table for op_embed_placed: the positions with type 0, and then with type 1.
#pragma once

#include "engine/layers/weight_loader.h"

Status positions_load(WeightLoader *loader, View *table);

// The places of a whole input, whose tokens from `second_text` on have type 1 unless that is 0.
void positions_place(const ModelShape *shape, const int32_t *tokens, int32_t count,
                     int32_t second_text, StepPlace *places);
