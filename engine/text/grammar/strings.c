// A schema's strings: patterns, formats and lengths.
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/characters.h"
#include "engine/text/grammar/keywords.h"
#include "engine/text/grammar/product.h"
#include "engine/text/grammar/regex.h"

// RFC 3339, less the year 0 and leap seconds, which most parsers refuse.
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DAY_OF_ANY_YEAR                                                                            \
    "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY_OF_ANY_YEAR "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define HOUR_AND_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_AND_MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" HOUR_AND_MINUTE ")"
#define DAYS "(\\d+D|\\d+M(\\d+D)?|\\d+Y(\\d+M(\\d+D)?)?)"
#define HOURS "T(\\d+S|\\d+M(\\d+S)?|\\d+H(\\d+M(\\d+S)?)?)"

#define LABEL "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"
#define HEX "[0-9A-Fa-f]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"

// Eight groups, of which the last two may be an IPv4 address, and "::" stands for one or more.
#define GROUP HEX "{1,4}"
#define LAST_TWO "(" GROUP ":" GROUP "|" IPV4 ")"
#define BEFORE_GAP(more) "((" GROUP ":){0," #more "}" GROUP ")?::"
#define GROUPS(count) "(" GROUP ":){" #count "}"
// clang-format off
#define IPV6                                                                                       \
    "(" GROUPS(6) "|::" GROUPS(5) "|" BEFORE_GAP(0) GROUPS(4) "|" BEFORE_GAP(1) GROUPS(3) "|"      \
    BEFORE_GAP(2) GROUPS(2) "|" BEFORE_GAP(3) GROUPS(1) "|" BEFORE_GAP(4) ")" LAST_TWO "|"         \
    BEFORE_GAP(5) GROUP "|" BEFORE_GAP(6)
// clang-format on

static const struct {
    const char *name;
    const char *pattern;
    int32_t longest;
} formats[] = {
    {"date", DATE, EXPRESSION_UNBOUNDED},
    {"time", TIME, EXPRESSION_UNBOUNDED},
    {"date-time", DATE "T" TIME, EXPRESSION_UNBOUNDED},
    {"duration", "P(" DAYS "(" HOURS ")?|" HOURS "|\\d+W)", 64},
    {"email", ATOM "(\\." ATOM ")*@" LABEL "(\\." LABEL ")+", 254},
    {"hostname", LABEL "(\\." LABEL ")*", 253},
    {"ipv4", IPV4, EXPRESSION_UNBOUNDED},
    {"ipv6", IPV6, EXPRESSION_UNBOUNDED},
    {"uuid", HEX "{8}(-" HEX "{4}){3}-" HEX "{12}", EXPRESSION_UNBOUNDED},
};

Expression keyword_quote(Expressions *all, Expression insides, int32_t most) {
    Expression quote = expression_literal(all, "\"");
    Expression rest = expression_unit(all, expression_then(all, insides, quote));
    return expression_then(all, quote,
                           expression_within(all, rest, most + (most < EXPRESSION_UNBOUNDED)));
}

// This and the next may lower `most`.
static Status compile_format(const SchemaCompiler *compiler, const json_t *name, int32_t *most,
                             Expression *expression) {
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        if (json_is_string(name) && slice_equal(field_slice(name), slice_of(formats[i].name))) {
            *most = MIN(*most, formats[i].longest);
            return regex_compile(compiler->all, slice_of(formats[i].pattern), REGEX_WHOLE,
                                 SPELLING_JSON, expression, most, compiler->error);
        }
    }
    return error_set(compiler->error, STATUS_UNSUPPORTED,
                     "cannot be enforced: it must be date, time, date-time, duration, email, "
                     "hostname, ipv4, ipv6 or uuid");
}

static Status compile_pattern(const SchemaCompiler *compiler, const json_t *pattern, int32_t *most,
                              Expression *expression) {
    if (!json_is_string(pattern)) {
        return error_set(compiler->error, STATUS_INVALID, "must be a string");
    }
    return regex_compile(compiler->all, field_slice(pattern), REGEX_SEARCH, SPELLING_JSON,
                         expression, most, compiler->error);
}

Status keywords_of_string(SchemaCompiler *compiler, const json_t *schema, Expression *expression) {
    Expressions *all = compiler->all;
    const json_t *format = keyword_get(schema, "format");
    const json_t *pattern = keyword_get(schema, "pattern");
    int32_t least = 0;
    int32_t most = EXPRESSION_UNBOUNDED;
    TRY(keyword_count(compiler, schema, "minLength", &least));
    TRY(keyword_count(compiler, schema, "maxLength", &most));
    Expression long_enough =
        expression_repeat(all, compiler->character, least, EXPRESSION_UNBOUNDED);
    Expression insides = long_enough;
    if (format != NULL) {
        TRY(keyword_blame(compiler, "format", compile_format(compiler, format, &most, &insides)));
    }
    if (pattern != NULL) {
        Expression matches = EXPRESSION_NOTHING;
        TRY(keyword_blame(compiler, "pattern",
                          compile_pattern(compiler, pattern, &most, &matches)));
        insides = format != NULL ? product_and(all, insides, matches) : matches;
    }
    if (insides != long_enough && least > all->terms[insides].shortest) {
        insides = product_and(all, insides, long_enough);
        TRY(keyword_blame(compiler, "minLength", product_check_work(all, compiler->error)));
    }
    *expression = keyword_quote(all, insides, most);
    return STATUS_OK;
}
