// Finds the tokens that an expression allows, by traversing its automaton and the trie together.
// A traversal stops at a limit on its work, and can be taken up again.
#pragma once

#include "engine/text/grammar/token_trie.h"

enum {
    TRAVERSAL_SMALL_DETOUR = TOKEN_TRIE_LONGEST_IN_BULK,
};

// A token or a node of the trie, and by how many characters it lengthens the shortest match.
typedef struct {
    int32_t id;
    int32_t characters;
} Detour;

typedef ARRAY_OF(Detour) DetourList;

// Tokens with only these kinds of character are allowed up to this length, without a visit.
typedef struct {
    uint8_t kinds;
    int32_t length;
    bool is_exact; // The longer ones are not allowed, so they need no visit either.
} Bulk;

// A node of the trie whose children are yet to be visited.
typedef struct {
    int32_t node;
    Expression state;
    int64_t spent; // The characters so far, less those of the shortest match from the start.
} Descent;

typedef struct {
    const TokenTrie *trie;
    Expressions *all;
    const Expression *kinds; // [KIND_OTHER] One character of each.
    uint32_t *mask;
    int64_t work_limit; // Past this, it puts off what is left.

    Bulk bulk;
    ARRAY_OF(Descent) put_off;
    size_t visited;
    DetourList exits;  // Nodes with children, at which the expression is used up.
    DetourList costly; // Tokens in the mask whose detour is more than small.
    bool was_cut_short;
    bool is_hopeless; // One state took more than GRAMMAR_MAX_STATE_WORK.
} Traversal;

// Begins to replace the mask with that of `start`. Returns false if it met the limit too soon for
// that, and must be called again.
bool traversal_from_root(Traversal *traversal, Expression start);
// Begins to add to the mask the tokens below `node` whose further bytes `start` allows. The
// traverse from the root must be over.
void traversal_from_node(Traversal *traversal, int32_t node, Expression start);
// Goes on with what was put off. Returns whether the traversal is over.
bool traversal_resume(Traversal *traversal);
// Whether the state has its edges, which it finds if the limit allows.
bool traversal_can_expand(Traversal *traversal, Expression state);
// Whether the traverse from the root is worth remembering.
bool traversal_was_long(const Traversal *traversal);
