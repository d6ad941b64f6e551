#include "engine/text/grammar/traversal.h"

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/edges.h"
#include "engine/text/grammar/limits.h"

enum {
    LONG_TRAVERSAL = 2000, // Nodes.
    NODES_A_UNIT = 4,      // Of work.
    UNLIKE = -1,
};

static void add_detour(DetourList *list, int32_t id, int64_t characters) {
    ARRAY_APPEND(list, (Detour){id, (int32_t)MIN(characters, INT32_MAX)});
}

bool traversal_can_expand(Traversal *traversal, Expression state) {
    Expressions *all = traversal->all;
    if (all->terms[state].edge_count != EXPRESSION_UNEXPANDED) {
        return true;
    }
    if (all->work > traversal->work_limit) {
        traversal->was_cut_short = true;
        return false;
    }
    int64_t before = all->work;
    edges_expand(all, state);
    traversal->is_hopeless |= all->work - before > GRAMMAR_MAX_STATE_WORK;
    return true;
}

// The state that every match of `character` leads to, or UNLIKE.
static Expression follow_alike(Traversal *traversal, Expression state, Expression character) {
    Expressions *all = traversal->all;
    if (character == EXPRESSION_EMPTY || state == EXPRESSION_NOTHING) {
        return state;
    }
    if (!traversal_can_expand(traversal, state)) {
        return UNLIKE;
    }
    Expression found = UNLIKE;
    EdgeRange edges = edges_of(all, state);
    for (EdgeRange wanted = edges_of(all, character); wanted.first < wanted.end; wanted.first++) {
        for (Edge bytes = all->edges.items[wanted.first]; bytes.low <= bytes.high;) {
            Edge run = edges_next_run(all, &edges, bytes.low, bytes.high);
            Expression end = follow_alike(traversal, run.target, bytes.target);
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
static uint8_t kinds_leading_to(Traversal *traversal, Expression state, Expression next,
                                uint8_t kinds) {
    for (CharacterKind kind = 0; kind < KIND_OTHER; kind++) {
        if (kinds & 1 << kind && follow_alike(traversal, state, traversal->kinds[kind]) != next) {
            kinds &= ~(1 << kind);
        }
    }
    return kinds;
}

// Finds the kinds that `start` treats as it does small letters, and for how long it goes on so.
static Bulk plan_bulk(Traversal *traversal, Expression start) {
    Bulk bulk = {.kinds = (1 << KIND_OTHER) - 1};
    for (Expression state = start; bulk.length < TOKEN_TRIE_LONGEST_IN_BULK; bulk.length++) {
        Expression next = follow_alike(traversal, state, traversal->kinds[KIND_LOWER_CASE]);
        if (next == UNLIKE || (next == EXPRESSION_NOTHING && bulk.length == 0)) {
            break;
        }
        uint8_t kinds = kinds_leading_to(traversal, state, next, bulk.kinds);
        if (bulk.length > 0 && kinds != bulk.kinds) {
            break;
        }
        bulk.kinds = kinds;
        bulk.is_exact = next == EXPRESSION_NOTHING;
        const Term *terms = traversal->all->terms;
        int64_t detour = (int64_t)bulk.length + 1 + terms[next].shortest - terms[start].shortest;
        if (bulk.is_exact || detour > TRAVERSAL_SMALL_DETOUR) {
            break;
        }
        state = next;
    }
    return bulk;
}

static void descend(Traversal *traversal, int32_t parent, Expression state, int64_t spent) {
    Expressions *all = traversal->all;
    if (state == EXPRESSION_EMPTY) {
        add_detour(&traversal->exits, parent, spent);
        return;
    }
    if (all->work > traversal->work_limit || !traversal_can_expand(traversal, state)) {
        ARRAY_APPEND(&traversal->put_off, (Descent){parent, state, spent});
        return;
    }
    const TrieNode *nodes = traversal->trie->nodes;
    const TrieNode *node = nodes + nodes[parent].first_child;
    const TrieNode *end = node + nodes[parent].child_count;
    uint8_t other_kinds = ~traversal->bulk.kinds;
    int32_t longest_settled = traversal->bulk.is_exact ? UINT8_MAX : traversal->bulk.length;
    traversal->visited += end - node;
    all->work += 1 + (end - node) / NODES_A_UNIT;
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
                token_trie_allow(traversal->mask, node->token);
                int64_t detour = spent + all->terms[edge.target].shortest;
                if (detour > TRAVERSAL_SMALL_DETOUR) {
                    add_detour(&traversal->costly, node->token, detour);
                }
            }
            if (node->child_count > 0) {
                descend(traversal, (int32_t)(node - nodes), edge.target, spent);
            }
        }
    }
}

bool traversal_from_root(Traversal *traversal, Expression start) {
    traversal->was_cut_short = false;
    traversal->bulk = plan_bulk(traversal, start);
    if (traversal->was_cut_short) {
        return false; // The states that it has made are kept, so the next try gets further.
    }
    token_trie_take_in_bulk(traversal->trie, traversal->bulk.kinds, traversal->bulk.length,
                            traversal->mask);
    descend(traversal, 0, start, -traversal->all->terms[start].shortest);
    return true;
}

void traversal_from_node(Traversal *traversal, int32_t node, Expression start) {
    traversal->bulk = (Bulk){0};
    descend(traversal, node, start, 0);
}

bool traversal_resume(Traversal *traversal) {
    while (traversal->put_off.count > 0 && traversal->all->work <= traversal->work_limit) {
        Descent descent = traversal->put_off.items[--traversal->put_off.count];
        descend(traversal, descent.node, descent.state, descent.spent);
    }
    return traversal->put_off.count == 0;
}

bool traversal_was_long(const Traversal *traversal) {
    return traversal->bulk.length > 0 || traversal->visited > LONG_TRAVERSAL;
}
