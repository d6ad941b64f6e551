#include "engine/text/grammar/token_trie.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/batch.h"

static const struct {
    int32_t low, high;
    CharacterKind kind;
} ranges[] = {
    {'a', 'z', KIND_LOWER_CASE},
    {'A', 'Z', KIND_UPPER_CASE},
    {'0', '9', KIND_DIGIT},
    {' ', ' ', KIND_SPACE},
    {'_', '_', KIND_UNDERSCORE},
    {'!', '!', KIND_PUNCTUATION},
    {'#', '/', KIND_PUNCTUATION},
    {':', '@', KIND_PUNCTUATION},
    {'[', '[', KIND_PUNCTUATION},
    {']', '^', KIND_PUNCTUATION},
    {'`', '`', KIND_PUNCTUATION},
    {'{', '~', KIND_PUNCTUATION},
    {0x80, 0x2027, KIND_BEYOND_ASCII},
    {0x202A, CHARACTER_LAST, KIND_BEYOND_ASCII},
};

typedef struct {
    Slice bytes;
    int32_t id;
    uint8_t kinds;
    uint8_t length;
} TrieEntry;

// The entries that are below a node, all of which share its first `depth` bytes.
typedef struct {
    size_t first;
    size_t end;
    size_t depth;
} Subtree;

static CharacterKind kind_of(int32_t character) {
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        if (character >= ranges[i].low && character <= ranges[i].high) {
            return ranges[i].kind;
        }
    }
    return KIND_OTHER;
}

Expression token_trie_spell_kind(Expressions *all, CharacterKind kind) {
    Expression result = EXPRESSION_NOTHING;
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        if (ranges[i].kind == kind) {
            Expression range =
                characters_spell_range(all, ranges[i].low, ranges[i].high, SPELLING_UTF8);
            result = expression_or(all, range, result);
        }
    }
    return result;
}

static void classify(TokenTrie *trie, TrieEntry *entry) {
    const uint8_t *bytes = (const uint8_t *)entry->bytes.data;
    for (ssize_t at = 0, size = (ssize_t)entry->bytes.length; at < size;) {
        int32_t character = -1;
        ssize_t width = utf8proc_iterate(bytes + at, size - at, &character);
        at += MAX(width, 1);
        entry->kinds |= 1 << kind_of(character);
        entry->length += entry->length <= TOKEN_TRIE_LONGEST_IN_BULK;
    }
    for (int kind = 0; kind < KIND_OTHER; kind++) {
        if (entry->kinds & 1 << kind) {
            token_trie_allow(trie->by_kind + kind * trie->mask_words, entry->id);
        }
    }
    if (entry->length <= TOKEN_TRIE_LONGEST_IN_BULK && !(entry->kinds & 1 << KIND_OTHER)) {
        token_trie_allow(trie->by_length + entry->length * trie->mask_words, entry->id);
    }
}

void token_trie_take_in_bulk(const TokenTrie *trie, uint8_t kinds, int32_t length, uint32_t *mask) {
    size_t words = trie->mask_words;
    memcpy(mask, trie->by_length + length * words, words * sizeof *mask);
    for (int kind = 0; length > 0 && kind < KIND_OTHER; kind++) {
        for (size_t i = 0; !(kinds & 1 << kind) && i < words; i++) {
            mask[i] &= ~trie->by_kind[kind * words + i];
        }
    }
}

static int compare_entries(const void *left, const void *right) {
    return slice_compare(((const TrieEntry *)left)->bytes, ((const TrieEntry *)right)->bytes);
}

// Takes the first child's entries from `rest`, and leaves in `below` those that go on past it.
static TrieNode take_child(const TrieEntry *entries, Subtree *rest, Subtree *below) {
    const TrieEntry *first = &entries[rest->first];
    bool ends_here = first->bytes.length == rest->depth + 1;
    bool has_twin =
        ends_here && rest->first + 1 < rest->end && compare_entries(first, first + 1) == 0;
    TrieNode node = {.token = ends_here ? first->id : -1, .byte = first->bytes.data[rest->depth]};
    *below = (Subtree){.first = rest->first + ends_here, .depth = rest->depth + 1};
    do {
        node.kinds |= entries[rest->first].kinds;
        node.longest = MAX(node.longest, entries[rest->first].length);
    } while (++rest->first < rest->end && !has_twin &&
             (uint8_t)entries[rest->first].bytes.data[rest->depth] == node.byte);
    below->end = rest->first;
    return node;
}

