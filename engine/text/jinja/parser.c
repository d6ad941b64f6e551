#include "engine/text/jinja/parser.h"

#include "config/base/words.h"

static const Statement *parse_body(JinjaParser *parser);

static Statement *new_statement(JinjaParser *parser, StatementKind kind) {
    Statement *statement = jinja_allocate(parser->run, 1, sizeof *statement);
    *statement = (Statement){.kind = kind, .line = parser->run->line};
    return statement;
}

static Statement *new_output(JinjaParser *parser, const ExpressionNode *value) {
    Statement *output = new_statement(parser, STATEMENT_OUTPUT);
    output->value = value;
    return output;
}

// The statements between this tag and the next that continues or ends it.
static const Statement *parse_inside(JinjaParser *parser, bool in_loop) {
    bool was_in_loop = parser->in_loop;
    jinja_expect(parser, "%}");
    parser->in_loop = in_loop;
    const Statement *body = parse_body(parser);
    parser->in_loop = was_in_loop;
    return body;
}

// Any filters that remain in the tag, then a body, up to `closer`. Returns the filtered text.
static const ExpressionNode *parse_block(JinjaParser *parser, bool filter_first,
                                         const char *closer) {
    ExpressionNode *block = jinja_new_expression(parser, EXPRESSION_BLOCK, NULL);
    const ExpressionNode *result =
        filter_first ? jinja_parse_filter(parser, block, FAMILY_FILTER) : block;
    while (jinja_accept(parser, "|")) {
        result = jinja_parse_filter(parser, result, FAMILY_FILTER);
    }
    block->body = parse_inside(parser, false);
    jinja_expect(parser, closer);
    return result;
}

static ExpressionNode *parse_target(JinjaParser *parser) {
    if (jinja_accept(parser, "(")) {
        jinja_enter(parser->run);
        ExpressionNode *inner = jinja_parse_tuple(parser, parse_target);
        jinja_leave(parser->run);
        jinja_expect(parser, ")");
        return inner;
    }
    ExpressionNode *variable = jinja_parse_variable(parser);
    if (!jinja_accept(parser, ".")) {
        return variable;
    }
    return jinja_parse_attribute(parser, variable);
}

static Statement *parse_if(JinjaParser *parser) {
    Statement *statement = new_statement(parser, STATEMENT_IF);
    statement->condition = jinja_parse_tuple(parser, jinja_parse_disjunction);
    statement->body = parse_inside(parser, parser->in_loop);
    if (jinja_accept(parser, "elif")) {
        jinja_enter(parser->run);
        statement->otherwise = parse_if(parser);
        jinja_leave(parser->run);
        return statement;
    }
    if (jinja_accept(parser, "else")) {
        statement->otherwise = parse_inside(parser, parser->in_loop);
    }
    jinja_expect(parser, "endif");
    return statement;
}

static Statement *parse_for(JinjaParser *parser) {
    Statement *statement = new_statement(parser, STATEMENT_FOR);
    statement->target = jinja_parse_tuple(parser, parse_target);
    jinja_expect(parser, "in");
    statement->value = jinja_parse_tuple(parser, jinja_parse_disjunction);
    if (jinja_accept(parser, "if")) {
        statement->condition = jinja_parse_expression(parser);
    }
    if (jinja_accept(parser, "recursive")) {
        jinja_lack(parser->run, "a recursive loop");
    }
    statement->body = parse_inside(parser, true);
    if (jinja_accept(parser, "else")) {
        statement->otherwise = parse_inside(parser, parser->in_loop);
    }
    jinja_expect(parser, "endfor");
    return statement;
}

static Statement *parse_set(JinjaParser *parser) {
    Statement *statement = new_statement(parser, STATEMENT_SET);
    statement->target = jinja_parse_tuple(parser, parse_target);
    statement->value = jinja_accept(parser, "=") ? jinja_parse_tuple(parser, jinja_parse_expression)
                                                 : parse_block(parser, false, "endset");
    return statement;
}

