// SentencePiece's unigram model: of all the ways to spell a word, the one whose tokens' scores have
// the highest sum, by Viterbi's algorithm. A run of characters that have no token is one unknown.
#pragma once

#include "config/base/memory.h"
#include "engine/text/tokenizer/trie.h"

typedef struct {
    const Vocabulary *vocabulary;
    SpellingTrie trie;
    double *scores;
    double unknown_score;
    int32_t unknown;
    size_t longest; // The bytes of the longest token.
} Unigram;

// The last token of the best spelling of a word's first bytes.
typedef struct {
    double score; // Of that whole spelling.
    int32_t id;
    uint32_t length; // Or 0, until a spelling is found.
} LatticeNode;

// One thread's room to work in, kept from word to word.
typedef ARRAY_OF(LatticeNode) UnigramLattice;

// Fills the zeroed `model`, which must be freed even on failure. `vocabulary` must outlive it.
Status unigram_build(const TokenizerDescription *description, const Vocabulary *vocabulary,
                     Unigram *model, Error *error);
void unigram_free(Unigram *model);

// Each takes a word of valid UTF-8, and uses no token that has one of the flags in `barred`.
// The word has at least so many tokens. This is quick, and takes no memory.
double unigram_least_tokens(const Unigram *model, Slice word, int barred);
void unigram_encode(const Unigram *model, Slice word, int barred, UnigramLattice *lattice,
                    TokenList *tokens);
