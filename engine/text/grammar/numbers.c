#include "engine/text/grammar/numbers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "engine/text/grammar/edges.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/product.h"
#include "engine/text/grammar/sets.h"

enum {
    MAX_PLACES = 60,
    MAX_DIVISOR = 100000,
    DECIMAL_BYTES = 128,
};

// No number that we write is as large as the one, or as close to zero as the other.
static const double huge = 1e34;
static const double tiny = 1e-34;

static Expression digits(Expressions *all, int32_t least, int32_t most) {
    return expression_repeat(all, expression_bytes(all, '0', '9', true), least, most);
}

static Expression any_fraction(Expressions *all) {
    return expression_optional(all, expression_then(all, expression_literal(all, "."),
                                                    digits(all, 1, EXPRESSION_UNBOUNDED)));
}

// Writes a magnitude with the fewest places that give it back.
static void write_decimal(long double value, char text[DECIMAL_BYTES]) {
    for (int places = 0; places <= MAX_PLACES; places++) {
        snprintf(text, DECIMAL_BYTES, "%.*Lf", places, fabsl(value));
        if (strtod(text, NULL) == (double)fabsl(value)) {
            return;
        }
    }
}

// Magnitudes with no leading zero that are at least `bound`, or if `is_strict` above it.
static Expression at_least(Expressions *all, long double bound, bool is_strict) {
    char text[DECIMAL_BYTES];
    write_decimal(bound, text);
    int32_t length = (int32_t)strlen(text);
    int32_t whole = (int32_t)strcspn(text, ".");
    Expression more = digits(all, 0, EXPRESSION_UNBOUNDED);
    Expression fraction = any_fraction(all);

    // From the end back: what may follow once all before it has equalled the bound.
    Expression rest =
        is_strict ? EXPRESSION_SEQUENCE(all, more, expression_bytes(all, '1', '9', true), more)
                  : more;
    if (whole == length) {
        rest = expression_then(all, expression_literal(all, "."), rest);
        rest = is_strict ? rest : expression_optional(all, rest);
    }
    for (int32_t i = length - 1; i >= 0; i--) {
        rest = expression_then(all, expression_bytes(all, text[i], text[i], true), rest);
        if (i != whole) {
            int32_t left = whole - i - 1;
            Expression anything =
                left < 0 ? more : expression_then(all, digits(all, left, left), fraction);
            Expression higher = expression_bytes(all, text[i] + 1, '9', true);
            rest = expression_or(all, expression_then(all, higher, anything), rest);
        }
    }
    Expression longer =
        expression_then(all, digits(all, whole + 1, EXPRESSION_UNBOUNDED), fraction);
    return expression_or(all, longer, rest);
}

static Expression between(Expressions *all, Expression magnitudes, long double low,
                          long double high) {
    if (high < 0 || low > high) {
        return EXPRESSION_NOTHING;
    }
    if (low > 0) {
        magnitudes = product_and(all, magnitudes, at_least(all, low, false));
    }
    return high < huge ? product_minus(all, magnitudes, at_least(all, high, true)) : magnitudes;
}

// The least value that meets a lower bound. Readers take a number with a point as a double, so
// that value must be one too: 0.99999999999999999999 is not below 1 to them.
static long double least_allowed(long double bound, bool is_exclusive, bool is_integer) {
    bound = fminl(fmaxl(bound, -huge), huge);
    if (is_integer && fabsl(bound) < 0x1p63L + 1) {
        return is_exclusive ? floorl(bound) + 1 : ceill(bound);
    }
    double least = (double)bound;
    least = least < bound || (is_exclusive && least == bound) ? nextafter(least, INFINITY) : least;
    return least != 0 && fabs(least) < tiny ? copysign(tiny, least) : least;
}

static long double value_of(const json_t *number) {
    return json_is_integer(number) ? (long double)json_integer_value(number)
                                   : json_real_value(number);
}

// The greatest of the lower bounds. With a `sign` of -1, the negative of the least upper one.
static long double read_bounds(const SchemaCompiler *compiler, Constraint clause, int sign,
                               bool is_integer) {
    long double least = -INFINITY;
    FOR_EACH_CONJUNCT(part, compiler, clause) {
        ConstraintClaim claim = claim_of(compiler, part);
        bool is_denied = constraint_is_denial(part);
        if (claim.kind == ((sign > 0) != is_denied ? CLAIM_MINIMUM : CLAIM_MAXIMUM)) {
            least = fmaxl(least, least_allowed(sign * value_of(claim.value),
                                               claim.count != is_denied, is_integer));
        }
    }
    return least;
}

static Expression multiples_of(SchemaCompiler *compiler, ConstraintClaim claim) {
    double step = claim.kind == CLAIM_INTEGER ? 1 : json_number_value(claim.value);
    char text[DECIMAL_BYTES];
    write_decimal(fmin(fmax(step, tiny), huge), text);
    char *point = strchr(text, '.');
    size_t places = point != NULL ? strlen(point + 1) : 0;
    if (point != NULL) {
        memmove(point, point + 1, places + 1);
    }
    double divisor = strtod(text, NULL);
    if (divisor > MAX_DIVISOR || step < tiny) {
        compiler_refuse(compiler, claim.source, "has too many digits to be enforced");
        return EXPRESSION_NOTHING;
    }
    return expression_multiple(compiler->all, (int32_t)divisor, (int32_t)places);
}

