#include "engine/text/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "engine/text/tokenizer/characters.h"

enum {
    NONE = -1,
    NO_RANK = 0
};

typedef struct {
    int32_t left;
    int32_t right;
    int32_t merged;
    uint32_t rank; // From 1. NO_RANK marks a free slot.
} MergeRule;

struct Bpe {
    const Vocabulary *vocabulary;
    MergeRule *rules; // A hash table by pair.
    size_t rule_mask;
    int32_t character_ids[BYTE_ALPHABET_END]; // Spares the commonest look-ups.
    int32_t byte_ids[256];                    // All NONE without byte fallback.
    double least_shares[256]; // Of a token, that each byte fills: 1 over the longest that holds it.
    int32_t unknown;
    bool fuse_unknown;
    bool ignore_merges;
};

// A token in a doubly linked list, and what it would merge into with the next.
typedef struct BpeSymbol {
    int32_t id;
    int32_t previous;
    int32_t next;
    int32_t merged;
    uint32_t rank;
} Symbol;

// The pair's rule, or else the free slot where it belongs.
static MergeRule *find_rule(const Bpe *bpe, int32_t left, int32_t right) {
    uint64_t pair = (uint64_t)left << 32 | (uint32_t)right;
    for (size_t index = (pair * 0x9E3779B97F4A7C15) >> 36;; index++) {
        MergeRule *rule = &bpe->rules[index & bpe->rule_mask];
        if (rule->rank == NO_RANK || (rule->left == left && rule->right == right)) {
            return rule;
        }
    }
}

static Status add_rule(Bpe *bpe, const Merge *merge, uint32_t rank, Bytes *joined, Error *error) {
    bytes_clear(joined);
    bytes_append(joined, merge->left.data, merge->left.length);
    bytes_append(joined, merge->right.data, merge->right.length);
    Slice spellings[] = {merge->left, merge->right, bytes_slice(joined)};
    int32_t ids[COUNT_OF(spellings)];
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        ids[i] = vocabulary_find(bpe->vocabulary, spellings[i]);
        if (ids[i] == NONE) {
            return error_set(error, STATUS_INVALID, "merges[%u]: \"%.*s\" is not in the vocabulary",
                             rank - 1, (int)spellings[i].length, spellings[i].data);
        }
    }
    *find_rule(bpe, ids[0], ids[1]) = (MergeRule){ids[0], ids[1], ids[2], rank};
    return STATUS_OK;
}

static void allocate_rules(Bpe *bpe, size_t count) {
    size_t slot_count = 2;
    while (slot_count < 2 * count) {
        slot_count *= 2;
    }
    bpe->rules = memory_allocate(slot_count, sizeof *bpe->rules);
    bpe->rule_mask = slot_count - 1;
}

// Counts the ways to cut a token into two others, and adds their rules if there is a table.
static size_t add_cuts(Bpe *bpe, int32_t id, uint32_t rank) {
    Slice spelling = slice_list_get(&bpe->vocabulary->spellings, (size_t)id);
    size_t count = 0;
    for (size_t cut = 1; cut < spelling.length && rank != NO_RANK; cut++) {
        int32_t left = vocabulary_find(bpe->vocabulary, slice_between(spelling, 0, cut));
        int32_t right =
            vocabulary_find(bpe->vocabulary, slice_between(spelling, cut, spelling.length));
        if (left == NONE || right == NONE) {
            continue;
        }
        count++;
        if (bpe->rules != NULL) {
            *find_rule(bpe, left, right) = (MergeRule){left, right, id, rank};
        }
    }
    return count;
}

static uint32_t rank_of(const Bpe *bpe, const BpeDescription *description, size_t id) {
    if (description->ranks != NULL) {
        return description->ranks[id];
    }
    return bpe->vocabulary->flags[id] == 0 ? (uint32_t)id + 1 : NO_RANK;
}

static size_t add_ranked_rules(Bpe *bpe, const BpeDescription *description) {
    size_t count = 0;
    for (size_t id = 0; id < bpe->vocabulary->spellings.count; id++) {
        count += add_cuts(bpe, (int32_t)id, rank_of(bpe, description, id));
    }
    return count;
}

