// As much of Jinja as chat templates use, set up as transformers sets it up. This is the only
// header for use outside the folder. docs/reference/templates.md lists what is supported.
//
//   source -> lexer -> parser -> syntax tree -> evaluator -> text
//
// The evaluator works on values (value, string, operations) and calls builtins
// (filters, tests, methods, functions). All of them draw on one Run for memory and limits.
#pragma once

#include <jansson.h>

#include "config/base/status.h"
#include "engine/text/text.h"

// It never changes once compiled, so any thread may render it.
typedef struct Jinja Jinja;

// A construct that is not supported gives STATUS_UNSUPPORTED, with its name and line.
Status jinja_compile(Slice source, Jinja **jinja, Error *error);
void jinja_free(Jinja *jinja);

// The source, with every line break as a line feed.
const char *jinja_source(const Jinja *jinja);

// Renders into the empty `text`, which a failure leaves empty. A variable is looked for in the
// object `request`, and then in `defaults`. Strings and keys in `request` are untrusted, except a
// standard role's name at `messages[i].role`, and what is between text.h's marks of trust. Passing
// a limit gives STATUS_TOO_LARGE.
Status jinja_render(const Jinja *jinja, const json_t *request, const json_t *defaults,
                    MarkedText *text, Error *error);
