// A schema's strings: patterns, formats and lengths.
#pragma once

#include "engine/text/grammar/constraints.h"

// `clause` is a conjunction of claims about strings, and of their denials.
Expression strings_compile(SchemaCompiler *compiler, Constraint clause);
// Whether `text` is sure to meet `clause`, which may also hold choices.
bool strings_meet(SchemaCompiler *compiler, Slice text, Constraint clause);
// A property's name, in quotes.
Expression strings_name(SchemaCompiler *compiler, const json_t *name);
// The same for all those that meet `clause`.
Expression strings_names(SchemaCompiler *compiler, Constraint clause);
