// Builds the syntax tree by recursive descent: statements in parser.c, and expressions in
// expression_parser.c. Whatever can be known to be unsupported is refused here, not in a request.
#pragma once

#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/lexer.h"
#include "engine/text/jinja/syntax.h"

// Returns the first statement, or NULL for an empty template. The tree borrows from `source`.
const Statement *jinja_parse(Run *run, Slice source);

// tokens.c: the parser's place in the stream of tokens.

typedef struct {
    Run *run;
    Lexer lexer;
    Token token; // The next to be taken.
    bool in_loop;
    bool in_macro;
} JinjaParser;

Token jinja_take(JinjaParser *parser);
// Whether the next token is this name or symbol. `accept` also takes it; `expect` insists.
bool jinja_at(const JinjaParser *parser, const char *spelling);
bool jinja_accept(JinjaParser *parser, const char *spelling);
void jinja_expect(JinjaParser *parser, const char *spelling);
Slice jinja_expect_name(JinjaParser *parser);
// Fails, and says that `wanted` was expected in place of the next token.
_Noreturn void jinja_unexpected(JinjaParser *parser, const char *wanted);

// expression_parser.c

ExpressionNode *jinja_new_expression(JinjaParser *parser, ExpressionKind kind,
                                     const ExpressionNode *left);
ExpressionNode *jinja_new_literal(JinjaParser *parser, Value value);

typedef ExpressionNode *Production(JinjaParser *parser);

ExpressionNode *jinja_parse_expression(JinjaParser *parser);
// An expression that stops before `if`.
ExpressionNode *jinja_parse_disjunction(JinjaParser *parser);
// A variable, with no attribute or item after it.
ExpressionNode *jinja_parse_variable(JinjaParser *parser);
// One `item`, or a tuple of them with no brackets around it.
ExpressionNode *jinja_parse_tuple(JinjaParser *parser, Production *item);
// Items with commas between them, up to and including `closer`. Returns the first, or NULL.
const ExpressionNode *jinja_parse_items(JinjaParser *parser, Production *item, const char *closer);
// The name that follows a `.`.
ExpressionNode *jinja_parse_attribute(JinjaParser *parser, const ExpressionNode *subject);
// The filter that follows a `|`, or the test that follows `is`.
ExpressionNode *jinja_parse_filter(JinjaParser *parser, const ExpressionNode *subject,
                                   BuiltinKind family);
