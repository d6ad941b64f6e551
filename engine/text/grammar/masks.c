#include "engine/text/grammar/masks.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/text/grammar/edges.h"

enum {
    WORTH_REMEMBERING = 2000, // Nodes of the trie.
    UNLIKE = -1,
};

struct Walk {
    size_t exit_count;
    int32_t *exits; // Nodes with children, at which the expression is used up.
    uint32_t mask[];
};

typedef struct {
    Masks *masks;
    uint32_t *mask;
    int64_t work_limit;
    uint8_t bulk_kinds; // Tokens of these kinds and this length are in the mask already.
    int32_t bulk_length;
    size_t visited;
    bool was_cut_short;
} Walker;

void masks_init(Masks *masks, const Lexicon *lexicon, Expressions *all) {
    *masks = (Masks){.lexicon = lexicon, .all = all};
    for (CharacterKind kind = 0; kind < KIND_OTHER; kind++) {
        masks->kinds[kind] = lexicon_spell_kind(all, kind);
    }
}

void masks_forget(Masks *masks) {
    for (size_t i = 0; i < masks->walk_capacity; i++) {
        free(masks->walks[i]);
    }
    free(masks->walks);
    token_list_free(&masks->exits);
    masks->walks = NULL;
    masks->walk_capacity = masks->bytes = 0;
}

static bool can_expand(Walker *walker, Expression state) {
    const Expressions *all = walker->masks->all;
    bool can =
        all->terms[state].edge_count != EXPRESSION_UNEXPANDED || all->work <= walker->work_limit;
    walker->was_cut_short |= !can;
    return can;
}

// The state that every match of `character` leads to, or UNLIKE.
static Expression follow_alike(Walker *walker, Expression state, Expression character) {
    Expressions *all = walker->masks->all;
    if (character == EXPRESSION_EMPTY || state == EXPRESSION_NOTHING) {
        return state;
    }
    if (!can_expand(walker, state)) {
        return UNLIKE;
    }
    Expression found = UNLIKE;
    EdgeRange edges = edges_of(all, state);
    for (EdgeRange wanted = edges_of(all, character); wanted.first < wanted.end; wanted.first++) {
        for (Edge bytes = all->edges.items[wanted.first]; bytes.low <= bytes.high;) {
            Edge run = edges_next_run(all, &edges, bytes.low, bytes.high);
            Expression end = follow_alike(walker, run.target, bytes.target);
            if (end == UNLIKE || (found != UNLIKE && end != found)) {
                return UNLIKE;
            }
            found = end;
            bytes.low = run.high + 1;
        }
    }
    return found;
}

// Finds the kinds that `state` treats as it does small letters, and for how long it goes on so.
static void plan_bulk(Walker *walker, Expression state) {
    const Expression *kinds = walker->masks->kinds;
    for (; walker->bulk_length < LEXICON_LONGEST_IN_BULK; walker->bulk_length++) {
        Expression next = follow_alike(walker, state, kinds[KIND_LOWER_CASE]);
        if (next == UNLIKE || next == EXPRESSION_NOTHING) {
            return;
        }
        bool is_first = walker->bulk_length == 0;
        for (CharacterKind kind = 0; kind < KIND_OTHER; kind++) {
            if (is_first && follow_alike(walker, state, kinds[kind]) == next) {
                walker->bulk_kinds |= 1 << kind;
            } else if (walker->bulk_kinds & 1 << kind &&
                       follow_alike(walker, state, kinds[kind]) != next) {
                return;
            }
        }
        if (next == state) {
            walker->bulk_length = LEXICON_LONGEST_IN_BULK;
            return;
        }
        state = next;
    }
}

