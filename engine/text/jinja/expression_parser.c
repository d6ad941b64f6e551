// The half of the parser that reads expressions.
#include "config/base/memory.h"
#include "config/base/words.h"
#include "engine/text/jinja/parser.h"

// Loosest first.
typedef enum {
    LEVEL_COMPARISON,
    LEVEL_SUM,
    LEVEL_CONCATENATION,
    LEVEL_PRODUCT,
    LEVEL_POWER
} Level;

static const struct {
    const char *spelling;
    Level level;
    Operator operation;
} operators[] = {
    {"==", LEVEL_COMPARISON, OPERATOR_EQUAL},
    {"!=", LEVEL_COMPARISON, OPERATOR_NOT_EQUAL},
    {"<", LEVEL_COMPARISON, OPERATOR_LESS},
    {"<=", LEVEL_COMPARISON, OPERATOR_AT_MOST},
    {">", LEVEL_COMPARISON, OPERATOR_GREATER},
    {">=", LEVEL_COMPARISON, OPERATOR_AT_LEAST},
    {"in", LEVEL_COMPARISON, OPERATOR_IN},
    {"not", LEVEL_COMPARISON, OPERATOR_NOT_IN},
    {"+", LEVEL_SUM, OPERATOR_ADD},
    {"-", LEVEL_SUM, OPERATOR_SUBTRACT},
    {"~", LEVEL_CONCATENATION, OPERATOR_CONCATENATE},
    {"*", LEVEL_PRODUCT, OPERATOR_MULTIPLY},
    {"/", LEVEL_PRODUCT, OPERATOR_DIVIDE},
    {"//", LEVEL_PRODUCT, OPERATOR_FLOOR_DIVIDE},
    {"%", LEVEL_PRODUCT, OPERATOR_MODULO},
    {"**", LEVEL_POWER, OPERATOR_POWER},
};

ExpressionNode *jinja_new_expression(JinjaParser *parser, ExpressionKind kind,
                                     const ExpressionNode *left) {
    ExpressionNode *expression = jinja_allocate(parser->run, 1, sizeof *expression);
    *expression = (ExpressionNode){.kind = kind, .line = parser->run->line, .left = left};
    return expression;
}

ExpressionNode *jinja_new_literal(JinjaParser *parser, Value value) {
    ExpressionNode *literal = jinja_new_expression(parser, EXPRESSION_LITERAL, NULL);
    literal->value = value;
    return literal;
}

static ExpressionNode *new_pair(JinjaParser *parser, ExpressionKind kind,
                                const ExpressionNode *left, const ExpressionNode *right) {
    ExpressionNode *pair = jinja_new_expression(parser, kind, left);
    pair->right = right;
    return pair;
}

static ExpressionNode *new_operation(JinjaParser *parser, Operator operation,
                                     const ExpressionNode *left, const ExpressionNode *right) {
    ExpressionNode *expression = new_pair(parser, EXPRESSION_OPERATION, left, right);
    expression->operation = operation;
    return expression;
}

const ExpressionNode *jinja_parse_items(JinjaParser *parser, Production *item, const char *closer) {
    const ExpressionNode *first = NULL;
    for (const ExpressionNode **end = &first; !jinja_at(parser, closer);) {
        *end = item(parser);
        while (*end != NULL) { // A dict's entry is two items.
            end = &((ExpressionNode *)*end)->next;
        }
        if (!jinja_accept(parser, ",")) {
            break;
        }
    }
    jinja_expect(parser, closer);
    return first;
}

ExpressionNode *jinja_parse_tuple(JinjaParser *parser, Production *item) {
    ExpressionNode *last = item(parser);
    if (!jinja_at(parser, ",")) {
        return last;
    }
    ExpressionNode *tuple = jinja_new_expression(parser, EXPRESSION_TUPLE, NULL);
    tuple->items = last;
    while (jinja_accept(parser, ",") && !jinja_at(parser, ")") && !jinja_at(parser, "}}") &&
           !jinja_at(parser, "%}")) {
        ExpressionNode *next = item(parser);
        last->next = next;
        last = next;
    }
    return tuple;
}

