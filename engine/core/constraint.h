// Holds a generation to its grammar and its token filter, by a mask for each token. For the
// engine's thread.
#pragma once

#include "engine/core/generation.h"

// Whether it has either. The rest are only for one that does.
bool constraint_applies(const Generation *generation);

// Works towards the generation's mask for about `work`, and returns how much it took. Once
// constraint_has_mask, the mask has the tokens that it may choose next. They take the place of its
// bans: min_tokens gives way where nothing but a stop is left.
int64_t constraint_search(Generation *generation, int32_t vocabulary, int64_t work);
bool constraint_has_mask(const Generation *generation);
// How the generation ends, if its search has shown that it has no token to choose. FINISH_FAILED
// is for a grammar that has proved too costly.
Finish constraint_dead_end(Generation *generation, int32_t vocabulary);

// Moves past a token that is no stop token. Returns how that ends the generation, if it does.
Finish constraint_advance(Generation *generation, int32_t token, bool is_last);

void constraint_free(MaskState *constraint);
