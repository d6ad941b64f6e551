// Finds the tokens that an expression allows, by walking its automaton and the trie together.
#pragma once

#include "engine/text/grammar/lexicon.h"

enum {
    WALK_SMALL_DETOUR = LEXICON_LONGEST_IN_BULK,
};

// A token or a node of the trie, and by how many characters it lengthens the shortest match.
typedef struct {
    int32_t id;
    int32_t characters;
} Detour;

typedef struct {
    Detour *items;
    size_t count;
    size_t capacity;
} DetourList;

typedef struct {
    const Lexicon *lexicon;
    Expressions *all;
    const Expression *kinds; // [KIND_OTHER] One character of each.
    // Past this much work it makes no new state, and leaves out the tokens that need one.
    int64_t work_limit;

    uint32_t *mask;
    DetourList exits;  // Nodes with children, at which the expression is used up.
    DetourList costly; // Tokens in the mask whose detour is more than small.
    bool was_long;
    bool was_cut_short;
} Walk;

// Replaces the results with those for `start`. Tokens of one byte are never left out.
void walk_from_root(Walk *walk, Expression start);
// Adds to the mask the tokens below `node` whose further bytes `start` allows.
void walk_from_node(Walk *walk, int32_t node, Expression start);