static Status add_rules(Bpe *bpe, const BpeDescription *description, Error *error) {
    if (description->ranks != NULL || description->ranks_by_id) {
        TRY(vocabulary_check_lengths(bpe->vocabulary, error));
        allocate_rules(bpe, add_ranked_rules(bpe, description));
        add_ranked_rules(bpe, description);
        return STATUS_OK;
    }
    allocate_rules(bpe, description->merge_count);
    AUTO_FREE Bytes joined = {0};
    for (size_t i = 0; i < description->merge_count; i++) {
        TRY(add_rule(bpe, &description->merges[i], (uint32_t)i + 1, &joined, error));
    }
    return STATUS_OK;
}

static void find_alphabet(Bpe *bpe, bool byte_fallback) {
    for (int32_t code = 0; code < BYTE_ALPHABET_END; code++) {
        Bytes spelling = {0};
        character_append(&spelling, code);
        bpe->character_ids[code] = vocabulary_find(bpe->vocabulary, bytes_slice(&spelling));
        bytes_free(&spelling);
    }
    for (unsigned byte = 0; byte < COUNT_OF(bpe->byte_ids); byte++) {
        char spelling[sizeof "<0x00>"];
        snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        bpe->byte_ids[byte] =
            byte_fallback ? vocabulary_find(bpe->vocabulary, slice_of(spelling)) : NONE;
    }
}

static void find_least_shares(Bpe *bpe) {
    for (size_t id = 0; id < bpe->vocabulary->spellings.count; id++) {
        Slice spelling = slice_list_get(&bpe->vocabulary->spellings, id);
        for (size_t i = 0; i < spelling.length; i++) {
            double *least = &bpe->least_shares[(uint8_t)spelling.data[i]];
            double share = 1 / (double)spelling.length;
            *least = *least > 0 && *least < share ? *least : share;
        }
    }
}

Status bpe_build(const BpeDescription *description, const Vocabulary *vocabulary, Bpe **bpe,
                 Error *error) {
    if (description->unknown != NONE && !vocabulary_has(vocabulary, description->unknown)) {
        return error_set(error, STATUS_INVALID, "the unknown token is not in the vocabulary");
    }
    Bpe *built = *bpe = memory_allocate(1, sizeof *built);
    built->vocabulary = vocabulary;
    built->unknown = description->unknown;
    built->fuse_unknown = description->fuse_unknown;
    built->ignore_merges = description->ignore_merges;
    find_alphabet(built, description->byte_fallback);
    find_least_shares(built);
    return add_rules(built, description, error);
}

void bpe_free(Bpe *bpe) {
    if (bpe != NULL) {
        free(bpe->rules);
        free(bpe);
    }
}

// The queue is a binary heap of `rank << 32 | symbol`, least first.
static void queue_push(BpeWork *work, uint64_t entry) {
    if (work->queue_count == work->queue_capacity) {
        work->queue =
            memory_grow(work->queue, &work->queue_capacity, work->queue_count + 1, sizeof entry);
    }
    size_t hole = work->queue_count++;
    for (; hole > 0 && entry < work->queue[(hole - 1) / 2]; hole = (hole - 1) / 2) {
        work->queue[hole] = work->queue[(hole - 1) / 2];
    }
    work->queue[hole] = entry;
}

static uint64_t queue_pop(BpeWork *work) {
    uint64_t *queue = work->queue;
    uint64_t least = queue[0];
    uint64_t last = queue[--work->queue_count];
    size_t hole = 0;
    for (size_t child = 1; child < work->queue_count; child = 2 * hole + 1) {
        child += child + 1 < work->queue_count && queue[child + 1] < queue[child];
        if (last <= queue[child]) {
            break;
        }
        queue[hole] = queue[child];
        hole = child;
    }
    queue[hole] = last;
    return least;
}

static bool may_use(const Bpe *bpe, const BpeWork *work, int32_t id) {
    return vocabulary_allows(bpe->vocabulary, id, work->barred);
}

static int32_t find_character(const Bpe *bpe, int32_t code, Slice spelling) {
    return code < BYTE_ALPHABET_END ? bpe->character_ids[code]
                                    : vocabulary_find(bpe->vocabulary, spelling);
}