static ExpressionNode *parse_parameter(JinjaParser *parser) {
    Slice name = jinja_expect_name(parser);
    ExpressionNode *fallback =
        jinja_accept(parser, "=")
            ? jinja_parse_expression(parser)
            : jinja_new_literal(parser, (Value){.kind = VALUE_UNDEFINED, .missing = name});
    fallback->keyword = name;
    return fallback;
}

static Statement *parse_macro(JinjaParser *parser) {
    Statement *statement = new_statement(parser, STATEMENT_MACRO);
    bool was_in_macro = parser->in_macro;
    statement->target = jinja_parse_variable(parser);
    jinja_expect(parser, "(");
    statement->parameters = jinja_parse_items(parser, parse_parameter, ")");
    parser->in_macro = true;
    statement->value = parse_block(parser, false, "endmacro");
    parser->in_macro = was_in_macro;
    return statement;
}

static Statement *parse_jump(JinjaParser *parser, StatementKind kind) {
    if (!parser->in_loop) {
        jinja_fail(parser->run, "'break' or 'continue' is outside a loop");
    }
    return new_statement(parser, kind);
}

// From a tag's name up to the `%}` of its last tag.
static Statement *parse_tag(JinjaParser *parser) {
    if (jinja_accept(parser, "if")) {
        return parse_if(parser);
    }
    if (jinja_accept(parser, "for")) {
        return parse_for(parser);
    }
    if (jinja_accept(parser, "set")) {
        return parse_set(parser);
    }
    if (jinja_accept(parser, "macro")) {
        return parse_macro(parser);
    }
    if (jinja_accept(parser, "filter")) {
        return new_output(parser, parse_block(parser, true, "endfilter"));
    }
    if (jinja_accept(parser, "generation")) { // It only marks text, for training.
        return new_output(parser, parse_block(parser, false, "endgeneration"));
    }
    if (jinja_accept(parser, "break")) {
        return parse_jump(parser, STATEMENT_BREAK);
    }
    if (jinja_accept(parser, "continue")) {
        return parse_jump(parser, STATEMENT_CONTINUE);
    }
    Slice name = jinja_expect_name(parser);
    jinja_lack(parser->run, "the tag '%.*s'", QUOTED(name));
}

static bool at_end_of_body(const JinjaParser *parser) {
    return words_have("elif else endif endfor endset endmacro endfilter endgeneration",
                      parser->token.spelling);
}

// Returns NULL at the end of the template, or at the name of a tag that ends a body.
static Statement *parse_statement(JinjaParser *parser) {
    Statement *statement = NULL;
    if (parser->token.kind == TOKEN_TEXT) {
        statement = new_output(parser, jinja_new_literal(parser, jinja_take(parser).value));
    } else if (jinja_accept(parser, "{{")) {
        statement = new_output(parser, jinja_parse_tuple(parser, jinja_parse_expression));
        jinja_expect(parser, "}}");
    } else if (jinja_accept(parser, "{%") && !at_end_of_body(parser)) {
        statement = parse_tag(parser);
        jinja_expect(parser, "%}");
    }
    return statement;
}

static const Statement *parse_body(JinjaParser *parser) {
    jinja_enter(parser->run);
    Statement *first = parse_statement(parser);
    for (Statement *last = first; last != NULL;) {
        Statement *next = parse_statement(parser);
        last->next = next;
        last = next;
    }
    jinja_leave(parser->run);
    return first;
}

const Statement *jinja_parse(Run *run, Slice source) {
    JinjaParser parser = {.run = run, .lexer = jinja_lexer_start(run, source)};
    parser.token = jinja_lexer_next(&parser.lexer);
    const Statement *body = parse_body(&parser);
    if (parser.token.kind != TOKEN_END) {
        jinja_fail(run, "'%.*s' has no tag to close", QUOTED(parser.token.spelling));
    }
    return body;
}