// Lays the nodes out in the order in which a traversal comes to them. Returns how many there then
// are.
static int32_t add_children(TrieNode *nodes, int32_t parent, int32_t made, const TrieEntry *entries,
                            Subtree subtree) {
    Subtree below;
    nodes[parent].first_child = made;
    for (Subtree rest = subtree; rest.first < rest.end;) {
        nodes[made++] = take_child(entries, &rest, &below);
    }
    nodes[parent].child_count = made - nodes[parent].first_child;
    for (int32_t child = nodes[parent].first_child; subtree.first < subtree.end; child++) {
        take_child(entries, &subtree, &below);
        made = add_children(nodes, child, made, entries, below);
    }
    return made;
}

static TrieNode *build_trie(TrieEntry *entries, size_t count) {
    qsort(entries, count, sizeof *entries, compare_entries);
    size_t most = 1;
    for (size_t i = 0; i < count; i++) {
        most += entries[i].bytes.length;
    }
    TrieNode *nodes = memory_allocate(most, sizeof *nodes);
    add_children(nodes, 0, 1, entries, (Subtree){.end = count});
    return nodes;
}

static bool is_usable(const TokenTrie *trie, Slice bytes) {
    for (size_t i = 0; i < bytes.length; i++) {
        if (!trie->usable_bytes[(uint8_t)bytes.data[i]]) {
            return false;
        }
    }
    return bytes.length > 0 && bytes.length <= TOKEN_TRIE_LONGEST_TOKEN;
}

TokenTrie *token_trie_create(const Tokenizer *tokenizer, int32_t vocabulary,
                             const int32_t *end_tokens, int32_t end_token_count) {
    TokenTrie *trie = memory_allocate(1, sizeof *trie);
    size_t words = trie->mask_words = STEP_MASK_WORDS(vocabulary);
    trie->tokenizer = tokenizer;
    trie->by_kind = memory_allocate(KIND_OTHER * words, sizeof(uint32_t));
    trie->by_length = memory_allocate((1 + TOKEN_TRIE_LONGEST_IN_BULK) * words, sizeof(uint32_t));
    AUTO_FREE TrieEntry *entries = memory_allocate(vocabulary, sizeof *entries);
    for (int32_t id = 0; id < vocabulary; id++) {
        Slice bytes = tokenizer_token_bytes(tokenizer, id, false);
        bool is_text = !tokenizer_is_special(tokenizer, id);
        if (!is_text && bytes.length > 0) {
            trie->begins_control_token[(uint8_t)bytes.data[0]] = true;
            token_list_append(&trie->control_tokens, id);
        }
        for (int32_t i = 0; i < end_token_count; i++) {
            is_text = is_text && id != end_tokens[i];
        }
        entries[id] = (TrieEntry){.bytes = is_text ? bytes : (Slice){0}, .id = id};
        if (is_text && bytes.length == 1) {
            trie->usable_bytes[(uint8_t)bytes.data[0]] = true;
            trie->drops_first_space |= tokenizer_token_bytes(tokenizer, id, true).length == 0;
        }
    }
    size_t count = 0;
    for (int32_t id = 0; id < vocabulary; id++) {
        if (is_usable(trie, entries[id].bytes)) {
            classify(trie, &entries[id]);
            entries[count++] = entries[id];
        }
    }
    for (size_t i = 0; i < TOKEN_TRIE_LONGEST_IN_BULK * words; i++) {
        trie->by_length[words + i] |= trie->by_length[i];
    }
    trie->nodes = build_trie(entries, count);
    return trie;
}

void token_trie_free(TokenTrie *trie) {
    token_list_free(&trie->control_tokens);
    free(trie->nodes);
    free(trie->by_kind);
    free(trie->by_length);
    free(trie);
}
