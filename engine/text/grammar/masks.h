// Finds the tokens that a state allows, and remembers the long walks that this takes.
//
// Inside a string, a walk is for the rest of that string alone and takes no account of a limit on
// its length. So one walk serves wherever the string stands, and however long it has grown.
#pragma once

#include "engine/text/grammar/walk.h"

typedef struct Findings Findings;

typedef struct {
    Walk walk;
    Expression kinds[KIND_OTHER];
    Findings **findings; // By the expression that the walk began from, or NULL.
    size_t findings_capacity;
    size_t bytes;
} Masks;

void masks_init(Masks *masks, const Lexicon *lexicon, Expressions *all);
// Frees all that it has found, and leaves `masks` usable.
void masks_forget(Masks *masks);

// `work_limit` is as for a walk.
void masks_find(Masks *masks, Expression state, int64_t work_limit, uint32_t *mask);