static ExpressionNode *parse_entry(JinjaParser *parser) {
    ExpressionNode *key = jinja_parse_expression(parser);
    jinja_expect(parser, ":");
    key->next = jinja_parse_expression(parser);
    return key;
}

static ExpressionNode *parse_collection(JinjaParser *parser, ExpressionKind kind, Production *item,
                                        const char *closer) {
    ExpressionNode *collection = jinja_new_expression(parser, kind, NULL);
    collection->items = jinja_parse_items(parser, item, closer);
    return collection;
}

ExpressionNode *jinja_parse_variable(JinjaParser *parser) {
    Slice name = jinja_expect_name(parser);
    ExpressionNode *variable = jinja_new_expression(parser, EXPRESSION_VARIABLE, NULL);
    variable->value = STRING(jinja_borrow(name, false));
    return variable;
}

static ExpressionNode *parse_primary(JinjaParser *parser) {
    if (parser->token.kind == TOKEN_LITERAL) {
        return jinja_new_literal(parser, jinja_take(parser).value);
    }
    if (jinja_accept(parser, "true") || jinja_accept(parser, "True")) {
        return jinja_new_literal(parser, BOOLEAN(true));
    }
    if (jinja_accept(parser, "false") || jinja_accept(parser, "False")) {
        return jinja_new_literal(parser, BOOLEAN(false));
    }
    if (jinja_accept(parser, "none") || jinja_accept(parser, "None")) {
        return jinja_new_literal(parser, NONE);
    }
    if (jinja_accept(parser, "[")) {
        return parse_collection(parser, EXPRESSION_LIST, jinja_parse_expression, "]");
    }
    if (jinja_accept(parser, "{")) {
        return parse_collection(parser, EXPRESSION_DICT, parse_entry, "}");
    }
    if (jinja_accept(parser, "(")) {
        ExpressionNode *inner = jinja_at(parser, ")")
                                    ? jinja_new_expression(parser, EXPRESSION_TUPLE, NULL)
                                    : jinja_parse_tuple(parser, jinja_parse_expression);
        jinja_expect(parser, ")");
        return inner;
    }
    if (parser->token.kind != TOKEN_NAME) {
        jinja_unexpected(parser, "a value");
    }
    if (parser->in_macro && (jinja_at(parser, "varargs") || jinja_at(parser, "kwargs"))) {
        parser->run->line = parser->token.line;
        jinja_lack(parser->run, "a macro's '%.*s'", QUOTED(parser->token.spelling));
    }
    return jinja_parse_variable(parser);
}

static ExpressionNode *parse_argument(JinjaParser *parser) {
    if (jinja_at(parser, "*") || jinja_at(parser, "**")) {
        jinja_lack(parser->run, "unpacking arguments with '*'");
    }
    ExpressionNode *argument = jinja_parse_expression(parser);
    if (argument->kind == EXPRESSION_VARIABLE && jinja_accept(parser, "=")) {
        Slice keyword = jinja_bytes(argument->value.string);
        argument = jinja_parse_expression(parser);
        argument->keyword = keyword;
    }
    return argument;
}

// Refuses now what the call could only fail on later. Only literal arguments have values yet.
static void check_call(JinjaParser *parser, const ExpressionNode *expression,
                       const Builtin *builtin) {
    Argument arguments[JINJA_ARGUMENT_LIMIT];
    BuiltinCall call = {.run = parser->run, .builtin = builtin, .arguments = arguments};
    parser->run->line = expression->line;
    for (const ExpressionNode *item = expression->items; item != NULL; item = item->next) {
        if (call.count == JINJA_ARGUMENT_LIMIT) {
            jinja_lack(parser->run, "a call with more than %d arguments", JINJA_ARGUMENT_LIMIT);
        }
        Value value = item->kind == EXPRESSION_LITERAL ? item->value : UNDEFINED;
        arguments[call.count++] = (Argument){item->keyword, value};
    }
    if (builtin != NULL) {
        jinja_check_call(&call);
    }
}