// A character with no token of its own counts for nothing, since it may be dropped or fused.
double bpe_least_tokens(const Bpe *bpe, Slice word, const BpeWork *work) {
    double least = 0;
    for (size_t offset = 0; offset < word.length;) {
        Character character = character_at(word, offset);
        Slice spelling = {word.data + offset, character.length};
        offset += character.length;
        bool known = may_use(bpe, work, find_character(bpe, character.code, spelling));
        for (size_t i = 0; known && i < spelling.length; i++) {
            least += bpe->least_shares[(uint8_t)spelling.data[i]];
        }
    }
    return least;
}

static void add_symbol(BpeWork *work, int32_t id) {
    int32_t index = (int32_t)work->symbol_count++;
    work->symbols[index] = (Symbol){.id = id, .previous = index - 1, .next = index + 1};
}

// Spells a character in byte tokens, if the vocabulary has all that it takes.
static bool add_bytes(const Bpe *bpe, Slice character, BpeWork *work) {
    for (size_t i = 0; i < character.length; i++) {
        if (!may_use(bpe, work, bpe->byte_ids[(uint8_t)character.data[i]])) {
            return false;
        }
    }
    for (size_t i = 0; i < character.length; i++) {
        add_symbol(work, bpe->byte_ids[(uint8_t)character.data[i]]);
    }
    return true;
}

static void add_characters(const Bpe *bpe, Slice word, BpeWork *work) {
    work->symbols =
        memory_grow(work->symbols, &work->symbol_capacity, word.length, sizeof *work->symbols);
    work->symbol_count = 0;
    // As in `tokenizers`, an unknown token waits while byte tokens pass it.
    bool unknown_waits = false;
    for (size_t offset = 0; offset < word.length;) {
        Character character = character_at(word, offset);
        Slice spelling = {word.data + offset, character.length};
        offset += character.length;
        int32_t id = find_character(bpe, character.code, spelling);
        bool known = may_use(bpe, work, id);
        if (!known && (add_bytes(bpe, spelling, work) || bpe->unknown == NONE)) {
            continue;
        }
        if (unknown_waits && (known || !bpe->fuse_unknown)) {
            add_symbol(work, bpe->unknown);
        }
        if (known) {
            add_symbol(work, id);
        }
        unknown_waits = !known;
    }
    if (unknown_waits) {
        add_symbol(work, bpe->unknown);
    }
}

// Queues the merge of a symbol with the next. Its older entries go stale, as their rank differs.
static void rank_pair(const Bpe *bpe, BpeWork *work, int32_t index) {
    Symbol *symbol = &work->symbols[index];
    symbol->rank = NO_RANK;
    if ((size_t)symbol->next == work->symbol_count) {
        return;
    }
    const MergeRule *rule = find_rule(bpe, symbol->id, work->symbols[symbol->next].id);
    if (rule->rank != NO_RANK && may_use(bpe, work, rule->merged)) {
        symbol->rank = rule->rank;
        symbol->merged = rule->merged;
        queue_push(work, (uint64_t)rule->rank << 32 | (uint32_t)index);
    }
}

static void merge_pair(const Bpe *bpe, BpeWork *work, int32_t index) {
    Symbol *left = &work->symbols[index];
    Symbol *right = &work->symbols[left->next];
    left->id = left->merged;
    left->next = right->next;
    right->rank = NO_RANK;
    if ((size_t)left->next < work->symbol_count) {
        work->symbols[left->next].previous = index;
    }
    if (left->previous != NONE) {
        rank_pair(bpe, work, left->previous);
    }
    rank_pair(bpe, work, index);
}

void bpe_encode(const Bpe *bpe, Slice word, BpeWork *work, TokenList *tokens) {
    int32_t whole = bpe->ignore_merges ? vocabulary_find(bpe->vocabulary, word) : NONE;
    if (may_use(bpe, work, whole)) {
        token_list_append(tokens, whole);
        return;
    }
    add_characters(bpe, word, work);
    int32_t count = (int32_t)work->symbol_count;
    for (int32_t index = 0; index < count; index++) {
        rank_pair(bpe, work, index);
    }
    while (work->queue_count > 0) {
        uint64_t entry = queue_pop(work);
        int32_t index = (int32_t)(entry & UINT32_MAX);
        if (work->symbols[index].rank == entry >> 32) {
            merge_pair(bpe, work, index);
        }
    }
    for (int32_t index = 0; index < count; index = work->symbols[index].next) {
        token_list_append(tokens, work->symbols[index].id);
    }
}

void bpe_work_free(BpeWork *work) {
    free(work->symbols);
    free(work->queue);
}
