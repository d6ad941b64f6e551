#include "engine/text/grammar/expression.h"

#include <stdlib.h>

#include "config/base/numbers.h"
#include "engine/text/grammar/limits.h"

enum {
    FIRST_INDEX_SIZE = 1024,
    SHAPE_WORK = 20, // Enough that no index overflows a term.
};

void expression_list_append(ExpressionList *list, Expression expression) {
    ARRAY_APPEND(list, expression);
}

// The table.

// The place in the index that holds this term, or else the empty one where it belongs.
static Expression *find_place(const Expressions *all, const Term *term) {
    const uint64_t spread = 0x9E3779B97F4A7C15u;
    uint64_t hash = ((uint64_t)term->left << 32 | (uint32_t)term->right) * spread;
    hash = (hash ^ hash >> 32 ^ ((uint64_t)term->extra << 8 | term->kind)) * spread;
    for (size_t place = hash >> 32;; place++) {
        Expression *found = &all->index[place & (all->index_size - 1)];
        const Term *other = &all->terms[*found];
        if (*found == EXPRESSION_NOTHING ||
            (other->kind == term->kind && other->left == term->left &&
             other->right == term->right && other->extra == term->extra)) {
            return found;
        }
    }
}

static void build_index(Expressions *all) {
    for (all->index_size = FIRST_INDEX_SIZE; all->index_size < 3 * all->term_count;) {
        all->index_size *= 2;
    }
    free(all->index);
    all->index = memory_allocate(all->index_size, sizeof *all->index);
    for (size_t i = EXPRESSION_EMPTY + 1; i < all->term_count; i++) {
        *find_place(all, &all->terms[i]) = (Expression)i;
    }
}

void expressions_init(Expressions *all, const bool *usable_bytes) {
    *all = (Expressions){
        .usable_bytes = usable_bytes, .term_count = 2, .most_expansion_work = GRAMMAR_MAX_WORK};
    all->terms = memory_grow(NULL, &all->term_capacity, all->term_count, sizeof *all->terms);
    all->terms[EXPRESSION_NOTHING] = (Term){.shortest = EXPRESSION_UNBOUNDED};
    all->terms[EXPRESSION_EMPTY] = (Term){.matches_empty = true};
    build_index(all);
}

void expressions_free(Expressions *all) {
    free(all->terms);
    free(all->index);
    free(all->edges.items);
    free(all->definitions.items);
    free(all->sets.items);
    free(all->tasks.items);
    free(all->members.items);
    free(all->targets.items);
    free(all->branches.items);
}

size_t expressions_bytes(const Expressions *all) {
    return all->term_count * sizeof(Term) + all->index_size * sizeof(Expression) +
           all->edges.count * sizeof(Edge);
}

// How many of `left` and `right` are expressions.
static int part_count(TermKind kind) {
    switch (kind) {
    case TERM_SEQUENCE:
    case TERM_CHOICE:
    case TERM_EXCEPT:
    case TERM_SET:
    case TERM_UNORDERED:
        return 2;
    case TERM_REPEAT:
    case TERM_WITHIN:
    case TERM_UNIT:
        return 1;
    default:
        return 0;
    }
}

// A term is newer than its parts, so one pass down finds those in use, and one up moves them.
void expressions_collect(Expressions *all, size_t term_count, size_t edge_count,
                         ExpressionList *live) {
    AUTO_FREE Expression *moved = memory_allocate(all->term_count, sizeof *moved);
    for (size_t i = 0; i < live->count; i++) {
        moved[live->items[i]] = true;
    }
    for (size_t i = all->term_count; i-- > term_count;) {
        const Term *term = &all->terms[i];
        for (int part = 0; moved[i] && part < part_count(term->kind); part++) {
            moved[part == 0 ? term->left : term->right] = true;
        }
    }
    size_t kept = 0;
    for (size_t i = 0; i < all->term_count; i++) {
        if (i >= term_count && !moved[i]) {
            continue;
        }
        Term term = all->terms[i];
        term.left = part_count(term.kind) > 0 ? moved[term.left] : term.left;
        term.right = part_count(term.kind) > 1 ? moved[term.right] : term.right;
        if (i >= term_count || term.first_edge + term.edge_count > (int32_t)edge_count) {
            term.edge_count = EXPRESSION_UNEXPANDED;
        }
        term.visit = 0;
        moved[i] = (Expression)kept;
        all->terms[kept++] = term;
    }
    for (size_t i = 0; i < live->count; i++) {
        live->items[i] = moved[live->items[i]];
    }
    all->visit = 0;
    all->term_count = kept;
    all->edges.count = edge_count;
    build_index(all);
}

static bool is_multiple(const Term *term) {
    int64_t remainder = term->right;
    for (int32_t places = term->extra / 2; places > 0; places--) {
        remainder = remainder * 10 % term->left;
    }
    return remainder == 0;
}

