#include "engine/text/grammar/edges.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/sets.h"

enum {
    MOST_SHARED_UNITS = 8,
    LONGEST_SEARCH = 4096, // Symbols, which bounds the stack.
    LONGEST_LIST = 64,     // That is pruned, since each member is compared with every other.
    MOST_COMPARED = 32,    // Terms, for one pair.
};

// To expand an expression is first to expand those that it begins with. Under nonterminals these
// nest as deep as a reply does, so what is left to do is kept in Expressions.tasks and not on the
// C stack. A task adds the branches of its head, each followed by its tail. One whose tail is
// EXPRESSION_NOTHING turns the branches that were added into its head's edges.
typedef struct {
    size_t first_branch; // Of the innermost expression that is being expanded.
    int64_t work_limit;
} Expansion;

// A branch is an edge that may still overlap others. Those of the expressions that are being
// expanded are stacked in Expressions.branches.
static void add_branch(Expressions *all, Edge edge, Expression tail) {
    all->work += tail == EXPRESSION_EMPTY; // Any other is counted as it is joined on.
    edge.target = expression_then(all, edge.target, tail);
    if (edge.target != EXPRESSION_NOTHING) {
        ARRAY_APPEND(&all->branches, edge);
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

// Whether `kept` can take a symbol that `removed` cannot.
static bool can_diverge(Expressions *all, Expression kept, Expression removed) {
    EdgePairs pairs = edges_pair(all, kept, removed);
    while (edges_next_pair(all, &pairs)) {
        if (pairs.other == EXPRESSION_NOTHING) {
            return true;
        }
    }
    return false;
}

// Searches for a match, and marks a term that has none. The search cannot see past a TERM_SET,
// which has many values and is taken to have a way out.
static Expression except(Expressions *all, Expression kept, Expression removed, int32_t depth) {
    if (kept == EXPRESSION_NOTHING || removed == EXPRESSION_NOTHING) {
        return kept;
    }
    if (all->terms[removed].matches_empty || depth > LONGEST_SEARCH) {
        return EXPRESSION_NOTHING;
    }
    size_t known = all->term_count;
    Expression state = expression_intern(all, TERM_EXCEPT, kept, removed, 0);
    bool is_settled = all->term_count == known || all->terms[kept].matches_empty ||
                      all->terms[kept].awaits_member;
    if (is_settled || can_diverge(all, kept, removed)) {
        return all->terms[state].shortest < EXPRESSION_UNBOUNDED ? state : EXPRESSION_NOTHING;
    }
    for (EdgePairs pairs = edges_pair(all, kept, removed); edges_next_pair(all, &pairs);) {
        if (except(all, pairs.edge.target, pairs.other, depth + 1) != EXPRESSION_NOTHING) {
            return state;
        }
    }
    all->terms[state].shortest = EXPRESSION_UNBOUNDED;
    return EXPRESSION_NOTHING;
}

Expression edges_except(Expressions *all, Expression kept, Expression removed) {
    return except(all, kept, removed, 0);
}

static void add_excepted_branches(Expressions *all, const Term *term) {
    EdgePairs pairs = edges_pair(all, term->left, term->right);
    while (edges_next_pair(all, &pairs)) {
        Edge edge = pairs.edge;
        edge.target = edges_except(all, edge.target, pairs.other);
        add_branch(all, edge, EXPRESSION_EMPTY);
    }
}

static void begin_expansion(Expressions *all, Expansion *expansion, Expression expression) {
    ARRAY_APPEND(&all->tasks, (EdgeTask){expression, EXPRESSION_NOTHING, expansion->first_branch});
    expansion->first_branch = all->branches.count;
    all->visit++;
    Term term = all->terms[expression];
    if (term.kind == TERM_WITHIN || term.kind == TERM_UNIT) {
        add_wrapped_branches(all, &term);
    } else if (term.kind == TERM_MULTIPLE) {
        add_digit_branches(all, &term);
    } else if (term.kind == TERM_EXCEPT) {
        add_excepted_branches(all, &term);
    } else if (term.kind == TERM_SET) {
        ARRAY_APPEND(&all->tasks, (EdgeTask){.head = term.right, .tail = EXPRESSION_EMPTY});
    } else if (term.kind == TERM_UNORDERED) {
        Expression members = unordered_expand(all, &term);
        ARRAY_APPEND(&all->tasks, (EdgeTask){.head = members, .tail = EXPRESSION_EMPTY});
        all->visit++;
    } else {
        Expression rest =
            term.kind == TERM_NONTERMINAL ? all->definitions.items[term.left] : expression;
        for (; all->terms[rest].kind == TERM_CHOICE; rest = all->terms[rest].right) {
            ARRAY_APPEND(&all->tasks,
                         (EdgeTask){.head = all->terms[rest].left, .tail = EXPRESSION_EMPTY});
        }
        ARRAY_APPEND(&all->tasks, (EdgeTask){.head = rest, .tail = EXPRESSION_EMPTY});
    }
}

// Adds the ways in which `head` can take a symbol, each followed by `tail`. A sequence is turned so
// that its tail is shared, as a parser's stack would be. A choice is not multiplied out, since
// choices within choices would then grow exponentially.
static void add_branches(Expressions *all, Expansion *expansion, Expression head, Expression tail) {
    Term term = all->terms[head];
    // In `a? a? a?` and its like, the members of a choice lead on to each other.
    if (tail == EXPRESSION_EMPTY) {
        if (term.visit == all->visit) {
            return;
        }
        all->terms[head].visit = all->visit;
    }
    for (; term.kind == TERM_SEQUENCE || term.kind == TERM_REPEAT; term = all->terms[head]) {
        Expression rest = term.right;
        if (term.kind == TERM_REPEAT) {
            int32_t most = term.extra - (term.extra != EXPRESSION_UNBOUNDED);
            rest = expression_repeat(all, term.left, MAX(term.right - 1, 0), most);
        } else if (all->terms[term.left].matches_empty) {
            ARRAY_APPEND(&all->tasks, (EdgeTask){.head = rest, .tail = tail});
        }
        head = term.left;
        tail = expression_then(all, rest, tail);
    }
    if (term.kind == TERM_SYMBOLS) {
        add_branch(all, (Edge){term.left, term.right, EXPRESSION_EMPTY}, tail);
    } else if (term.edge_count == EXPRESSION_UNEXPANDED) {
        ARRAY_APPEND(&all->tasks, (EdgeTask){.head = head, .tail = tail});
        begin_expansion(all, expansion, head);
    } else {
        for (int32_t i = 0; i < term.edge_count; i++) {
            add_branch(all, all->edges.items[term.first_edge + i], tail);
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
        ARRAY_APPEND(&all->edges, edge);
    }
}

// Joins the targets that begin with the same unit, so that branches which are all inside one kind
// of string are followed through it once.
static void share_units(Expressions *all, ExpressionList *targets) {
    Expression units[MOST_SHARED_UNITS];
    Expression tails[MOST_SHARED_UNITS] = {0};
    size_t unit_count = 0;
    size_t kept = 0;
    for (size_t i = 0; i < targets->count; i++) {
        Expression tail = EXPRESSION_NOTHING;
        Expression unit = targets->count > 1 ? expression_first_unit(all, targets->items[i], &tail)
                                             : EXPRESSION_NOTHING;
        size_t place = 0;
        while (place < unit_count && units[place] != unit) {
            place++;
        }
        if (unit == EXPRESSION_NOTHING || place == MOST_SHARED_UNITS) {
            targets->items[kept++] = targets->items[i];
        } else {
            unit_count = MAX(unit_count, place + 1);
            units[place] = unit;
            tails[place] = expression_or(all, tail, tails[place]);
        }
    }
    for (targets->count = kept; unit_count-- > 0;) {
        expression_list_append(targets, expression_then(all, units[unit_count], tails[unit_count]));
    }
}

// Keeps an ambiguous grammar's states small. Under `([a-z]{1,9} " "?){1,50}`, each way to cut the
// text so far into words leaves other counts, but the few that leave the most allow all that the
// rest do.
static bool subsumes(const Term *terms, Expression wide, Expression narrow, int32_t *budget) {
    const Term *one = &terms[wide];
    const Term *other = &terms[narrow];
    if (wide == narrow || one->kind != other->kind || --*budget < 0) {
        return wide == narrow;
    }
    if (one->kind == TERM_SEQUENCE) {
        return subsumes(terms, one->left, other->left, budget) &&
               subsumes(terms, one->right, other->right, budget);
    }
    return one->kind == TERM_REPEAT && one->left == other->left && one->right <= other->right &&
           one->extra >= other->extra;
}

// Removes from a short list the expressions that match nothing that another does not, where their
// counts alone show it. Only a grammar with nonterminals is looked at: the others have few such.
static void prune_subsumed(Expressions *all, ExpressionList *list) {
    if (all->definitions.count == 0 || list->count > LONGEST_LIST) {
        return;
    }
    all->work += (int64_t)(list->count * list->count / 8); // A comparison is far less than a step.
    for (size_t i = list->count; i-- > 0;) {
        for (size_t j = 0; j < list->count; j++) {
            int32_t budget = MOST_COMPARED;
            if (j != i && subsumes(all->terms, list->items[j], list->items[i], &budget)) {
                list->items[i] = list->items[--list->count];
                break;
            }
        }
    }
}

// Sweeps up the symbols. Where branches overlap, the edge leads to the choice of their targets.
static void merge_branches(Expressions *all, Edge *branches, size_t count, int64_t work_limit) {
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
        share_units(all, &all->targets);
        prune_subsumed(all, &all->targets);
        Expression target = expression_choice(all, all->targets.items, all->targets.count);
        add_edge(all, first_edge, (Edge){low, high, target});
        for (size_t i = open; i-- > 0;) {
            if (branches[i].high == high) {
                branches[i] = branches[--open];
            }
        }
        low = high + 1;
        if (++all->work > work_limit) {
            break;
        }
    }
}

static void end_expansion(Expressions *all, Expansion *expansion, EdgeTask task) {
    size_t base = expansion->first_branch;
    size_t first_edge = all->edges.count;
    if (all->branches.count > base) {
        merge_branches(all, all->branches.items + base, all->branches.count - base,
                       expansion->work_limit);
    }
    all->branches.count = base;
    all->terms[task.head].first_edge = (int32_t)first_edge;
    all->terms[task.head].edge_count = (int32_t)(all->edges.count - first_edge);
    expansion->first_branch = task.outer_branch;
    all->visit++;
}

void edges_expand(Expressions *all, Expression expression) {
    Expansion expansion = {.work_limit = all->work + all->most_expansion_work};
    size_t first_task = all->tasks.count;
    begin_expansion(all, &expansion, expression);
    while (all->tasks.count > first_task) {
        EdgeTask task = all->tasks.items[--all->tasks.count];
        if (task.tail == EXPRESSION_NOTHING) {
            end_expansion(all, &expansion, task);
        } else if (all->work <= expansion.work_limit ||
                   all->branches.count == expansion.first_branch) {
            add_branches(all, &expansion, task.head, task.tail);
        }
    }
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

EdgePairs edges_pair(Expressions *all, Expression one, Expression other) {
    EdgeRange ones = edges_of(all, one);
    return (EdgePairs){.ones = ones, .others = edges_of(all, other), .edge.high = -1};
}

bool edges_next_pair(const Expressions *all, EdgePairs *pairs) {
    if (pairs->ones.first == pairs->ones.end) {
        return false;
    }
    Edge edge = all->edges.items[pairs->ones.first];
    Edge run = edges_next_run(all, &pairs->others, MAX(edge.low, pairs->edge.high + 1), edge.high);
    pairs->ones.first += run.high == edge.high;
    pairs->edge = (Edge){run.low, run.high, edge.target};
    pairs->other = run.target;
    return true;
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

Expression edges_follow_token(Expressions *all, Expression expression, int32_t id, Slice text) {
    Expression whole = edges_follow(all, expression, EXPRESSION_FIRST_TOKEN + id);
    return text.length > 0 ? expression_or(all, edges_follow_text(all, expression, text), whole)
                           : whole;
}
