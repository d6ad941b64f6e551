#include "engine/text/grammar/masks.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/edges.h"

struct CachedMask {
    uint32_t *mask;
    DetourList exits;
    DetourList costly;
};

// A state, as the part that is traversed from the trie's root and the part that is traversed from
// exits.
typedef struct {
    Expression head;
    Expression tail;
    int32_t longest_detour; // That the head has room for.
} Split;

void masks_init(Masks *masks, const TokenTrie *trie, Expressions *all) {
    *masks = (Masks){.trie = trie, .all = all};
    for (CharacterKind kind = 0; kind < KIND_OTHER; kind++) {
        masks->kinds[kind] = token_trie_spell_kind(all, kind);
    }
}

void masks_forget(Masks *masks) {
    for (size_t i = 0; i < masks->cached_capacity; i++) {
        CachedMask *cached = masks->cached[i];
        if (cached != NULL) {
            free(cached->mask);
            free(cached->exits.items);
            free(cached->costly.items);
            free(cached);
        }
    }
    free(masks->cached);
    masks->cached = NULL;
    masks->cached_capacity = masks->bytes = 0;
}

static DetourList copy_detours(Masks *masks, DetourList list) {
    masks->bytes += list.count * sizeof(Detour);
    return (DetourList){memory_copy(list.items, list.count, sizeof(Detour)), list.count,
                        list.count};
}

static void remember_traversal(Masks *masks, const Traversal *traversal, Expression head) {
    size_t known = masks->cached_capacity;
    masks->cached =
        memory_grow(masks->cached, &masks->cached_capacity, head + 1, sizeof(CachedMask *));
    size_t added = (masks->cached_capacity - known) * sizeof(CachedMask *);
    memset(masks->cached + known, 0, added);
    CachedMask *cached = masks->cached[head] = memory_allocate(1, sizeof *cached);
    cached->mask =
        memory_copy(traversal->mask, traversal->trie->mask_words, sizeof *traversal->mask);
    cached->exits = copy_detours(masks, traversal->exits);
    cached->costly = copy_detours(masks, traversal->costly);
    masks->bytes += added + traversal->trie->mask_words * sizeof *traversal->mask;
}

static Split split(Expressions *all, Expression state) {
    Split parts = {state, EXPRESSION_EMPTY, INT32_MAX};
    Expression first = expression_first_unit(all, state, &parts.tail);
    if (first == EXPRESSION_NOTHING && all->terms[state].kind != TERM_WITHIN) {
        return parts;
    }
    parts.head = first != EXPRESSION_NOTHING ? first : state;
    Term term = all->terms[parts.head];
    // Close to its limit, too many tokens would have to be taken out again.
    if (term.kind == TERM_WITHIN && term.right - term.shortest >= TRAVERSAL_SMALL_DETOUR) {
        parts.head = term.left;
        parts.longest_detour = term.right - term.shortest;
    }
    return parts;
}

static void allow_whole_tokens(Expressions *all, Expression state, uint32_t *mask) {
    for (EdgeRange edges = edges_of(all, state); edges.first < edges.end; edges.first++) {
        Edge edge = all->edges.items[edges.first];
        int32_t end = edge.high + 1 - EXPRESSION_FIRST_TOKEN;
        for (int32_t token = MAX(edge.low - EXPRESSION_FIRST_TOKEN, 0); token < end;) {
            int32_t count = MIN(end - token, 32 - token % 32);
            mask[token / 32] |= UINT32_MAX >> (32 - count) << token % 32;
            token += count;
        }
    }
}

static const CachedMask *recall(const Masks *masks, Expression head) {
    return (size_t)head < masks->cached_capacity ? masks->cached[head] : NULL;
}

// The mask is the head's. This fits it to the room that is left, and sets out from the exits.
static void begin_tail(Traversal *traversal, const CachedMask *head, Split parts) {
    for (size_t i = 0; i < head->costly.count; i++) {
        if (head->costly.items[i].characters > parts.longest_detour) {
            token_trie_forbid(traversal->mask, head->costly.items[i].id);
        }
    }
    for (size_t i = 0; parts.tail != EXPRESSION_EMPTY && i < head->exits.count; i++) {
        if (head->exits.items[i].characters <= parts.longest_detour) {
            traversal_from_node(traversal, head->exits.items[i].id, parts.tail);
        }
    }
}