// Works out what follows from a new term's parts.
static void describe(const Expressions *all, Term *term) {
    bool has_left = part_count(term->kind) > 0 || term->kind == TERM_PRODUCT;
    bool has_right = part_count(term->kind) > 1 || term->kind == TERM_PRODUCT;
    const Term *left = &all->terms[has_left ? term->left : EXPRESSION_NOTHING];
    const Term *right = &all->terms[has_right ? term->right : EXPRESSION_NOTHING];
    int64_t shortest = left->shortest;
    int64_t longest = left->longest;
    term->matches_empty = left->matches_empty;
    term->begins_character = left->begins_character;
    term->awaits_member = left->awaits_member;
    switch (term->kind) {
    case TERM_SYMBOLS:
        shortest = longest = term->extra;
        term->begins_character = term->extra;
        break;
    case TERM_SEQUENCE:
        shortest += right->shortest;
        longest += right->longest;
        term->matches_empty &= right->matches_empty;
        term->begins_character |= left->matches_empty && right->begins_character;
        break;
    case TERM_CHOICE:
        shortest = MIN(shortest, right->shortest);
        longest = MAX(longest, right->longest);
        term->matches_empty |= right->matches_empty;
        term->awaits_member |= right->awaits_member;
        term->begins_character |= right->begins_character;
        break;
    case TERM_REPEAT:
        shortest *= term->right;
        longest *= term->extra;
        term->matches_empty = term->right == 0;
        break;
    case TERM_MULTIPLE:
        term->matches_empty = is_multiple(term);
        break;
    case TERM_NONTERMINAL:
        shortest = !term->right;
        longest = EXPRESSION_UNBOUNDED;
        term->matches_empty = term->right;
        term->begins_character = true;
        break;
    case TERM_SET:
    case TERM_UNORDERED: // unordered.c finds its shortest.
        shortest = 2;
        longest = EXPRESSION_UNBOUNDED;
        term->awaits_member = term->kind == TERM_SET;
        break;
    case TERM_PRODUCT: // product.c finds its shortest.
        term->matches_empty &= right->matches_empty != term->extra;
        break;
    default:
        break;
    }
    term->shortest = (int32_t)MIN(shortest, EXPRESSION_UNBOUNDED - 1);
    term->longest = (int32_t)MIN(longest, EXPRESSION_UNBOUNDED);
}

Expression expression_intern(Expressions *all, TermKind kind, int32_t left, int32_t right,
                             int32_t extra) {
    Term term = {kind, left, right, extra, .edge_count = EXPRESSION_UNEXPANDED};
    Expression *place = find_place(all, &term);
    all->work++;
    if (*place != EXPRESSION_NOTHING) {
        return *place;
    }
    describe(all, &term);
    Expression added = *place = (Expression)all->term_count++;
    all->terms = memory_grow(all->terms, &all->term_capacity, all->term_count, sizeof term);
    all->terms[added] = term;
    if (2 * all->term_count > all->index_size) {
        build_index(all);
    }
    return added;
}

// The constructors. Their simplifications keep the number of states finite, and dead ends out.

Expression expression_bytes(Expressions *all, int32_t low, int32_t high, bool begins_character) {
    Expression result = EXPRESSION_NOTHING;
    for (int32_t end = low; low <= high; low = ++end) {
        while (end <= high && all->usable_bytes[end]) {
            end++;
        }
        if (end > low) {
            Expression run = expression_intern(all, TERM_SYMBOLS, low, end - 1, begins_character);
            result = expression_or(all, run, result);
        }
    }
    return result;
}

Expression expression_text(Expressions *all, Slice text) {
    Expression result = EXPRESSION_EMPTY;
    for (size_t i = text.length; i-- > 0;) {
        uint8_t byte = text.data[i];
        result = expression_then(all, expression_bytes(all, byte, byte, byte >> 6 != 2), result);
    }
    return result;
}

Expression expression_token(Expressions *all, int32_t id) {
    int32_t symbol = EXPRESSION_FIRST_TOKEN + id;
    return expression_intern(all, TERM_SYMBOLS, symbol, symbol, true);
}

Expression expression_then(Expressions *all, Expression first, Expression rest) {
    if (first == EXPRESSION_NOTHING || rest == EXPRESSION_EMPTY) {
        return first;
    }
    if (rest == EXPRESSION_NOTHING || first == EXPRESSION_EMPTY) {
        return rest;
    }
    return expression_intern(all, TERM_SEQUENCE, first, rest, 0);
}

Expression expression_sequence(Expressions *all, const Expression *parts, size_t count) {
    Expression result = EXPRESSION_EMPTY;
    while (count-- > 0) {
        result = expression_then(all, parts[count], result);
    }
    return result;
}