// `callee` is followed by arguments, whose opening bracket has been taken.
static ExpressionNode *parse_call(JinjaParser *parser, ExpressionNode *callee) {
    ExpressionNode *call = callee;
    const Builtin *builtin = NULL;
    if (callee->kind == EXPRESSION_ATTRIBUTE) {
        call->kind = EXPRESSION_METHOD;
        builtin = jinja_require(parser->run, FAMILY_METHOD, jinja_bytes(call->value.string));
    } else {
        // Any other name may be a macro, or a function that is called only if it is defined.
        Slice name =
            callee->kind == EXPRESSION_VARIABLE ? jinja_bytes(callee->value.string) : slice_of("");
        if (words_have("cycler joiner lipsum", name)) {
            jinja_lack(parser->run, "the function '%.*s'", QUOTED(name));
        }
        call = jinja_new_expression(parser, EXPRESSION_CALL, callee);
    }
    call->items = jinja_parse_items(parser, parse_argument, ")");
    check_call(parser, call, builtin);
    return call;
}

static ExpressionNode *parse_bound(JinjaParser *parser) {
    bool absent = jinja_at(parser, ":") || jinja_at(parser, "]");
    return absent ? jinja_new_literal(parser, NONE) : jinja_parse_expression(parser);
}

static ExpressionNode *parse_subscript(JinjaParser *parser, const ExpressionNode *subject) {
    ExpressionNode *start = parse_bound(parser);
    ExpressionNode *result = NULL;
    if (jinja_accept(parser, ":")) {
        ExpressionNode *stop = parse_bound(parser);
        stop->next =
            jinja_accept(parser, ":") ? parse_bound(parser) : jinja_new_literal(parser, NONE);
        start->next = stop;
        result = jinja_new_expression(parser, EXPRESSION_SLICE, subject);
        result->items = start;
    } else {
        result = new_pair(parser, EXPRESSION_ITEM, subject, start);
    }
    jinja_expect(parser, "]");
    return result;
}

ExpressionNode *jinja_parse_attribute(JinjaParser *parser, const ExpressionNode *subject) {
    ExpressionNode *attribute = jinja_parse_variable(parser);
    attribute->kind = EXPRESSION_ATTRIBUTE;
    attribute->left = subject;
    return attribute;
}

static ExpressionNode *parse_postfix(JinjaParser *parser) {
    ExpressionNode *subject = parse_primary(parser);
    while (true) {
        if (jinja_accept(parser, ".")) {
            subject = parser->token.value.kind == VALUE_INTEGER
                          ? new_pair(parser, EXPRESSION_ITEM, subject, parse_primary(parser))
                          : jinja_parse_attribute(parser, subject);
        } else if (jinja_accept(parser, "[")) {
            subject = parse_subscript(parser, subject);
        } else if (jinja_accept(parser, "(")) {
            subject = parse_call(parser, subject);
        } else {
            return subject;
        }
    }
}

// A test may take one argument with no brackets, as in `x is divisibleby 3`.
static bool at_bare_argument(const JinjaParser *parser) {
    if (parser->token.kind == TOKEN_NAME) {
        return !jinja_at(parser, "else") && !jinja_at(parser, "or") && !jinja_at(parser, "and");
    }
    return parser->token.kind == TOKEN_LITERAL || jinja_at(parser, "[") || jinja_at(parser, "{");
}

ExpressionNode *jinja_parse_filter(JinjaParser *parser, const ExpressionNode *subject,
                                   BuiltinKind family) {
    const Builtin *builtin = jinja_require(parser->run, family, jinja_expect_name(parser));
    ExpressionNode *filter = jinja_new_expression(parser, EXPRESSION_FILTER, subject);
    filter->builtin = builtin;
    if (jinja_accept(parser, "(")) {
        filter->items = jinja_parse_items(parser, parse_argument, ")");
    } else if (family == FAMILY_TEST && at_bare_argument(parser)) {
        filter->items = parse_postfix(parser);
    }
    check_call(parser, filter, builtin);
    return filter;
}

static ExpressionNode *parse_signed(JinjaParser *parser) {
    bool negative = jinja_accept(parser, "-");
    if (!negative && !jinja_accept(parser, "+")) {
        return parse_postfix(parser);
    }
    jinja_enter(parser->run);
    const ExpressionNode *operand = parse_signed(parser);
    jinja_leave(parser->run);
    const ExpressionNode *zero = jinja_new_literal(parser, INTEGER(0));
    return new_operation(parser, negative ? OPERATOR_SUBTRACT : OPERATOR_ADD, zero, operand);
}

