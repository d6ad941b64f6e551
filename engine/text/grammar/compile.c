// From a rule to an expression.
#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/edges.h"
#include "engine/text/grammar/gbnf.h"
#include "engine/text/grammar/grammar.h"
#include "engine/text/grammar/product.h"
#include "engine/text/grammar/regex.h"
#include "engine/text/grammar/schema.h"

// The longest whose spelling begins `text`, or -1.
static int32_t find_control_token(const TokenTrie *trie, Slice text, size_t *length) {
    int32_t found = -1;
    *length = 0;
    for (size_t i = 0; i < trie->control_tokens.count; i++) {
        int32_t id = trie->control_tokens.ids[i];
        Slice spelling = tokenizer_token_bytes(trie->tokenizer, id, false);
        if (spelling.length > *length && slice_starts_with(text, spelling)) {
            found = id;
            *length = spelling.length;
        }
    }
    return found;
}

static Expression compile_markup(Expressions *all, const TokenTrie *trie, Slice markup) {
    AUTO_FREE ExpressionList parts = {0};
    while (markup.length > 0) {
        size_t length = 0;
        bool may_begin = trie->begins_control_token[(uint8_t)markup.data[0]];
        int32_t token = may_begin ? find_control_token(trie, markup, &length) : -1;
        length = token >= 0 ? length : 1;
        expression_list_append(&parts, token >= 0 ? expression_token(all, token)
                                                  : expression_text(all, (Slice){markup.data, 1}));
        markup = (Slice){markup.data + length, markup.length - length};
    }
    return expression_sequence(all, parts.items, parts.count);
}

static Expression compile_free_text(Expressions *all, Expression marker, bool includes_marker) {
    Expression byte = expression_bytes(all, 0, UINT8_MAX, true);
    Expression text = expression_any_number(all, byte);
    Expression through = expression_then(all, text, marker);
    return includes_marker
               ? product_minus(all, through, EXPRESSION_SEQUENCE(all, through, byte, text))
               : product_minus(all, text, expression_then(all, through, text));
}

// The texts that hold a match of `part`.
static Expression holding(Expressions *all, Expression part) {
    Expression text = expression_any_number(all, expression_bytes(all, 0, UINT8_MAX, true));
    return EXPRESSION_SEQUENCE(all, text, part, text);
}

static Status compile_notation(Expressions *all, const TokenTrie *trie, const Rule *rule,
                               Expression *expression, Error *error) {
    const json_t *fields = json_array_get(rule, 2);
    Expression markup[4];
    for (size_t i = 0; i < COUNT_OF(markup); i++) {
        markup[i] = compile_markup(all, trie, field_slice(json_array_get(fields, i)));
    }
    Expression reserved = EXPRESSION_NOTHING;
    for (const char *word = json_string_value(json_array_get(fields, 4)); *word != '\0';) {
        size_t length = strcspn(word, " ");
        reserved = expression_or(all, expression_text(all, (Slice){word, length}), reserved);
        word += length + (word[length] == ' ');
    }
    Expression punctuation = expression_bytes(all, 0, ' ', true);
    for (const char *byte = "\"'`,:<=>[]{}"; *byte != '\0'; byte++) {
        punctuation = expression_or(all, expression_bytes(all, *byte, *byte, true), punctuation);
    }
    Quotings quotings = {
        .name = {markup[0], markup[1], expression_optional(all, holding(all, punctuation))},
        .string = {markup[2], markup[3], holding(all, reserved)},
        .nests = json_is_true(json_array_get(fields, 5)),
    };
    return schema_compile(all, json_array_get(rule, 1), &quotings, expression, error);
}

