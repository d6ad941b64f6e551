// Builds the syntax tree by recursive descent: statements in parser.c, and expressions in
// expression_parser.c. Whatever can be known to be unsupported is refused here, not in a request.
#pragma once

#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/syntax.h"

// Returns the first statement, or NULL for an empty template. The tree borrows from `source`.
const Statement *jinja_parse(Run *run, Slice source);

// lexer.c: cuts a template into tokens, one at a time. Comments are dropped, and white space around
// tags is trimmed as by Jinja's trim_blocks and lstrip_blocks.

typedef enum {
    TOKEN_END,
    TOKEN_TEXT,    // What lies between tags.
    TOKEN_LITERAL, // A string or a number.
    TOKEN_NAME,
    TOKEN_SYMBOL, // An operator or a bracket, or one of {{ }} {% %} without its - or +.
} TokenKind;

typedef struct {
    TokenKind kind;
    Slice spelling;
    Value value; // Of text or a literal.
    int line;
} Token;

// A copy can read ahead without moving the original.
typedef struct {
    Run *run;
    String source;
    size_t at;
    int line;
    const char *closer; // "}}" or "%}" inside a tag, and NULL outside.
    int open_brackets;
} Lexer;

// Every line break in `source` is a line feed.
Lexer jinja_lexer_start(Run *run, Slice source);
Token jinja_lexer_next(Lexer *lexer);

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