static void walk_below(Walker *walker, int32_t parent, Expression state) {
    Expressions *all = walker->masks->all;
    const TrieNode *nodes = walker->masks->lexicon->nodes;
    if (state == EXPRESSION_EMPTY) {
        token_list_append(&walker->masks->exits, parent);
        return;
    }
    if (!can_expand(walker, state)) {
        return;
    }
    EdgeRange edges = edges_of(all, state);
    int32_t child = nodes[parent].first_child;
    int32_t end = child + nodes[parent].child_count;
    walker->visited += nodes[parent].child_count;
    for (; edges.first < edges.end && child < end; edges.first++) {
        Edge edge = all->edges.items[edges.first];
        for (; child < end && nodes[child].byte <= edge.high; child++) {
            const TrieNode *node = &nodes[child];
            if (node->byte < edge.low || ((node->kinds & ~walker->bulk_kinds) == 0 &&
                                          node->longest <= walker->bulk_length)) {
                continue;
            }
            if (node->token >= 0) {
                lexicon_allow(walker->mask, node->token);
            }
            if (node->child_count > 0) {
                walk_below(walker, child, edge.target);
            }
        }
    }
}

static void remember(Masks *masks, Expression head, const uint32_t *mask) {
    size_t known = masks->walk_capacity;
    masks->walks = memory_grow(masks->walks, &masks->walk_capacity, head + 1, sizeof *masks->walks);
    memset(masks->walks + known, 0, (masks->walk_capacity - known) * sizeof *masks->walks);
    size_t words = masks->lexicon->mask_words;
    size_t bytes = sizeof(Walk) + (words + masks->exits.count) * sizeof(int32_t);
    Walk *walk = masks->walks[head] = memory_allocate(1, bytes);
    memcpy(walk->mask, mask, words * sizeof *mask);
    walk->exits = (int32_t *)walk->mask + words;
    for (; walk->exit_count < masks->exits.count; walk->exit_count++) {
        walk->exits[walk->exit_count] = masks->exits.ids[walk->exit_count];
    }
    masks->bytes += bytes + (masks->walk_capacity - known) * sizeof *masks->walks;
}

// Fills the mask with the tokens that lie within `head`, and lists the exits.
static void walk_head(Walker walker, Expression head) {
    Masks *masks = walker.masks;
    const Walk *known = (size_t)head < masks->walk_capacity ? masks->walks[head] : NULL;
    masks->exits.count = 0;
    if (known != NULL) {
        memcpy(walker.mask, known->mask, masks->lexicon->mask_words * sizeof *walker.mask);
        for (size_t i = 0; i < known->exit_count; i++) {
            token_list_append(&masks->exits, known->exits[i]);
        }
        return;
    }
    edges_of(masks->all, head); // Whatever the limit.
    plan_bulk(&walker, head);
    lexicon_take_in_bulk(masks->lexicon, walker.bulk_kinds, walker.bulk_length, walker.mask);
    walk_below(&walker, 0, head);
    if (!walker.was_cut_short && (walker.bulk_length > 0 || walker.visited > WORTH_REMEMBERING)) {
        remember(masks, head, walker.mask);
    }
}

// The unit that `state` begins with, and what follows it; or else the whole of `state`.
static Expression split(Expressions *all, Expression state, Expression *tail) {
    Expression head = state;
    while (all->terms[head].kind == TERM_SEQUENCE) {
        head = all->terms[head].left;
    }
    *tail = EXPRESSION_EMPTY;
    if (all->terms[head].kind != TERM_UNIT) {
        return state;
    }
    for (; state != head; state = all->terms[state].left) {
        *tail = expression_then(all, all->terms[state].right, *tail);
    }
    return head;
}

void masks_find(Masks *masks, Expression state, int64_t work_limit, uint32_t *mask) {
    Expressions *all = masks->all;
    Walker walker = {.masks = masks, .mask = mask, .work_limit = work_limit};
    Expression tail = EXPRESSION_EMPTY;
    Expression head = split(all, state, &tail);
    walk_head(walker, head);
    size_t exit_count = tail != EXPRESSION_EMPTY ? masks->exits.count : 0;
    for (size_t i = 0; i < exit_count; i++) {
        walk_below(&walker, masks->exits.ids[i], tail);
    }
    for (EdgeRange edges = edges_of(all, head); edges.first < edges.end; edges.first++) {
        Edge edge = all->edges.items[edges.first];
        for (int32_t symbol = edge.high; symbol >= edge.low && symbol >= EXPRESSION_FIRST_TOKEN;
             symbol--) {
            lexicon_allow(mask, symbol - EXPRESSION_FIRST_TOKEN);
        }
    }
}
