// Holds a generation to its grammar. For the engine's thread.
#pragma once

#include "engine/generation.h"

// Writes the tokens that the generation may choose next, of which there is always one. They take
// the place of its bans: min_tokens gives way where the grammar leaves nothing but a stop.
void constraint_mask(const Generation *generation, int32_t vocabulary, uint32_t *mask);

// Moves past a token that is no stop token. Returns how that ends the generation, if it does.
Finish constraint_advance(Generation *generation, int32_t token);
