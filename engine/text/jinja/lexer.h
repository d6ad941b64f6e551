// Cuts a template into tokens, one at a time. Comments are dropped, and white space around tags is
// trimmed as by Jinja's trim_blocks and lstrip_blocks.
#pragma once

#include "engine/text/jinja/value.h"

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
