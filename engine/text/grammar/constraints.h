// What a schema means: a formula over simple claims about a value. Equal ones are stored once.
//
// A claim is about one type of value, and true of any other, as a schema's keywords are.
#pragma once

#include <jansson.h>

#include "config/base/status.h"
#include "engine/text/grammar/expression.h"

enum {
    TYPE_NULL = 1 << 0,
    TYPE_TRUE = 1 << 1,
    TYPE_FALSE = 1 << 2,
    TYPE_NUMBER = 1 << 3,
    TYPE_STRING = 1 << 4,
    TYPE_ARRAY = 1 << 5,
    TYPE_OBJECT = 1 << 6,
    TYPE_ANY = (1 << 7) - 1,
};

// Twice the index of a claim, plus one if it is denied.
typedef int32_t Constraint;
typedef ExpressionList ConstraintList;

enum {
    CONSTRAINT_TRUE,
    CONSTRAINT_FALSE,
};

typedef enum {
    CLAIM_ALL,    // Of its parts hold.
    CLAIM_ONE,    // Of its parts holds, and no other.
    CLAIM_SAME,   // As `inner`, which is set later, so that it may lead back here.
    CLAIM_UNSURE, // Validators differ on whether `inner` applies, so it is met and never denied.
    CLAIM_HIDDEN, // As `inner`, but what that lists does not count, as under `not`.
    CLAIM_TYPE,   // Is among the TYPE_ bits in `count`.

    CLAIM_FAULT,    // A keyword that fails the schema, with the message `value`, if it is reached.
    CLAIM_VALUES,   // A string, or a number's decimal, is a key of `value`.
    CLAIM_FORMAT,   // A string has the format `count`.
    CLAIM_PATTERN,  // A string has a match of one of the list `value`.
    CLAIM_AT_LEAST, // There are `count` characters, items or properties, or more.
    CLAIM_AT_MOST,
    CLAIM_INTEGER,
    CLAIM_MINIMUM, // Is `value`, exclusive if `count` is 1.
    CLAIM_MAXIMUM,
    CLAIM_MULTIPLE, // Of `value`.

    CLAIM_ITEM,  // The item at `index`, if any, meets `inner`.
    CLAIM_ITEMS, // Those from `index` on do, but for at most `count`.
    CLAIM_UNIQUE,

    CLAIM_REQUIRED, // There is a property named `value`.
    CLAIM_PROPERTY, // The one named `value`, if any, meets `inner`.
    CLAIM_MEMBERS,  // Those whose names meet `names` meet `inner`.

    CLAIM_LISTED,   // Always true: the schema speaks of these `names`, or of `count` items.
    CLAIM_UNLISTED, // `names` holds, and the members that it does not list meet `inner`.
} ClaimKind;

// Where something stands in the document.
typedef struct {
    const json_t *schema;
    const char *keyword;
} Source;

typedef struct {
    ClaimKind kind;
    int type; // That it is about, from CLAIM_FAULT on.
    int32_t count;
    int32_t index;
    Constraint names;
    Constraint inner;
    json_t *value;

    Source source; // Of the first like it.
    int32_t first_part;
    int32_t part_count;
    int64_t mark;
} ConstraintClaim;

// How a string is written where it has no escapes.
typedef struct {
    Expression opening;
    Expression closing;
    Expression barred; // What may not stand between them.
} Quoting;

// A Notation, compiled.
typedef struct {
    Quoting name;
    Quoting string;
    bool nests;
} Quotings;

// Compiling stops at the first failure: after it, what any function returns means nothing.
typedef struct {
    Expressions *all;
    const json_t *root;
    ARRAY_OF(ConstraintClaim) claims;
    ConstraintList parts;
    json_t *known; // The claims by their contents, and the results that compiler_remember keeps.
    int64_t mark;
    int32_t nesting;
    Source source;     // Of the keyword that is being read.
    Source unenforced; // Of the last one that was met by leaving values out.

    bool has_any_order;   // Schemas are combined, so that no one list gives the properties' order.
    bool is_compared;     // The value at hand is in a set, and is spelled as sets.h asks.
    Expression gap;       // The white space that may stand after a comma or inside a bracket.
    Expression character; // Of a string, with any escape.
    Expression fixed_character; // With only the one that SPELLING_JSON has.
    const Quotings *notation;   // NULL for JSON.
    const Quoting *quoting;     // One of those for the value at hand, or NULL if that is in JSON.
    Status status;
    Error *error;
} SchemaCompiler;

