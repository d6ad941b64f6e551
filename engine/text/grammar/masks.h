// Finds the tokens that a state allows, by walking its automaton and the lexicon's trie together.
//
// A long walk is remembered. Inside a string it is remembered for the rest of that string alone,
// with the places in the trie where the string can end, so it serves whatever follows the string.
#pragma once

#include "engine/text/grammar/lexicon.h"

typedef struct Walk Walk;

typedef struct {
    const Lexicon *lexicon;
    Expressions *all;
    Expression kinds[KIND_OTHER]; // One character of each.
    Walk **walks;                 // By the expression that each began from, or NULL.
    size_t walk_capacity;
    size_t bytes;
    TokenList exits; // Scratch.
} Masks;

void masks_init(Masks *masks, const Lexicon *lexicon, Expressions *all);
// Drops every walk, and leaves `masks` usable.
void masks_forget(Masks *masks);

// Once the work passes `work_limit`, it makes no new state, and leaves out tokens that need one.
// Those of one byte never do.
void masks_find(Masks *masks, Expression state, int64_t work_limit, uint32_t *mask);
