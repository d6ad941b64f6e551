#include "engine/text/grammar/edges.h"

#include <stdlib.h>

#include "config/base/numbers.h"

// A branch is an edge that may still overlap others. Those of the expressions that are being
// expanded are stacked in Expressions.branches.
static void add_branch(Expressions *all, Edge edge, Expression tail) {
    edge.target = expression_then(all, edge.target, tail);
    if (edge.target != EXPRESSION_NOTHING) {
        edge_list_append(&all->branches, edge);
    }
}

static void add_digit_branches(Expressions *all, const Term *term) {
    int32_t places = term->extra / 2;
    bool is_past_point = term->extra % 2;
    if (is_past_point && places == 0) {
        Expression same = expression_intern(all, term->kind, term->left, term->right, term->extra);
        add_branch(all, (Edge){'0', '0', same}, EXPRESSION_EMPTY);
        return;
    }
    if (!is_past_point) {
        Expression next =
            expression_intern(all, term->kind, term->left, term->right, term->extra + 1);
        add_branch(all, (Edge){'.', '.', next}, EXPRESSION_EMPTY);
    }
    for (int32_t digit = 0; digit < 10; digit++) {
        int32_t remainder = (int32_t)(((int64_t)term->right * 10 + digit) % term->left);
        Expression next = expression_intern(all, term->kind, term->left, remainder,
                                            term->extra - 2 * is_past_point);
        add_branch(all, (Edge){'0' + digit, '0' + digit, next}, EXPRESSION_EMPTY);
    }
}

static void add_wrapped_branches(Expressions *all, const Term *term) {
    for (EdgeRange edges = edges_of(all, term->left); edges.first < edges.end; edges.first++) {
        Edge edge = all->edges.items[edges.first];
        int32_t room = term->right - term->begins_character;
        if (term->kind == TERM_UNIT) {
            edge.target = expression_unit(all, edge.target);
        } else {
            edge.target =
                room >= 0 ? expression_within(all, edge.target, room) : EXPRESSION_NOTHING;
        }
        add_branch(all, edge, EXPRESSION_EMPTY);
    }
}

// Adds the ways in which `head` can take a symbol, each followed by `tail`. A sequence is turned so
// that its tail is shared, as a parser's stack would be. A choice is not multiplied out, since
// choices within choices would then grow exponentially.
static void add_branches(Expressions *all, Expression head, Expression tail) {
    Term term = all->terms[head];
    for (; term.kind == TERM_SEQUENCE; term = all->terms[head = term.right]) {
        add_branches(all, term.left, expression_then(all, term.right, tail));
        if (!all->terms[term.left].matches_empty) {
            return;
        }
    }
    if (term.kind == TERM_SYMBOLS) {
        add_branch(all, (Edge){term.left, term.right, EXPRESSION_EMPTY}, tail);
    } else if (term.kind == TERM_REPEAT) {
        int32_t most = term.extra - (term.extra != EXPRESSION_UNBOUNDED);
        Expression again = expression_repeat(all, term.left, MAX(term.right - 1, 0), most);
        add_branches(all, term.left, expression_then(all, again, tail));
    } else {
        for (EdgeRange edges = edges_of(all, head); edges.first < edges.end; edges.first++) {
            add_branch(all, all->edges.items[edges.first], tail);
        }
    }
}

static int compare_branches(const void *left, const void *right) {
    return ((const Edge *)left)->low - ((const Edge *)right)->low;
}

static void add_edge(Expressions *all, size_t first_edge, Edge edge) {
    Edge *last = all->edges.count > first_edge ? &all->edges.items[all->edges.count - 1] : NULL;
    if (last != NULL && last->high + 1 == edge.low && last->target == edge.target) {
        last->high = edge.high;
    } else {
        edge_list_append(&all->edges, edge);
    }
}

// Sweeps up the symbols. Where branches overlap, the edge leads to the choice of their targets.
static void merge_branches(Expressions *all, Edge *branches, size_t count) {
    qsort(branches, count, sizeof *branches, compare_branches);
    size_t first_edge = all->edges.count;
    size_t open = 0; // Those that hold `low` are kept in front.
    int32_t low = 0;
    for (size_t next = 0; next < count || open > 0;) {
        low = open > 0 ? low : branches[next].low;
        while (next < count && branches[next].low == low) {
            branches[open++] = branches[next++];
        }
        int32_t high = next < count ? branches[next].low - 1 : INT32_MAX;
        all->targets.count = 0;
        for (size_t i = 0; i < open; i++) {
            high = MIN(high, branches[i].high);
            expression_list_append(&all->targets, branches[i].target);
        }
        add_edge(all, first_edge,
                 (Edge){low, high, expression_choice(all, all->targets.items, open)});
        for (size_t i = open; i-- > 0;) {
            if (branches[i].high == high) {
                branches[i] = branches[--open];
            }
        }
        low = high + 1;
        all->work++;
    }
}

void edges_expand(Expressions *all, Expression expression) {
    size_t base = all->branches.count;
    Term term = all->terms[expression];
    if (term.kind == TERM_WITHIN || term.kind == TERM_UNIT) {
        add_wrapped_branches(all, &term);
    } else if (term.kind == TERM_MULTIPLE) {
        add_digit_branches(all, &term);
    } else {
        Expression rest = expression;
        for (; all->terms[rest].kind == TERM_CHOICE; rest = all->terms[rest].right) {
            add_branches(all, all->terms[rest].left, EXPRESSION_EMPTY);
        }
        add_branches(all, rest, EXPRESSION_EMPTY);
    }
    size_t first_edge = all->edges.count;
    if (all->branches.count > base) {
        merge_branches(all, all->branches.items + base, all->branches.count - base);
    }
    all->branches.count = base;
    all->terms[expression].first_edge = (int32_t)first_edge;
    all->terms[expression].edge_count = (int32_t)(all->edges.count - first_edge);
}

Edge edges_next_run(const Expressions *all, EdgeRange *edges, int32_t low, int32_t high) {
    while (edges->first < edges->end && all->edges.items[edges->first].high < low) {
        edges->first++;
    }
    if (edges->first == edges->end) {
        return (Edge){low, high, EXPRESSION_NOTHING};
    }
    Edge edge = all->edges.items[edges->first];
    return edge.low > low ? (Edge){low, MIN(high, edge.low - 1), EXPRESSION_NOTHING}
                          : (Edge){low, MIN(high, edge.high), edge.target};
}

Expression edges_follow(Expressions *all, Expression expression, int32_t symbol) {
    EdgeRange edges = edges_of(all, expression);
    return edges_next_run(all, &edges, symbol, symbol).target;
}

Expression edges_follow_text(Expressions *all, Expression expression, Slice text) {
    for (size_t i = 0; i < text.length; i++) {
        expression = edges_follow(all, expression, (uint8_t)text.data[i]);
    }
    return expression;
}
