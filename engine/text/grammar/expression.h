// Regular expressions over bytes and tokens, with nonterminals for recursion. They are also the
// states of their own automaton: an expression's edges say what is left of it after each symbol.
//
// Equal expressions are stored once, so a state is a number and its edges are found once. Every
// expression but EXPRESSION_NOTHING matches something, so no edge leads to a dead end.
#pragma once

#include <stdint.h>

#include "config/base/bytes.h"
#include "config/base/memory.h"

typedef int32_t Expression;

enum {
    EXPRESSION_NOTHING, // Matches no text at all.
    EXPRESSION_EMPTY,   // Matches only the empty text.
    EXPRESSION_UNBOUNDED = INT32_MAX,
    EXPRESSION_FIRST_TOKEN = 256, // The symbol of a whole token is this plus its id.
    EXPRESSION_UNEXPANDED = -1,
    SET_COUNTS = 2048, // A term has its SetShape's index times this, plus its count of members.
};

// What each kind keeps in a term's `left`, `right` and `extra`.
typedef enum {
    TERM_CONSTANT,
    TERM_SYMBOLS,     // The lowest, the highest, and whether such a symbol begins a character.
    TERM_SEQUENCE,    // The first part, and the rest.
    TERM_CHOICE,      // The newest member, and the rest.
    TERM_REPEAT,      // The body, and the least and the most times.
    TERM_WITHIN,      // The body, and the most characters.
    TERM_UNIT,        // The body. See expression_unit.
    TERM_MULTIPLE,    // The divisor, the remainder so far, and 2 * places left + past the point.
    TERM_PRODUCT,     // Two expressions, and whether the second is subtracted. See product.h.
    TERM_NONTERMINAL, // Its place in Expressions.definitions, and whether it matches empty.
    TERM_EXCEPT,      // An expression, and the beginnings that its matches may not have.
    TERM_SET,         // The members so far, a preview, and its shape and count. See sets.h.
    TERM_UNORDERED,   // The members before the last, the last, and the same. See unordered.c.
} TermKind;

typedef struct {
    TermKind kind;
    int32_t left;
    int32_t right;
    int32_t extra;

    int32_t shortest; // Match, in characters.
    int32_t longest;  // At most.
    bool matches_empty;
    bool begins_character; // With its next symbol.
    bool awaits_member;    // It begins with a TERM_SET.
    int32_t first_edge;
    int32_t edge_count; // Or EXPRESSION_UNEXPANDED.
    uint32_t visit;     // The last Expressions.visit that came to it.
} Term;

typedef struct {
    int32_t low;
    int32_t high;
    Expression target;
} Edge;

typedef ARRAY_OF(Expression) ExpressionList;
typedef ARRAY_OF(Edge) EdgeList;

// Something that edges.c has yet to do.
typedef struct {
    Expression head;
    Expression tail;
    size_t outer_branch;
} EdgeTask;

// The members of an array or object that no finite expression of a fair size can hold.
typedef struct {
    int32_t least;
    int32_t most;
    int32_t required;   // In unordered.c.
    bool is_object;     // Then it is the names that differ.
    Expression gap;     // White space.
    int32_t first_slot; // In Expressions.definitions, of what each may be.
    int32_t slot_count;
} SetShape;

// Pointers into it last only until the next call that takes it.
typedef struct {
    const bool *usable_bytes; // [256] No expression matches the others.
    Term *terms;
    size_t term_count;
    size_t term_capacity;
    Expression *index; // An open hash table of the terms.
    size_t index_size;
    EdgeList edges;              // Each term's are together, in order and disjoint.
    int64_t work;                // Grows with the time spent, for callers to put a limit on.
    int64_t most_expansion_work; // See edges_expand.
    ExpressionList definitions;  // Of the nonterminals, and of the sets' slots.
    ARRAY_OF(SetShape) sets;
    bool needs_text; // Whether any of them is for sets.h.

    // Scratch.
    uint32_t visit; // Numbers the passes that must not take a shared term twice.
    ExpressionList members;
    ExpressionList targets;
    EdgeList branches;
    ARRAY_OF(EdgeTask) tasks;
} Expressions;

void expressions_init(Expressions *all, const bool *usable_bytes);
void expressions_free(Expressions *all);
size_t expressions_bytes(const Expressions *all);
// Forgets the edges from `edge_count` on, and the terms from `term_count` on that the `live`
// expressions do not need. Those are renumbered in place. No product or definition may be among
// the terms.
void expressions_collect(Expressions *all, size_t term_count, size_t edge_count,
                         ExpressionList *live);

void expression_list_append(ExpressionList *list, Expression expression);

// One byte from `low` to `high`: a character or its first byte, or else a later byte of one.
Expression expression_bytes(Expressions *all, int32_t low, int32_t high, bool begins_character);
Expression expression_text(Expressions *all, Slice text);
Expression expression_token(Expressions *all, int32_t id);
Expression expression_then(Expressions *all, Expression first, Expression rest);
Expression expression_or(Expressions *all, Expression one, Expression other);
Expression expression_choice(Expressions *all, const Expression *members, size_t count);
Expression expression_repeat(Expressions *all, Expression body, int32_t least, int32_t most);
// The matches of `body` that have at most `characters`.
Expression expression_within(Expressions *all, Expression body, int32_t characters);
// The matches of `body` that begin with no shorter one. It stays in one piece as it is consumed, so
// that what is learnt about the inside of a string serves wherever the string stands.
Expression expression_unit(Expressions *all, Expression body);
// The unit, perhaps within a limit, that `expression` begins with, and in `tail` what follows that.
// EXPRESSION_NOTHING if there is none.
Expression expression_first_unit(Expressions *all, Expression expression, Expression *tail);
// Digits, perhaps with a point, whose value times 10^places is a multiple of `divisor`. Only for
// the second part of a product, since it has dead ends.
Expression expression_multiple(Expressions *all, int32_t divisor, int32_t places);
// Stands for an expression that is defined later, and may contain it. That must match something,
// and must not come to the nonterminal again before a symbol. Its `shortest` is only a lower bound,
// so it is not for expression_within.
Expression expression_nonterminal(Expressions *all, bool matches_empty);
void expression_define(Expressions *all, Expression nonterminal, Expression definition);
// Stores a shape with its slots, and returns its index.
int32_t expression_add_shape(Expressions *all, SetShape shape, const Expression *slots);
// For the files that find edges. It does not simplify.
Expression expression_intern(Expressions *all, TermKind kind, int32_t left, int32_t right,
                             int32_t extra);

Expression expression_sequence(Expressions *all, const Expression *parts, size_t count);
#define EXPRESSION_SEQUENCE(all, ...)                                                              \
    expression_sequence(all, (Expression[]){__VA_ARGS__},                                          \
                        sizeof((Expression[]){__VA_ARGS__}) / sizeof(Expression))

static inline Expression expression_optional(Expressions *all, Expression body) {
    return expression_or(all, body, EXPRESSION_EMPTY);
}

static inline Expression expression_any_number(Expressions *all, Expression body) {
    return expression_repeat(all, body, 0, EXPRESSION_UNBOUNDED);
}

static inline Expression expression_literal(Expressions *all, const char *text) {
    return expression_text(all, slice_of(text));
}
