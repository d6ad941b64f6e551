// The half of the parser that reads expressions.
#pragma once

#include "engine/text/jinja/syntax.h"
#include "engine/text/jinja/tokens.h"

Expression *jinja_new_expression(Parser *parser, ExpressionKind kind, const Expression *left);
Expression *jinja_new_literal(Parser *parser, Value value);

typedef Expression *Production(Parser *parser);

Expression *jinja_parse_expression(Parser *parser);
// An expression that stops before `if`.
Expression *jinja_parse_disjunction(Parser *parser);
// A variable, with no attribute or item after it.
Expression *jinja_parse_variable(Parser *parser);
// One `item`, or a tuple of them with no brackets around it.
Expression *jinja_parse_tuple(Parser *parser, Production *item);
// Items with commas between them, up to and including `closer`. Returns the first, or NULL.
const Expression *jinja_parse_items(Parser *parser, Production *item, const char *closer);
// The name that follows a `.`.
Expression *jinja_parse_attribute(Parser *parser, const Expression *subject);
// The filter that follows a `|`.
Expression *jinja_parse_filter(Parser *parser, const Expression *subject);
