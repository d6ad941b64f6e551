// Every token's spelling, by id, and the way back.
#pragma once

#include "engine/text/tokenizer/description.h"
#include "engine/text/tokenizer/slices.h"

enum {
    TOKEN_SPECIAL = 1 << 0,
    TOKEN_ONLY_ADDED = 1 << 1, // Outside the vocabulary that words are spelt with.
    TOKEN_MARKUP = 1 << 2,     // Such as <think>: a reply shows it, but a user cannot write it.
};

typedef struct {
    SliceList spellings; // Empty for an id that no token has.
    uint8_t *flags;
    int32_t *slots; // A hash table of ids by spelling, with -1 where it is free.
    size_t slot_mask;
} Vocabulary;

// Fills the zeroed `vocabulary`, which must be freed even on failure.
Status vocabulary_build(const TokenizerDescription *description, Vocabulary *vocabulary,
                        Error *error);
void vocabulary_free(Vocabulary *vocabulary);

// Refuses a spelling of over TOKENIZER_MAX_RANKED_BYTES.
Status vocabulary_check_lengths(const Vocabulary *vocabulary, Error *error);

// Whether `id` is not -1, and its token has none of the flags in `barred`.
static inline bool vocabulary_allows(const Vocabulary *vocabulary, int32_t id, int barred) {
    return id >= 0 && (vocabulary->flags[id] & barred) == 0;
}

bool vocabulary_has(const Vocabulary *vocabulary, int32_t id);
// The id with this spelling, or -1.
int32_t vocabulary_find(const Vocabulary *vocabulary, Slice spelling);
