#include "engine/text/grammar/walk.h"

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/edges.h"

enum {
    LONG_WALK = 2000, // Nodes.
    UNLIKE = -1,
};

// Tokens with only these kinds of character are allowed up to this length, without a visit.
typedef struct {
    uint8_t kinds;
    int32_t length;
    bool is_exact; // The longer ones are not allowed, so they need no visit either.
} Bulk;

typedef struct {
    Walk *walk;
    Bulk bulk;
    size_t visited;
} Descent;

static void add_detour(DetourList *list, int32_t id, int64_t characters) {
    list->items = memory_grow(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    list->items[list->count++] = (Detour){id, (int32_t)MIN(characters, INT32_MAX)};
}

static bool can_expand(Walk *walk, Expression state) {
    const Expressions *all = walk->all;
    if (all->terms[state].edge_count == EXPRESSION_UNEXPANDED && all->work > walk->work_limit) {
        walk->was_cut_short = true;
        return false;
    }
    return true;
}

// The state that every match of `character` leads to, or UNLIKE.
static Expression follow_alike(Walk *walk, Expression state, Expression character) {
    Expressions *all = walk->all;
    if (character == EXPRESSION_EMPTY || state == EXPRESSION_NOTHING) {
        return state;
    }
    if (!can_expand(walk, state)) {
        return UNLIKE;
    }
    Expression found = UNLIKE;
    EdgeRange edges = edges_of(all, state);
    for (EdgeRange wanted = edges_of(all, character); wanted.first < wanted.end; wanted.first++) {
        for (Edge bytes = all->edges.items[wanted.first]; bytes.low <= bytes.high;) {
            Edge run = edges_next_run(all, &edges, bytes.low, bytes.high);
            Expression end = follow_alike(walk, run.target, bytes.target);
            if (end == UNLIKE || (found != UNLIKE && end != found)) {
                return UNLIKE;
            }
            found = end;
            bytes.low = run.high + 1;
        }
    }
    return found;
}

// Those among `kinds` that lead from `state` to `next`.
static uint8_t kinds_leading_to(Walk *walk, Expression state, Expression next, uint8_t kinds) {
    for (CharacterKind kind = 0; kind < KIND_OTHER; kind++) {
        if (kinds & 1 << kind && follow_alike(walk, state, walk->kinds[kind]) != next) {
            kinds &= ~(1 << kind);
        }
    }
    return kinds;
}

// Finds the kinds that `start` treats as it does small letters, and for how long it goes on so.
static Bulk plan_bulk(Walk *walk, Expression start) {
    Bulk bulk = {.kinds = (1 << KIND_OTHER) - 1};
    for (Expression state = start; bulk.length < LEXICON_LONGEST_IN_BULK; bulk.length++) {
        Expression next = follow_alike(walk, state, walk->kinds[KIND_LOWER_CASE]);
        if (next == UNLIKE || (next == EXPRESSION_NOTHING && bulk.length == 0)) {
            break;
        }
        uint8_t kinds = kinds_leading_to(walk, state, next, bulk.kinds);
        if (bulk.length > 0 && kinds != bulk.kinds) {
            break;
        }
        bulk.kinds = kinds;
        bulk.is_exact = next == EXPRESSION_NOTHING;
        const Term *terms = walk->all->terms;
        int64_t detour = (int64_t)bulk.length + 1 + terms[next].shortest - terms[start].shortest;
        if (bulk.is_exact || detour > WALK_SMALL_DETOUR) {
            break;
        }
        state = next;
    }
    return bulk;
}

// `spent` is the characters so far, less those of the shortest match from the start.
static void descend(Descent *descent, int32_t parent, Expression state, int64_t spent) {
    Walk *walk = descent->walk;
    Expressions *all = walk->all;
    if (state == EXPRESSION_EMPTY) {
        add_detour(&walk->exits, parent, spent);
        return;
    }
    if (!can_expand(walk, state)) {
        return;
    }
    const TrieNode *nodes = walk->lexicon->nodes;
    const TrieNode *node = nodes + nodes[parent].first_child;
    const TrieNode *end = node + nodes[parent].child_count;
    uint8_t other_kinds = ~descent->bulk.kinds;
    int32_t longest_settled = descent->bulk.is_exact ? UINT8_MAX : descent->bulk.length;
    descent->visited += end - node;
    spent += all->terms[state].begins_character;
    for (EdgeRange edges = edges_of(all, state); edges.first < edges.end && node < end;
         edges.first++) {
        Edge edge = all->edges.items[edges.first];
        for (; node < end && node->byte <= edge.high; node++) {
            if (node->byte < edge.low ||
                (!(node->kinds & other_kinds) && node->longest <= longest_settled)) {
                continue;
            }
            if (node->token >= 0) {
                lexicon_allow(walk->mask, node->token);
                int64_t detour = spent + all->terms[edge.target].shortest;
                if (detour > WALK_SMALL_DETOUR) {
                    add_detour(&walk->costly, node->token, detour);
                }
            }
            if (node->child_count > 0) {
                descend(descent, (int32_t)(node - nodes), edge.target, spent);
            }
        }
    }
}

void walk_from_root(Walk *walk, Expression start) {
    walk->exits.count = walk->costly.count = 0;
    walk->was_cut_short = false;
    edges_of(walk->all, start); // Whatever the limit.
    Descent descent = {.walk = walk, .bulk = plan_bulk(walk, start)};
    lexicon_take_in_bulk(walk->lexicon, descent.bulk.kinds, descent.bulk.length, walk->mask);
    descend(&descent, 0, start, -walk->all->terms[start].shortest);
    walk->was_long = descent.bulk.length > 0 || descent.visited > LONG_WALK;
}

void walk_from_node(Walk *walk, int32_t node, Expression start) {
    descend(&(Descent){.walk = walk}, node, start, 0);
}
