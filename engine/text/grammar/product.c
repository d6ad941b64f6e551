#include "engine/text/grammar/product.h"

#include <stdlib.h>

#include "engine/text/grammar/edges.h"
#include "engine/text/grammar/limits.h"

typedef struct {
    Expressions *all;
    bool subtracts;
    ExpressionList states; // Those that no earlier product made, in the order they were found.
} ProductAutomaton;

static Expression find_state(ProductAutomaton *product, Expression left, Expression right) {
    Expressions *all = product->all;
    if (left == EXPRESSION_NOTHING ||
        (product->subtracts ? left == right : right == EXPRESSION_NOTHING)) {
        return EXPRESSION_NOTHING;
    }
    size_t known = all->term_count;
    Expression state = expression_intern(all, TERM_PRODUCT, left, right, product->subtracts);
    if (all->term_count > known) {
        Term *term = &all->terms[state];
        term->shortest = term->matches_empty ? 0 : EXPRESSION_UNBOUNDED;
        term->edge_count = 0;
        expression_list_append(&product->states, state);
    }
    return state;
}

static void expand_state(ProductAutomaton *product, Expression state) {
    Expressions *all = product->all;
    EdgePairs pairs = edges_pair(all, all->terms[state].left, all->terms[state].right);
    size_t first_edge = all->edges.count;
    while (edges_next_pair(all, &pairs)) {
        Edge edge = pairs.edge;
        edge.target = find_state(product, edge.target, pairs.other);
        ARRAY_APPEND(&all->edges, edge);
    }
    all->terms[state].first_edge = (int32_t)first_edge;
    all->terms[state].edge_count = (int32_t)(all->edges.count - first_edge);
}

// One round of Bellman and Ford's search. Most edges lead to later states, so few are needed.
static bool shorten(const ProductAutomaton *product) {
    Expressions *all = product->all;
    bool has_changed = false;
    for (size_t i = product->states.count; i-- > 0;) {
        Term *term = &all->terms[product->states.items[i]];
        for (int32_t j = 0; j < term->edge_count; j++) {
            Expression target = all->edges.items[term->first_edge + j].target;
            int64_t length = (int64_t)all->terms[target].shortest + term->begins_character;
            if (length < term->shortest) {
                term->shortest = (int32_t)length;
                has_changed = true;
            }
        }
    }
    all->work += (int64_t)product->states.count;
    return has_changed;
}

static bool is_dead(const Expressions *all, Expression state) {
    return all->terms[state].shortest == EXPRESSION_UNBOUNDED;
}

static void drop_dead_ends(Expressions *all, Term *term) {
    int32_t kept = 0;
    for (int32_t i = 0; i < term->edge_count; i++) {
        Edge edge = all->edges.items[term->first_edge + i];
        if (!is_dead(all, edge.target)) {
            all->edges.items[term->first_edge + kept++] = edge;
        }
    }
    term->edge_count = kept;
}

static Expression build(Expressions *all, Expression left, Expression right, bool subtracts) {
    ProductAutomaton product = {.all = all, .subtracts = subtracts};
    Expression start = find_state(&product, left, right);
    for (size_t i = 0; i < product.states.count && all->work <= GRAMMAR_MAX_WORK; i++) {
        expand_state(&product, product.states.items[i]);
    }
    while (all->work <= GRAMMAR_MAX_WORK && shorten(&product)) {
    }
    for (size_t i = 0; i < product.states.count; i++) {
        drop_dead_ends(all, &all->terms[product.states.items[i]]);
    }
    free(product.states.items);
    return is_dead(all, start) ? EXPRESSION_NOTHING : start;
}

Expression product_and(Expressions *all, Expression one, Expression other) {
    return build(all, one, other, false);
}

Expression product_minus(Expressions *all, Expression kept, Expression removed) {
    return build(all, kept, removed, true);
}

Status product_check_work(const Expressions *all, Error *error) {
    if (all->work > GRAMMAR_MAX_WORK) {
        return error_set(error, STATUS_INVALID, "is too complex: it takes over %d steps to compile",
                         GRAMMAR_MAX_WORK);
    }
    return STATUS_OK;
}