static ExpressionNode *parse_filtered(JinjaParser *parser) {
    jinja_enter(parser->run);
    ExpressionNode *subject = parse_signed(parser);
    while (jinja_at(parser, "|") || jinja_at(parser, "is")) {
        BuiltinKind family = jinja_at(parser, "|") ? FAMILY_FILTER : FAMILY_TEST;
        jinja_take(parser);
        bool negated = family == FAMILY_TEST && jinja_accept(parser, "not");
        subject = jinja_parse_filter(parser, subject, family);
        subject = negated ? jinja_new_expression(parser, EXPRESSION_NOT, subject) : subject;
    }
    jinja_leave(parser->run);
    return subject;
}

static bool accept_operator(JinjaParser *parser, Level level, Operator *operation) {
    for (size_t index = 0; index < COUNT_OF(operators); index++) {
        if (operators[index].level == level && jinja_accept(parser, operators[index].spelling)) {
            *operation = operators[index].operation;
            if (*operation == OPERATOR_NOT_IN) {
                jinja_expect(parser, "in");
            }
            return true;
        }
    }
    return false;
}

static ExpressionNode *parse_arithmetic(JinjaParser *parser, Level level) {
    if (level > LEVEL_POWER) {
        return parse_filtered(parser);
    }
    ExpressionNode *left = parse_arithmetic(parser, level + 1);
    for (Operator operation; accept_operator(parser, level, &operation);) {
        if (operation == OPERATOR_MODULO && left->kind == EXPRESSION_LITERAL &&
            left->value.kind == VALUE_STRING) {
            jinja_lack(parser->run, "formatting with '%%'");
        }
        left = new_operation(parser, operation, left, parse_arithmetic(parser, level + 1));
    }
    return left;
}

// `a < b < c` is `a < b and b < c`.
static ExpressionNode *parse_comparison(JinjaParser *parser) {
    ExpressionNode *left = parse_arithmetic(parser, LEVEL_SUM);
    ExpressionNode *chain = NULL;
    for (Operator operation; accept_operator(parser, LEVEL_COMPARISON, &operation);) {
        ExpressionNode *right = parse_arithmetic(parser, LEVEL_SUM);
        ExpressionNode *link = new_operation(parser, operation, left, right);
        chain = chain != NULL ? new_pair(parser, EXPRESSION_AND, chain, link) : link;
        left = right;
    }
    return chain != NULL ? chain : left;
}

static ExpressionNode *parse_negation(JinjaParser *parser) {
    size_t count = 0;
    while (jinja_accept(parser, "not")) {
        count++;
    }
    ExpressionNode *operand = parse_comparison(parser);
    for (; count > 0; count--) {
        operand = jinja_new_expression(parser, EXPRESSION_NOT, operand);
    }
    return operand;
}

static ExpressionNode *parse_conjunction(JinjaParser *parser) {
    ExpressionNode *left = parse_negation(parser);
    while (jinja_accept(parser, "and")) {
        left = new_pair(parser, EXPRESSION_AND, left, parse_negation(parser));
    }
    return left;
}

ExpressionNode *jinja_parse_disjunction(JinjaParser *parser) {
    ExpressionNode *left = parse_conjunction(parser);
    while (jinja_accept(parser, "or")) {
        left = new_pair(parser, EXPRESSION_OR, left, parse_conjunction(parser));
    }
    return left;
}

ExpressionNode *jinja_parse_expression(JinjaParser *parser) {
    jinja_enter(parser->run);
    ExpressionNode *result = jinja_parse_disjunction(parser);
    while (jinja_accept(parser, "if")) {
        result = jinja_new_expression(parser, EXPRESSION_CHOICE, result);
        result->condition = jinja_parse_disjunction(parser);
        result->right = jinja_accept(parser, "else") ? jinja_parse_expression(parser)
                                                     : jinja_new_literal(parser, UNDEFINED);
    }
    jinja_leave(parser->run);
    return result;
}
