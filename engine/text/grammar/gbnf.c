// Each rule becomes a nonterminal. Rules may refer to each other in chains of any length, so
// nothing here recurses.
#include "engine/text/grammar/gbnf.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "engine/text/grammar/edges.h"
#include "engine/text/grammar/product.h"

// What each node can match.

typedef enum {
    GOAL_ANYTHING,
    GOAL_EMPTY,
    GOAL_TEXT, // That is not empty.
} Goal;

typedef struct {
    int32_t *missing;    // For each node, how many more of its parts must reach the goal.
    ExpressionList news; // Nodes that have reached it, and whose users have not yet been told.
} GbnfSearch;

static int32_t count_needs(const GbnfTree *tree, const GbnfNode *node, Goal goal) {
    int32_t count = 0;
    if (node->kind == GBNF_TERMINAL) {
        return goal == GOAL_ANYTHING ? node->terminal == EXPRESSION_NOTHING
               : goal == GOAL_EMPTY  ? node->terminal != EXPRESSION_EMPTY
                                     : node->terminal <= EXPRESSION_EMPTY;
    }
    if (node->kind == GBNF_REPEAT) {
        return goal == GOAL_TEXT ? 1 + (node->most == 0) : node->least > 0;
    }
    if (node->kind != GBNF_SEQUENCE || goal == GOAL_TEXT) {
        return 1;
    }
    for (int32_t i = node->last_child; i != GBNF_NONE; i = tree->nodes[i].earlier_sibling) {
        count++;
    }
    return count;
}

static void tell(GbnfSearch *search, int32_t node) {
    if (search->missing[node] > 0 && --search->missing[node] == 0) {
        expression_list_append(&search->news, node);
    }
}

// Returns, for each node, 0 if it reaches the goal. None does for which `barred`, if given, is not
// 0.
static int32_t *find_missing(const GbnfTree *tree, Goal goal, const int32_t *barred) {
    GbnfSearch search = {.missing = memory_allocate(tree->node_count, sizeof *search.missing)};
    for (int32_t i = 0; i < (int32_t)tree->node_count; i++) {
        bool is_barred = barred != NULL && barred[i] != 0;
        search.missing[i] = is_barred ? INT32_MAX : count_needs(tree, &tree->nodes[i], goal) + 1;
        tell(&search, i);
    }
    while (search.news.count > 0) {
        int32_t node = search.news.items[--search.news.count];
        const GbnfRule *rule = &tree->rules[tree->nodes[node].rule];
        if (tree->nodes[node].parent != GBNF_NONE) {
            tell(&search, tree->nodes[node].parent);
        }
        for (int32_t i = rule->last_reference; node == rule->body && i != GBNF_NONE;
             i = tree->nodes[i].earlier_reference) {
            tell(&search, i);
        }
    }
    free(search.news.items);
    return search.missing;
}

// A rule that can never finish gets EXPRESSION_NOTHING, so that no reply is led into it. One that
// adds no text gets EXPRESSION_EMPTY, so that a reply is seen to have ended.
static Expression *declare_rules(Expressions *all, const GbnfTree *tree) {
    AUTO_FREE int32_t *for_anything = find_missing(tree, GOAL_ANYTHING, NULL);
    AUTO_FREE int32_t *for_empty = find_missing(tree, GOAL_EMPTY, NULL);
    AUTO_FREE int32_t *for_text = find_missing(tree, GOAL_TEXT, for_anything);
    Expression *rules = memory_allocate(tree->rule_count, sizeof *rules);
    for (size_t i = 0; i < tree->rule_count; i++) {
        int32_t body = tree->rules[i].body;
        bool matches_empty = for_empty[body] == 0;
        rules[i] = for_text[body] == 0 ? expression_nonterminal(all, matches_empty)
                   : matches_empty     ? EXPRESSION_EMPTY
                                       : EXPRESSION_NOTHING;
    }
    return rules;
}

// From nodes to expressions.

typedef struct {
    Expressions *all;
    const GbnfTree *tree;
    Expression *rules;
    Expression *nodes; // As far as they are built.
} Builder;

static Expression build_list(const Builder *builder, const GbnfNode *node) {
    AUTO_FREE ExpressionList parts = {0};
    for (int32_t i = node->last_child; i != GBNF_NONE;
         i = builder->tree->nodes[i].earlier_sibling) {
        expression_list_append(&parts, builder->nodes[i]);
    }
    if (node->kind == GBNF_CHOICE) {
        return expression_choice(builder->all, parts.items, parts.count);
    }
    Expression list = EXPRESSION_EMPTY;
    for (size_t i = 0; i < parts.count; i++) {
        list = expression_then(builder->all, parts.items[i], list);
    }
    return list;
}

static Expression build_node(const Builder *builder, const GbnfNode *node) {
    switch (node->kind) {
    case GBNF_TERMINAL:
        return node->terminal;
    case GBNF_REFERENCE:
        return builder->rules[node->target];
    case GBNF_REPEAT:
        return expression_repeat(builder->all, builder->nodes[node->last_child], node->least,
                                 node->most);
    default:
        return build_list(builder, node);
    }
}