static void end_head(Masks *masks, Traversal *traversal, Split parts) {
    if (traversal_was_long(traversal) && recall(masks, parts.head) == NULL) {
        remember_traversal(masks, traversal, parts.head);
    }
    CachedMask found = {.exits = traversal->exits, .costly = traversal->costly};
    traversal->exits = traversal->costly = (DetourList){0};
    begin_tail(traversal, &found, parts);
    free(found.exits.items);
    free(found.costly.items);
}

// `state` without any TERM_EXCEPT that it begins with. Each member of a set makes new states with
// one, but they differ in few tokens from the state without it, whose mask is usually known.
static Expression drop_exceptions(Expressions *all, Expression state) {
    Term term = all->terms[state];
    if (!all->needs_text || (term.kind != TERM_SEQUENCE && term.kind != TERM_EXCEPT)) {
        return state;
    }
    Expression left = drop_exceptions(all, term.left);
    if (term.kind == TERM_EXCEPT) {
        return left;
    }
    return left == term.left ? state : expression_then(all, left, term.right);
}

// Follows both states down the trie, for as long as they differ.
static void forbid_below(const TokenTrie *trie, Expressions *all, const TrieNode *parent,
                         Expression loose, Expression exact, uint32_t *mask) {
    if (parent->child_count == 0 ||
        (exact != EXPRESSION_NOTHING && drop_exceptions(all, exact) == exact)) {
        return;
    }
    EdgeRange loose_edges = edges_of(all, loose);
    EdgeRange exact_edges = edges_of(all, exact);
    for (int32_t i = 0; i < parent->child_count; i++) {
        const TrieNode *node = &trie->nodes[parent->first_child + i];
        Expression next = edges_next_run(all, &loose_edges, node->byte, node->byte).target;
        Expression kept = edges_next_run(all, &exact_edges, node->byte, node->byte).target;
        if (next != EXPRESSION_NOTHING) {
            if (kept == EXPRESSION_NOTHING && node->token >= 0) {
                token_trie_forbid(mask, node->token);
            }
            forbid_below(trie, all, node, next, kept, mask);
        }
    }
    all->work += parent->child_count / 4;
}

bool masks_search(Masks *masks, MaskSearch *search, Expression state, int64_t work_limit,
                  uint32_t *mask) {
    Traversal *traversal = &search->traversal;
    traversal->trie = masks->trie;
    traversal->all = masks->all;
    traversal->kinds = masks->kinds;
    traversal->mask = mask;
    traversal->work_limit = work_limit;
    if (!traversal_can_expand(traversal, state)) {
        return false;
    }
    Split parts = split(masks->all, drop_exceptions(masks->all, state));
    const CachedMask *known = search->stage == SEARCH_NEW ? recall(masks, parts.head) : NULL;
    if (known != NULL) {
        memcpy(mask, known->mask, masks->trie->mask_words * sizeof *mask);
        begin_tail(traversal, known, parts);
        search->stage = SEARCH_TAIL;
    }
    if (search->stage == SEARCH_NEW && traversal_from_root(traversal, parts.head)) {
        search->stage = SEARCH_HEAD;
    }
    if (search->stage == SEARCH_HEAD && traversal_resume(traversal) && !traversal->is_hopeless) {
        end_head(masks, traversal, parts);
        search->stage = SEARCH_TAIL;
    }
    if (search->stage != SEARCH_TAIL || !traversal_resume(traversal)) {
        return false;
    }
    // So far, the mask is that of the state without its exceptions.
    Expression loose = drop_exceptions(masks->all, state);
    forbid_below(masks->trie, masks->all, masks->trie->nodes, loose, state, mask);
    allow_whole_tokens(masks->all, state, mask);
    return true;
}

void masks_end_search(MaskSearch *search) {
    free(search->traversal.put_off.items);
    free(search->traversal.exits.items);
    free(search->traversal.costly.items);
    *search = (MaskSearch){0};
}
