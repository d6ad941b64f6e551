// WordPiece: a word is the longest token that it begins with, then the longest that goes on from
// there, and so on. One that cannot be spelt so, or that is too long, is the unknown token.
#pragma once

#include "engine/text/tokenizer/trie.h"

typedef struct {
    const Vocabulary *vocabulary;
    SpellingTrie trie;
    int32_t continuation; // The node of WORD_PIECE_PREFIX, or TRIE_NONE.
    WordPieceDescription settings;
} WordPiece;

// Fills the zeroed `model`, whose trie must be freed even on failure. `vocabulary` must outlive it.
Status word_piece_build(const WordPieceDescription *description, const Vocabulary *vocabulary,
                        WordPiece *model, Error *error);

// Appends the ids of a word of valid UTF-8, using no token that has one of the flags in `barred`.
void word_piece_encode(const WordPiece *model, Slice word, int barred, TokenList *tokens);
