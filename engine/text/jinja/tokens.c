#include <stdio.h>

#include "engine/text/jinja/parser.h"

Token jinja_take(JinjaParser *parser) {
    Token token = parser->token;
    parser->token = jinja_lexer_next(&parser->lexer);
    parser->run->line = token.line;
    return token;
}

bool jinja_at(const JinjaParser *parser, const char *spelling) {
    return slice_equal(parser->token.spelling, slice_of(spelling));
}

bool jinja_accept(JinjaParser *parser, const char *spelling) {
    bool found = jinja_at(parser, spelling);
    if (found) {
        jinja_take(parser);
    }
    return found;
}

void jinja_unexpected(JinjaParser *parser, const char *wanted) {
    parser->run->line = parser->token.line;
    if (parser->token.kind == TOKEN_END) {
        jinja_fail(parser->run, "expected %s, but the template ends", wanted);
    }
    jinja_fail(parser->run, "expected %s, not '%.*s'", wanted, QUOTED(parser->token.spelling));
}

void jinja_expect(JinjaParser *parser, const char *spelling) {
    if (!jinja_accept(parser, spelling)) {
        char wanted[32];
        snprintf(wanted, sizeof wanted, "'%s'", spelling);
        jinja_unexpected(parser, wanted);
    }
}

Slice jinja_expect_name(JinjaParser *parser) {
    if (parser->token.kind != TOKEN_NAME) {
        jinja_unexpected(parser, "a name");
    }
    return jinja_take(parser).spelling;
}
