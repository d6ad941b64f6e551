// Builds the syntax tree by recursive descent: statements in parser.c, and expressions in
// expression_parser.c. Whatever can be known to be unsupported is refused here, not in a request.
#pragma once

#include "engine/text/jinja/syntax.h"

// Returns the first statement, or NULL for an empty template. The tree borrows from `source`.
const Statement *jinja_parse(Run *run, Slice source);