// Whether the object at hand is in a notation that gives it no brackets or commas.
static inline bool compiler_is_flat(const SchemaCompiler *compiler) {
    return compiler->quoting != NULL && !compiler->notation->nests;
}

// Fails, with the keyword's name and place before `fault`, unless something has failed before.
void compiler_refuse(SchemaCompiler *compiler, Source source, const char *fault);
// Whether something has failed, or the work is past its limit.
bool compiler_has_stopped(const SchemaCompiler *compiler);
// Fails if the work is past its limit, and blames `source`.
void compiler_check_work(SchemaCompiler *compiler, Source source);
// As compiler_check_work, but only if most of the work came after `since`.
void compiler_blame_work(SchemaCompiler *compiler, Source source, int64_t since);
// Counts a level of recursion, or fails. After true, the caller takes one from `nesting`.
bool compiler_descend(SchemaCompiler *compiler, Source source);

// Results are kept under the name of what finds them, and its arguments.
typedef struct {
    const char *name;
    int64_t arguments[3];
} MemoKey;

bool compiler_recall(SchemaCompiler *compiler, MemoKey key, int32_t *result);
int32_t compiler_remember(SchemaCompiler *compiler, MemoKey key, int32_t result);

// Takes over the claim's `value`.
Constraint constraint_claim(SchemaCompiler *compiler, ConstraintClaim claim);
// Each of these frees the list. The order of the parts is kept.
Constraint constraint_all(SchemaCompiler *compiler, ConstraintList *parts);
Constraint constraint_any(SchemaCompiler *compiler, ConstraintList *parts);
Constraint constraint_one(SchemaCompiler *compiler, ConstraintList *parts);
Constraint constraint_and(SchemaCompiler *compiler, Constraint one, Constraint other);

static inline Constraint constraint_not(Constraint constraint) {
    return constraint ^ 1;
}

static inline bool constraint_is_denial(Constraint constraint) {
    return constraint & 1;
}

static inline Constraint constraint_or(SchemaCompiler *compiler, Constraint one, Constraint other) {
    return constraint_not(constraint_and(compiler, constraint_not(one), constraint_not(other)));
}

static inline ConstraintClaim claim_of(const SchemaCompiler *compiler, Constraint constraint) {
    return compiler->claims.items[constraint / 2];
}

static inline Constraint claim_part(const SchemaCompiler *compiler, ConstraintClaim claim,
                                    int32_t index) {
    return compiler->parts.items[claim.first_part + index];
}

// Whether it is met by meeting any one of several others.
static inline bool constraint_is_choice(const SchemaCompiler *compiler, Constraint constraint) {
    return constraint_is_denial(constraint) && claim_of(compiler, constraint).kind == CLAIM_ALL;
}

// The constraints that together are this one, of which none is itself such a list. NONE follows
// the last.
enum {
    CONSTRAINT_NONE = -1
};
Constraint constraint_conjunct(const SchemaCompiler *compiler, Constraint whole, int32_t index);
// Those of which it asks for any one.
Constraint constraint_option(const SchemaCompiler *compiler, Constraint whole, int32_t index);

#define FOR_EACH_PART(take, part, compiler, whole)                                                 \
    for (Constraint part##_index = 0, part;                                                        \
         ((part) = take(compiler, whole, part##_index)) != CONSTRAINT_NONE; part##_index++)
#define FOR_EACH_CONJUNCT(part, compiler, whole)                                                   \
    FOR_EACH_PART(constraint_conjunct, part, compiler, whole)
#define FOR_EACH_OPTION(part, compiler, whole)                                                     \
    FOR_EACH_PART(constraint_option, part, compiler, whole)

// `whole`, with `added` in place of its conjunct `removed`.
Constraint constraint_replace(SchemaCompiler *compiler, Constraint whole, Constraint removed,
                              Constraint added);
// What the CLAIM_AT_LEAST and CLAIM_AT_MOST among its conjuncts allow.
void constraint_counts(const SchemaCompiler *compiler, Constraint whole, int32_t *least,
                       int32_t *most);
// If its conjuncts list the values that are allowed, takes out all that list values, and returns a
// new object of those that they leave. Otherwise NULL.
json_t *constraint_values(SchemaCompiler *compiler, Constraint *whole);

void constraints_init(SchemaCompiler *compiler);
void constraints_free(SchemaCompiler *compiler);

// What the compiler's root means, as keywords.c reads it.
Constraint keywords_read(SchemaCompiler *compiler);
