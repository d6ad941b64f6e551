// A schema's numbers. Bounds are compared digit by digit, so a bounded number has no exponent.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/text/grammar/keywords.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/product.h"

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

// Raises `least` to the schema's lower bounds. With a `sign` of -1, the bounds are upper ones and
// `least` is the negative of the most.
static Status read_bounds(const SchemaCompiler *compiler, const json_t *schema, int sign,
                          bool is_integer, long double *least) {
    const char *names[] = {sign > 0 ? "minimum" : "maximum",
                           sign > 0 ? "exclusiveMinimum" : "exclusiveMaximum"};
    for (int is_exclusive = 0; is_exclusive < 2; is_exclusive++) {
        const json_t *value = keyword_get(schema, names[is_exclusive]);
        if (value != NULL && !json_is_number(value)) {
            return keyword_refuse(compiler, names[is_exclusive], "must be a number");
        }
        if (value != NULL) {
            long double bound = json_is_integer(value) ? (long double)json_integer_value(value)
                                                       : json_real_value(value);
            *least = fmaxl(*least, least_allowed(sign * bound, is_exclusive, is_integer));
        }
    }
    return STATUS_OK;
}

static Status keep_multiples(const SchemaCompiler *compiler, const json_t *step,
                             Expression *magnitudes) {
    if (json_number_value(step) <= 0) {
        return error_set(compiler->error, STATUS_INVALID, "must be a number above 0");
    }
    char text[DECIMAL_BYTES];
    write_decimal(fmin(fmax(json_number_value(step), tiny), huge), text);
    char *point = strchr(text, '.');
    size_t places = point != NULL ? strlen(point + 1) : 0;
    if (point != NULL) {
        memmove(point, point + 1, places + 1);
    }
    double divisor = strtod(text, NULL);
    if (divisor > MAX_DIVISOR || json_number_value(step) < tiny) {
        return error_set(compiler->error, STATUS_UNSUPPORTED, "has too many digits to be enforced");
    }
    Expressions *all = compiler->all;
    *magnitudes =
        product_and(all, *magnitudes, expression_multiple(all, (int32_t)divisor, (int32_t)places));
    return product_check_work(all, compiler->error);
}

static Expression any_exponent(Expressions *all) {
    Expression letter =
        expression_or(all, expression_literal(all, "e"), expression_literal(all, "E"));
    Expression sign =
        expression_or(all, expression_literal(all, "+"), expression_literal(all, "-"));
    return expression_optional(
        all, EXPRESSION_SEQUENCE(all, letter, expression_optional(all, sign), digits(all, 1, 2)));
}

Status keywords_of_number(SchemaCompiler *compiler, const json_t *schema, bool is_integer,
                          Expression *expression) {
    Expressions *all = compiler->all;
    const json_t *step = keyword_get(schema, "multipleOf");
    long double least = -INFINITY;
    long double minus_most = -INFINITY;
    TRY(read_bounds(compiler, schema, 1, is_integer, &least));
    TRY(read_bounds(compiler, schema, -1, is_integer, &minus_most));

    Expression positive = expression_then(all, expression_bytes(all, '1', '9', true),
                                          digits(all, 0, EXPRESSION_UNBOUNDED));
    Expression magnitudes = expression_or(all, positive, expression_literal(all, "0"));
    if (!is_integer) {
        magnitudes = expression_then(all, magnitudes, any_fraction(all));
    }
    if (step != NULL) {
        TRY(keyword_blame(compiler, "multipleOf", keep_multiples(compiler, step, &magnitudes)));
    }
    int32_t longest = is_integer ? GRAMMAR_MAX_INTEGER_DIGITS : GRAMMAR_MAX_NUMBER_CHARACTERS;
    Expression above =
        expression_within(all, between(all, magnitudes, least, -minus_most), longest);
    Expression below =
        least < 0 ? between(all, magnitudes, minus_most, -least) : EXPRESSION_NOTHING;
    below =
        expression_then(all, expression_literal(all, "-"), expression_within(all, below, longest));
    *expression = expression_or(all, below, above);
    if (!is_integer && step == NULL && isinf(least) && isinf(minus_most)) {
        *expression = expression_then(all, *expression, any_exponent(all));
    }
    return STATUS_OK;
}
