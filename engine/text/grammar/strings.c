#include "engine/text/grammar/strings.h"

#include <stdlib.h>

#include "config/base/field.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/characters.h"
#include "engine/text/grammar/edges.h"
#include "engine/text/grammar/formats.h"
#include "engine/text/grammar/product.h"
#include "engine/text/grammar/regex.h"
#include "engine/text/grammar/values.h"

// Keeps what stands between the quotes if `is_bare`.
static Expression spell(Expressions *all, Slice text, bool is_bare) {
    Bytes quoted = {0};
    characters_quote(text, &quoted);
    Expression result =
        expression_text(all, (Slice){quoted.data + is_bare, quoted.length - 2 * is_bare});
    bytes_free(&quoted);
    return result;
}

static bool matches(Expressions *all, Expression strings, Slice text) {
    Bytes quoted = {0};
    characters_quote(text, &quoted);
    bool is_match = edges_match(all, strings, bytes_slice(&quoted));
    all->work += (int64_t)quoted.length / 4;
    bytes_free(&quoted);
    return is_match;
}

Expression strings_name(SchemaCompiler *compiler, const json_t *name) {
    MemoKey key = {"name", {(intptr_t)name}};
    Expression result = EXPRESSION_NOTHING;
    return compiler_recall(compiler, key, &result)
               ? result
               : compiler_remember(compiler, key, spell(compiler->all, field_slice(name), false));
}

// Those of `values` that are among `strings`, or all of them if that is EXPRESSION_EMPTY.
static Expression spell_all(SchemaCompiler *compiler, json_t *values, Expression strings,
                            bool is_bare) {
    ExpressionList kept = {0};
    const char *text;
    size_t length;
    json_t *value;
    json_object_keylen_foreach(values, text, length, value) {
        if (!compiler_has_stopped(compiler) &&
            (strings == EXPRESSION_EMPTY ||
             matches(compiler->all, strings, (Slice){text, length}))) {
            expression_list_append(&kept, spell(compiler->all, (Slice){text, length}, is_bare));
        }
    }
    Expression result = expression_choice(compiler->all, kept.items, kept.count);
    free(kept.items);
    return result;
}

// The insides that have a pattern or format, with a limit on their characters. For a denial, those
// that any validator might take to have it.
static Expression compile_claim(SchemaCompiler *compiler, Constraint part, int32_t *most) {
    MemoKey key = {"insides", {part}};
    MemoKey most_key = {"most", {part}};
    Expression result = EXPRESSION_NOTHING;
    if (compiler_recall(compiler, key, &result) && compiler_recall(compiler, most_key, most)) {
        return result;
    }
    ConstraintClaim claim = claim_of(compiler, part);
    bool is_denied = constraint_is_denial(part);
    Error fault;
    *most = EXPRESSION_UNBOUNDED;
    Status status =
        claim.kind == CLAIM_FORMAT
            ? formats_compile(compiler->all, claim.count, is_denied, &result, most, &fault)
            : regex_compile_search(compiler->all, claim.value, is_denied, &result, most, &fault);
    if (status != STATUS_OK) {
        compiler_refuse(compiler, claim.source, fault.message);
    }
    compiler_remember(compiler, most_key, *most);
    return compiler_remember(compiler, key, result);
}

// The strings that meet all but the lists of allowed values.
static Expression compile_shape(SchemaCompiler *compiler, Constraint clause) {
    Expressions *all = compiler->all;
    int32_t least = 0;
    int32_t most = 0;
    constraint_counts(compiler, clause, &least, &most);
    Expression insides = CONSTRAINT_NONE;
    Expression excluded = EXPRESSION_NOTHING;
    FOR_EACH_CONJUNCT(part, compiler, clause) {
        ConstraintClaim claim = claim_of(compiler, part);
        int32_t own_most = EXPRESSION_UNBOUNDED;
        if (claim.kind == CLAIM_VALUES) {
            excluded = expression_or(all, spell_all(compiler, claim.value, EXPRESSION_EMPTY, true),
                                     excluded);
        } else if (claim.kind == CLAIM_PATTERN || claim.kind == CLAIM_FORMAT) {
            Expression own = compile_claim(compiler, part, &own_most);
            if (constraint_is_denial(part)) {
                excluded = expression_or(all, expression_within(all, own, own_most), excluded);
            } else {
                insides = insides == CONSTRAINT_NONE ? own : product_and(all, insides, own);
                most = MIN(most, own_most);
            }
        }
    }
    // Patterns and lists know each character by one spelling, so no other may slip past them.
    bool is_plain = !compiler->is_compared && excluded == EXPRESSION_NOTHING;
    Expression character = is_plain ? compiler->character : compiler->fixed_character;
    Expression long_enough = expression_repeat(all, character, least, EXPRESSION_UNBOUNDED);
    if (insides == CONSTRAINT_NONE) {
        insides = long_enough;
    } else if (least > all->terms[insides].shortest) {
        insides = product_and(all, insides, long_enough);
    }
    insides = excluded != EXPRESSION_NOTHING ? product_minus(all, insides, excluded) : insides;
    Expression quote = expression_literal(all, "\"");
    Expression rest = expression_unit(all, expression_then(all, insides, quote));
    return expression_then(all, quote,
                           expression_within(all, rest, most + (most < EXPRESSION_UNBOUNDED)));
}

Expression strings_compile(SchemaCompiler *compiler, Constraint clause) {
    json_t *values = constraint_values(compiler, &clause);
    if (values == NULL) {
        return compile_shape(compiler, clause);
    }
    bool is_free = clause == CONSTRAINT_TRUE || json_object_size(values) == 0;
    Expression result = spell_all(
        compiler, values, is_free ? EXPRESSION_EMPTY : compile_shape(compiler, clause), false);
    json_decref(values);
    return result;
}

bool strings_meet(SchemaCompiler *compiler, Slice text, Constraint clause) {
    ConstraintClaim claim = claim_of(compiler, clause);
    bool is_denied = constraint_is_denial(clause);
    compiler->all->work++;
    if (claim.kind == CLAIM_VALUES) {
        return (json_object_getn(claim.value, text.data, text.length) != NULL) != is_denied;
    }
    if (claim.kind != CLAIM_ALL) {
        return matches(compiler->all, values_of_type(compiler, clause, TYPE_STRING, 0), text);
    }
    for (int32_t i = 0; i < claim.part_count && !compiler_has_stopped(compiler); i++) {
        if (strings_meet(compiler, text, claim_part(compiler, claim, i) ^ is_denied) == is_denied) {
            return is_denied;
        }
    }
    return !is_denied;
}
