// What a clause's claims say of an object's properties, name by name.
#pragma once

#include "engine/text/grammar/constraints.h"

typedef struct {
    json_t *name;
    Constraint value;
    bool is_required;
    bool is_listed; // Otherwise it is written only where the schema cannot be met without it.
} Property;

typedef struct {
    SchemaCompiler *compiler;
    int32_t depth;   // Of the values.
    Property *items; // In the order in which they are written.
    size_t count;
    size_t capacity;
    json_t *places;         // In `items`, by name.
    ConstraintList members; // The CLAIM_MEMBERS.
    Constraint listed;      // The names that the schema asks for.
    Constraint other_names; // Those of them that no list spells out,
    Constraint not_named;   // as long as they are not among the `items`.
} Properties;

Properties properties_read(SchemaCompiler *compiler, Constraint clause, int32_t depth);
void properties_free(Properties *properties);
// Adds it at the end if it is new. The pointer lasts until the next call.
Property *properties_find(Properties *properties, json_t *name);
// Whether the name is sure to meet the constraint.
bool properties_name_meets(SchemaCompiler *compiler, const json_t *name, Constraint names);
// Whether no value that could be written meets the constraint.
bool properties_is_empty(const Properties *properties, Constraint value);
Expression properties_member(const Properties *properties, Expression name, Constraint value);

// Ends the adding of names. The two functions below are for after it.
void properties_close(Properties *properties);
bool properties_have_others(const Properties *properties);
// One member under any other name, whose name and value also meet these.
Expression properties_other(Properties *properties, Constraint names, Constraint value);

// goals.c: a choice of which each option is a fact about one property is a goal, as in "a is
// absent, or b is there" or "some property fails the other branch". An object's plan keeps track of
// the goals that are still unmet, so that they need not be multiplied out as other choices are.

bool goals_is_fact(const SchemaCompiler *compiler, Constraint option);
// Whether the conjunct is still open: a choice, or one fact that any property might make true.
bool goals_is_open(const SchemaCompiler *compiler, Constraint part);
// The clause, less the options that what is known of its properties rules out or makes needless.
Constraint goals_settle(Properties *properties, Constraint clause);
// The ways to meet a goal by one fact about a named property.
ConstraintList goals_ways(Properties *properties, Constraint goal);
