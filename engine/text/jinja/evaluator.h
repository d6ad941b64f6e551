// Walks the syntax tree.
#pragma once

#include "engine/text/jinja/syntax.h"

// Returns what `body` writes. A variable that it has not set is looked for in `request`, then in
// `defaults`, and then among the builtin functions.
String jinja_execute(Run *run, const Statement *body, const Dict *request, const Dict *defaults);