static Expression any_exponent(Expressions *all) {
    Expression letter =
        expression_or(all, expression_literal(all, "e"), expression_literal(all, "E"));
    Expression sign =
        expression_or(all, expression_literal(all, "+"), expression_literal(all, "-"));
    return expression_optional(
        all, EXPRESSION_SEQUENCE(all, letter, expression_optional(all, sign), digits(all, 1, 2)));
}

static Expression spell_all(Expressions *all, json_t *decimals, Expression others) {
    FOR_EACH_MEMBER(decimal, number, decimals) {
        others = expression_or(all, sets_spell_number(all, slice_of(decimal)), others);
    }
    return others;
}

// With `is_exact`, a number that has a point is short enough for a double to tell it from others.
static Expression limit_length(Expressions *all, Expression magnitudes, bool is_integer,
                               bool is_exact) {
    if (is_integer || !is_exact) {
        return expression_within(all, magnitudes,
                                 is_integer ? GRAMMAR_MAX_INTEGER_DIGITS
                                            : GRAMMAR_MAX_NUMBER_CHARACTERS);
    }
    Expression whole = product_and(all, magnitudes, digits(all, 1, EXPRESSION_UNBOUNDED));
    return expression_or(all, expression_within(all, magnitudes, GRAMMAR_MAX_EXACT_CHARACTERS),
                         limit_length(all, whole, true, true));
}

// The numbers that meet all but the lists of allowed values.
static Expression compile_range(SchemaCompiler *compiler, Constraint clause) {
    Expressions *all = compiler->all;
    Constraint integer =
        constraint_claim(compiler, (ConstraintClaim){CLAIM_INTEGER, .type = TYPE_NUMBER});
    bool is_integer = constraint_and(compiler, clause, integer) == clause;
    bool is_exact = compiler->is_compared;
    Expression positive = expression_then(all, expression_bytes(all, '1', '9', true),
                                          digits(all, 0, EXPRESSION_UNBOUNDED));
    Expression magnitudes = expression_or(all, positive, expression_literal(all, "0"));
    magnitudes = is_integer ? magnitudes : expression_then(all, magnitudes, any_fraction(all));
    Expression excluded = EXPRESSION_NOTHING;
    FOR_EACH_CONJUNCT(part, compiler, clause) {
        ConstraintClaim claim = claim_of(compiler, part);
        bool is_denied = constraint_is_denial(part);
        if (claim.kind == CLAIM_VALUES && is_denied) {
            excluded = spell_all(all, claim.value, excluded);
            is_exact = true;
        } else if (claim.kind == CLAIM_MULTIPLE || part == constraint_not(integer)) {
            magnitudes = (is_denied ? product_minus : product_and)(all, magnitudes,
                                                                   multiples_of(compiler, claim));
            compiler_check_work(compiler, claim.source);
            is_exact |= is_denied;
        }
    }
    long double least = read_bounds(compiler, clause, 1, is_integer);
    long double most = -read_bounds(compiler, clause, -1, is_integer);
    Expression above = between(all, magnitudes, least, most);
    Expression below = least < 0 ? between(all, magnitudes, -most, -least) : EXPRESSION_NOTHING;
    if (excluded != EXPRESSION_NOTHING) {
        above = product_minus(all, above, excluded);
        below = product_minus(all, below, edges_follow(all, excluded, '-'));
    }
    below = expression_then(all, expression_literal(all, "-"),
                            limit_length(all, below, is_integer, is_exact));
    Expression plain = expression_or(all, below, limit_length(all, above, is_integer, is_exact));
    return clause == CONSTRAINT_TRUE && !is_exact ? expression_then(all, plain, any_exponent(all))
                                                  : plain;
}

// With the fewest digits that keep the value. The caller frees it.
static char *write_shortest(const json_t *number) {
    for (int digits = 15;; digits++) {
        char *text = json_dumps(number, JSON_ENCODE_ANY | JSON_REAL_PRECISION(digits));
        if (strtod(text, NULL) == json_number_value(number) || digits == 17) {
            return text;
        }
        free(text);
    }
}

char *numbers_write(const json_t *number) {
    long double value = value_of(number);
    if (value != 0 && (fabsl(value) >= huge || fabsl(value) < tiny)) {
        return write_shortest(number);
    }
    char text[DECIMAL_BYTES];
    write_decimal(value, text);
    return memory_format("%s%s", value < 0 ? "-" : "", text);
}

Expression numbers_compile(SchemaCompiler *compiler, Constraint clause) {
    Expressions *all = compiler->all;
    json_auto_t *values = constraint_values(compiler, &clause);
    Expression range = compile_range(compiler, clause);
    if (values == NULL) {
        return range;
    }
    bool is_free = clause == CONSTRAINT_TRUE && !compiler->is_compared;
    Expression result = EXPRESSION_NOTHING;
    FOR_EACH_MEMBER(decimal, number, values) {
        AUTO_FREE char *given = write_shortest(number);
        const char *spellings[] = {decimal, given};
        size_t count = strcmp(decimal, given) != 0 ? 2 : 1;
        for (size_t i = 0; i < count && !compiler_has_stopped(compiler); i++) {
            if (is_free || edges_match(all, range, slice_of(spellings[i]))) {
                result = expression_or(all, expression_literal(all, spellings[i]), result);
            }
        }
    }
    return result;
}
