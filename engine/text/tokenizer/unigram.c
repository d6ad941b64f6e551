#include "engine/text/tokenizer/unigram.h"

#include <math.h>
#include <stdlib.h>

#include "config/base/numbers.h"
#include "engine/text/tokenizer/characters.h"

// SentencePiece scores an unknown character so far below the rarest token.
static const double UNKNOWN_PENALTY = 10;

Status unigram_build(const TokenizerDescription *description, const Vocabulary *vocabulary,
                     Unigram *model, Error *error) {
    const double *scores = description->unigram.scores;
    model->vocabulary = vocabulary;
    model->unknown = description->unigram.unknown;
    if (!vocabulary_has(vocabulary, model->unknown)) {
        return error_set(error, STATUS_INVALID, "the unknown token is not in the vocabulary");
    }
    model->scores = memory_copy(scores, description->spelling_count, sizeof *scores);
    model->unknown_score = INFINITY;
    for (size_t id = 0; id < description->spelling_count; id++) {
        model->unknown_score = fmin(model->unknown_score, scores[id] - UNKNOWN_PENALTY);
        model->longest = MAX(model->longest, description->spellings[id].length);
    }
    model->longest = MAX(model->longest, 1);
    return trie_build(vocabulary, &model->trie, error);
}

void unigram_free(Unigram *model) {
    trie_free(&model->trie);
    free(model->scores);
}

// A character with no token of its own counts for nothing, since it may be fused.
double unigram_least_tokens(const Unigram *model, Slice word, int barred) {
    size_t known = 0;
    for (size_t offset = 0, length = 0; offset < word.length; offset += length) {
        length = character_at(word, offset).length;
        int32_t id = vocabulary_find(model->vocabulary, (Slice){word.data + offset, length});
        known += vocabulary_allows(model->vocabulary, id, barred) ? length : 0;
    }
    return (double)known / (double)model->longest;
}

// Among equals, the spelling whose last token is longest stays.
static void offer(LatticeNode *start, int32_t id, size_t length, double score) {
    LatticeNode offered = {start->score + score, id, (uint32_t)length};
    if (start[length].length == 0 || offered.score > start[length].score) {
        start[length] = offered;
    }
}

// Offers each token that `rest` begins with, and returns the length of its first character.
static size_t offer_tokens(const Unigram *model, Slice rest, int barred, LatticeNode *start) {
    size_t first = character_at(rest, 0).length;
    bool is_known = false;
    int32_t node = TRIE_ROOT;
    for (size_t length = 1; length <= rest.length; length++) {
        node = trie_step(&model->trie, node, rest.data[length - 1]);
        if (node == TRIE_NONE) {
            break;
        }
        int32_t id = model->trie.nodes[node].id;
        if (vocabulary_allows(model->vocabulary, id, barred)) {
            offer(start, id, length, model->scores[id]);
            is_known |= length == first;
        }
    }
    if (!is_known) {
        offer(start, model->unknown, first, model->unknown_score);
    }
    return first;
}

static void reverse(int32_t *ids, size_t count) {
    for (size_t i = 0; i < count / 2; i++) {
        int32_t id = ids[i];
        ids[i] = ids[count - 1 - i];
        ids[count - 1 - i] = id;
    }
}

void unigram_encode(const Unigram *model, Slice word, int barred, UnigramLattice *lattice,
                    TokenList *tokens) {
    LatticeNode *nodes = lattice->items =
        memory_grow(lattice->items, &lattice->capacity, word.length + 1, sizeof *nodes);
    memset(nodes, 0, (word.length + 1) * sizeof *nodes);
    for (size_t offset = 0; offset < word.length;) {
        offset +=
            offer_tokens(model, slice_between(word, offset, word.length), barred, &nodes[offset]);
    }
    size_t count_before = tokens->count;
    int32_t next = -1;
    for (size_t end = word.length; end > 0; end -= nodes[end].length) {
        if (nodes[end].id != model->unknown || next != model->unknown) {
            token_list_append(tokens, nodes[end].id);
        }
        next = nodes[end].id;
    }
    reverse(tokens->ids + count_before, tokens->count - count_before);
}