// `sum ::= sum "+" term | term` is defined as `term ("+" term)*`.
static void define_rule(Expressions *all, Expression rule, Expression body) {
    AUTO_FREE ExpressionList starts = {0};
    AUTO_FREE ExpressionList loops = {0};
    while (body != EXPRESSION_NOTHING) {
        const Term *choice = &all->terms[body];
        Expression member = choice->kind == TERM_CHOICE ? choice->left : body;
        body = choice->kind == TERM_CHOICE ? choice->right : EXPRESSION_NOTHING;
        if (all->terms[member].kind == TERM_SEQUENCE && all->terms[member].left == rule) {
            expression_list_append(&loops, all->terms[member].right);
        } else if (member != rule) {
            expression_list_append(&starts, member);
        }
    }
    Expression start = expression_choice(all, starts.items, starts.count);
    Expression loop = expression_choice(all, loops.items, loops.count);
    expression_define(all, rule, expression_then(all, start, expression_any_number(all, loop)));
}

static Status define_rules(const Builder *builder, Error *error) {
    const GbnfTree *tree = builder->tree;
    for (int32_t i = 0; i < (int32_t)tree->node_count; i++) {
        int32_t rule = tree->nodes[i].rule;
        builder->nodes[i] = build_node(builder, &tree->nodes[i]);
        if (i == tree->rules[rule].body && builder->rules[rule] > EXPRESSION_EMPTY) {
            define_rule(builder->all, builder->rules[rule], builder->nodes[i]);
        }
        TRY(product_check_work(builder->all, error));
    }
    return STATUS_OK;
}

// Left recursion of any other form.

// How far a search has got with a term. Between the first and the last, it is on the search's path.
typedef enum {
    VISIT_NONE,
    VISIT_LEFT_PART,
    VISIT_RIGHT_PART,
    VISIT_DONE,
} Visit;

// That part of a term, if the term may begin with it, or else EXPRESSION_NOTHING.
static Expression first_part(const Expressions *all, const Term *term, Visit part) {
    bool is_left = part == VISIT_LEFT_PART;
    switch (term->kind) {
    case TERM_NONTERMINAL:
        return is_left ? all->definitions.items[term->left] : EXPRESSION_NOTHING;
    case TERM_REPEAT:
        return is_left ? term->left : EXPRESSION_NOTHING;
    case TERM_SEQUENCE:
        return is_left                                ? term->left
               : all->terms[term->left].matches_empty ? term->right
                                                      : EXPRESSION_NOTHING;
    case TERM_CHOICE:
        return is_left ? term->left : term->right;
    default:
        return EXPRESSION_NOTHING;
    }
}

// Searches in depth for a nonterminal that may begin with itself. EXPRESSION_NOTHING if none does.
static Expression find_cycle(const Expressions *all, Expression start, Visit *visits,
                             ExpressionList *path) {
    if (visits[start] == VISIT_NONE) {
        expression_list_append(path, start);
    }
    while (path->count > 0) {
        Expression last = path->items[path->count - 1];
        if (++visits[last] == VISIT_DONE) {
            path->count--;
            continue;
        }
        Expression part = first_part(all, &all->terms[last], visits[last]);
        if (visits[part] == VISIT_NONE) {
            expression_list_append(path, part);
        } else if (visits[part] != VISIT_DONE) {
            while (all->terms[last].kind != TERM_NONTERMINAL) {
                last = path->items[--path->count];
            }
            return last;
        }
    }
    return EXPRESSION_NOTHING;
}

static Status refuse_left_recursion(const Builder *builder, Error *error) {
    const GbnfTree *tree = builder->tree;
    AUTO_FREE Visit *visits = memory_allocate(builder->all->term_count, sizeof *visits);
    visits[EXPRESSION_NOTHING] = VISIT_DONE;
    AUTO_FREE ExpressionList path = {0};
    Expression found = EXPRESSION_NOTHING;
    for (size_t i = 0; i < tree->rule_count && found == EXPRESSION_NOTHING; i++) {
        found = find_cycle(builder->all, builder->rules[i], visits, &path);
    }
    for (int32_t i = 0; found != EXPRESSION_NOTHING; i++) {
        if (builder->rules[i] == found) {
            return gbnf_refuse_rule(tree, i,
                                    "left recursion is supported only where a rule's own "
                                    "alternative begins with its name",
                                    error);
        }
    }
    return STATUS_OK;
}

Status gbnf_compile(Expressions *all, const TokenTrie *trie, Slice text, Expression *expression,
                    Error *error) {
    AUTO(gbnf_tree_free) GbnfTree tree = {0};
    TRY(gbnf_parse(all, trie, text, &tree, error));
    AUTO_FREE Expression *rules = declare_rules(all, &tree);
    *expression = rules[tree.root];
    if (*expression == EXPRESSION_NOTHING) {
        return gbnf_refuse_rule(&tree, tree.root,
                                "it can never finish, or not in text that this model can write",
                                error);
    }
    AUTO_FREE Expression *nodes = memory_allocate(tree.node_count, sizeof *nodes);
    Builder builder = {all, &tree, rules, nodes};
    TRY(define_rules(&builder, error));
    TRY(refuse_left_recursion(&builder, error));
    edges_of(all, *expression); // Here, where the work has a limit.
    return STATUS_OK;
}