static int compare_expressions(const void *left, const void *right) {
    return *(const Expression *)left - *(const Expression *)right;
}

Expression expression_choice(Expressions *all, const Expression *members, size_t count) {
    if (count <= 1) {
        return count == 1 ? members[0] : EXPRESSION_NOTHING;
    }
    ExpressionList *flat = &all->members;
    flat->count = 0;
    all->visit++;
    for (size_t i = 0; i < count; i++) {
        for (Expression rest = members[i]; all->terms[rest].visit != all->visit;) {
            Term *term = &all->terms[rest];
            term->visit = all->visit;
            expression_list_append(flat, term->kind == TERM_CHOICE ? term->left : rest);
            rest = term->kind == TERM_CHOICE ? term->right : rest;
        }
    }
    all->work += (int64_t)flat->count;
    qsort(flat->items, flat->count, sizeof *flat->items, compare_expressions);
    Expression result = flat->items[0];
    for (size_t i = 1; i < flat->count; i++) {
        if (result == EXPRESSION_NOTHING) {
            result = flat->items[i];
        } else if (flat->items[i] != flat->items[i - 1]) {
            result = expression_intern(all, TERM_CHOICE, flat->items[i], result, 0);
        }
    }
    return result;
}

Expression expression_or(Expressions *all, Expression one, Expression other) {
    if (one == EXPRESSION_NOTHING || other == EXPRESSION_NOTHING) {
        return MAX(one, other);
    }
    // A newer member goes in front, so a choice that grows one at a time is not sorted again.
    Expression newest = all->terms[other].kind == TERM_CHOICE ? all->terms[other].left : other;
    if (one > newest && all->terms[one].kind != TERM_CHOICE) {
        return expression_intern(all, TERM_CHOICE, one, other, 0);
    }
    return expression_choice(all, (Expression[]){one, other}, 2);
}

Expression expression_repeat(Expressions *all, Expression body, int32_t least, int32_t most) {
    if (least > most || (body == EXPRESSION_NOTHING && least > 0)) {
        return EXPRESSION_NOTHING;
    }
    if (most == 0 || body <= EXPRESSION_EMPTY) {
        return EXPRESSION_EMPTY;
    }
    least = all->terms[body].matches_empty ? 0 : least;
    return least == 1 && most == 1 ? body : expression_intern(all, TERM_REPEAT, body, least, most);
}

Expression expression_within(Expressions *all, Expression body, int32_t characters) {
    if (body <= EXPRESSION_EMPTY || characters == EXPRESSION_UNBOUNDED) {
        return body;
    }
    if (all->terms[body].shortest > characters) {
        return EXPRESSION_NOTHING;
    }
    return expression_intern(all, TERM_WITHIN, body, characters, 0);
}

Expression expression_unit(Expressions *all, Expression body) {
    if (body == EXPRESSION_NOTHING || all->terms[body].matches_empty) {
        return MIN(body, EXPRESSION_EMPTY);
    }
    return all->terms[body].kind == TERM_UNIT ? body
                                              : expression_intern(all, TERM_UNIT, body, 0, 0);
}

Expression expression_first_unit(Expressions *all, Expression expression, Expression *tail) {
    Expression first = expression;
    while (all->terms[first].kind == TERM_SEQUENCE) {
        first = all->terms[first].left;
    }
    Term term = all->terms[first];
    if (all->terms[term.kind == TERM_WITHIN ? term.left : first].kind != TERM_UNIT) {
        return EXPRESSION_NOTHING;
    }
    for (*tail = EXPRESSION_EMPTY; expression != first; expression = all->terms[expression].left) {
        *tail = expression_then(all, all->terms[expression].right, *tail);
    }
    return first;
}

Expression expression_multiple(Expressions *all, int32_t divisor, int32_t places) {
    return expression_intern(all, TERM_MULTIPLE, divisor, 0, 2 * places);
}

Expression expression_nonterminal(Expressions *all, bool matches_empty) {
    int32_t place = (int32_t)all->definitions.count;
    expression_list_append(&all->definitions, EXPRESSION_NOTHING);
    return expression_intern(all, TERM_NONTERMINAL, place, matches_empty, 0);
}

void expression_define(Expressions *all, Expression nonterminal, Expression definition) {
    all->definitions.items[all->terms[nonterminal].left] = definition;
}

int32_t expression_add_shape(Expressions *all, SetShape shape, const Expression *slots) {
    shape.most = MIN(shape.most, SET_COUNTS - 1);
    shape.first_slot = (int32_t)all->definitions.count;
    for (int32_t i = 0; i < shape.slot_count; i++) {
        expression_list_append(&all->definitions, slots[i]);
    }
    ARRAY_APPEND(&all->sets, shape);
    all->work += SHAPE_WORK + shape.slot_count;
    return (int32_t)all->sets.count - 1;
}
