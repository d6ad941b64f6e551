// Byte-pair encoding: a word starts as one token a character, and neighbours merge, the best
// ranked pair first and the leftmost among equals. A word of n characters costs O(n log n).
#pragma once

#include "engine/text/tokenizer/vocabulary.h"

typedef struct Bpe Bpe;

// One thread's room to work in, kept from word to word. Empty when zeroed.
typedef struct {
    int barred; // The caller sets it: the flags of tokens that may not be used.
    struct BpeSymbol *symbols;
    size_t symbol_count;
    size_t symbol_capacity;
    uint64_t *queue;
    size_t queue_count;
    size_t queue_capacity;
} BpeWork;

// `vocabulary` must outlive the result, which must be freed even on failure.
Status bpe_build(const BpeDescription *description, const Vocabulary *vocabulary, Bpe **bpe,
                 Error *error);
void bpe_free(Bpe *bpe);

// A word of valid UTF-8 has at least so many tokens. This is quick, and takes no memory.
double bpe_least_tokens(const Bpe *bpe, Slice word, const BpeWork *work);
// Appends the ids of a word of valid UTF-8.
void bpe_encode(const Bpe *bpe, Slice word, BpeWork *work, TokenList *tokens);
void bpe_work_free(BpeWork *work);