// A first space is dropped from the reply, so one may come, and must if the reply begins with one.
static Expression allow_for_dropped_space(Expressions *all, Expression reply) {
    Expression result = expression_then(all, expression_literal(all, " "), reply);
    if (edges_follow(all, reply, ' ') == EXPRESSION_NOTHING) {
        return expression_or(all, result, reply);
    }
    for (EdgeRange edges = edges_of(all, reply); edges.first < edges.end; edges.first++) {
        Edge edge = all->edges.items[edges.first];
        Edge sides[] = {{edge.low, MIN(edge.high, ' ' - 1), edge.target},
                        {MAX(edge.low, ' ' + 1), edge.high, edge.target}};
        for (size_t i = 0; i < COUNT_OF(sides); i++) {
            if (sides[i].low <= sides[i].high) {
                Expression first =
                    expression_intern(all, TERM_SYMBOLS, sides[i].low, sides[i].high, true);
                result = expression_or(all, expression_then(all, first, edge.target), result);
            }
        }
    }
    return all->terms[reply].matches_empty ? expression_optional(all, result) : result;
}

static Status compile_list(Expressions *all, const TokenTrie *trie, const json_t *rules,
                           bool is_choice, Expression *expression, Error *error) {
    *expression = is_choice ? EXPRESSION_NOTHING : EXPRESSION_EMPTY;
    for (size_t i = json_array_size(rules); i-- > 0;) {
        Expression part = EXPRESSION_NOTHING;
        TRY(compile_rule(all, trie, json_array_get(rules, i), &part, error));
        *expression = (is_choice ? expression_or : expression_then)(all, part, *expression);
    }
    return STATUS_OK;
}

static int32_t read_count(const Rule *rule, size_t index) {
    int32_t count = (int32_t)json_integer_value(json_array_get(rule, index));
    return count == RULE_UNBOUNDED ? EXPRESSION_UNBOUNDED : count;
}

static bool is_kind(const Rule *rule, const char *kind) {
    return strcmp(json_string_value(json_array_get(rule, 0)), kind) == 0;
}

Status compile_rule(Expressions *all, const TokenTrie *trie, const Rule *rule,
                    Expression *expression, Error *error) {
    const json_t *first = json_array_get(rule, 1);
    Slice text = field_slice(first);
    if (is_kind(rule, "text")) {
        *expression = expression_text(all, text);
    } else if (is_kind(rule, "markup")) {
        *expression = compile_markup(all, trie, text);
    } else if (is_kind(rule, "through") || is_kind(rule, "without")) {
        Expression marker = compile_markup(all, trie, text);
        *expression = compile_free_text(all, marker, is_kind(rule, "through"));
    } else if (is_kind(rule, "regex")) {
        int32_t most = EXPRESSION_UNBOUNDED;
        Status status = regex_compile(all, text, SPELLING_UTF8, expression, &most, error);
        TRY(error_wrap(error, status, "the pattern"));
        *expression = expression_within(all, *expression, most);
    } else if (is_kind(rule, "gbnf")) {
        TRY(gbnf_compile(all, trie, text, expression, error));
    } else if (is_kind(rule, "schema")) {
        const char *name = json_string_value(json_array_get(rule, 2));
        Status status = schema_compile(all, first, NULL, expression, error);
        TRY(name != NULL ? error_wrap(error, status, "%.100s", name) : status);
    } else if (is_kind(rule, "notation")) {
        TRY(compile_notation(all, trie, rule, expression, error));
    } else if (is_kind(rule, "repeat")) {
        TRY(compile_rule(all, trie, first, expression, error));
        *expression = expression_repeat(all, *expression, read_count(rule, 2), read_count(rule, 3));
    } else if (is_kind(rule, "or else")) {
        if (compile_rule(all, trie, first, expression, error) != STATUS_OK) {
            TRY(compile_rule(all, trie, json_array_get(rule, 2), expression, error));
        }
    } else if (is_kind(rule, "opening")) {
        TRY(compile_rule(all, trie, first, expression, error));
        *expression =
            trie->drops_first_space ? allow_for_dropped_space(all, *expression) : *expression;
    } else {
        TRY(compile_list(all, trie, first, is_kind(rule, "choice"), expression, error));
    }
    return product_check_work(all, error);
}
