// The spellings of a vocabulary as a tree of bytes, to find every token that a text begins with.
#pragma once

#include <string.h>

#include "engine/text/tokenizer/vocabulary.h"

enum {
    TRIE_ROOT = 0,
    TRIE_NONE = -1
};

// Nodes are numbered breadth first, so a node's children end where the next node's begin.
typedef struct {
    struct SpellingNode {
        int32_t children;
        int32_t id; // Of the token that ends here, or -1.
    } * nodes;
    uint8_t *labels; // The byte that leads to each node.
} SpellingTrie;

// Fills the zeroed `trie` with every token but those that are only added. A walk is as long as the
// longest of them, which is therefore limited.
Status trie_build(const Vocabulary *vocabulary, SpellingTrie *trie, Error *error);
void trie_free(SpellingTrie *trie);

// The node to which `byte` leads from `node`, or TRIE_NONE.
static inline int32_t trie_step(const SpellingTrie *trie, int32_t node, char byte) {
    int32_t first = trie->nodes[node].children;
    const uint8_t *label =
        memchr(trie->labels + first, byte, (size_t)(trie->nodes[node + 1].children - first));
    return label != NULL ? (int32_t)(label - trie->labels) : TRIE_NONE;
}
