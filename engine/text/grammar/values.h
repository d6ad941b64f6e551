// The JSON texts of the values that meet a constraint. Throughout, `depth` is how many objects and
// arrays may still be opened, and a clause is what branches_narrow gives.
#pragma once

#include "engine/text/grammar/constraints.h"

Expression values_compile(SchemaCompiler *compiler, Constraint constraint, int32_t depth);
// In JSON whatever the notation, and if `is_compared`, spelled as the members of a set must be.
Expression values_compile_json(SchemaCompiler *compiler, Constraint constraint, int32_t depth,
                               bool is_compared);
// A property's value in a notation that does not nest, with the markup after it.
Expression values_compile_flat(SchemaCompiler *compiler, Constraint constraint, int32_t depth);
Expression values_of_type(SchemaCompiler *compiler, Constraint clause, int type, int32_t depth);
// The clause with each of `options` in turn in place of its conjunct `choice`. Frees the list.
Expression values_of_options(SchemaCompiler *compiler, Constraint clause, Constraint choice,
                             ConstraintList *options, int type, int32_t depth);

// Whether no object or array meets it, so that it is cheap to compile.
bool values_are_scalar(SchemaCompiler *compiler, Constraint constraint);
