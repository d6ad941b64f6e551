// The filters that work on one value. Those that work through a list are in list_filters.c.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/text/jinja/builtins.h"

static Value filter_default(const BuiltinCall *call) {
    bool absent = call->subject.kind == VALUE_UNDEFINED ||
                  (jinja_flag_argument(call, 1) && !jinja_truth(call->subject));
    return absent ? jinja_argument(call, 0, jinja_word("")) : call->subject;
}

static Value filter_length(const BuiltinCall *call) {
    return INTEGER(jinja_length(call->run, call->subject));
}

static Value filter_string(const BuiltinCall *call) {
    return STRING(jinja_print(call->run, call->subject));
}

// One level of indentation, from a string or a number of spaces.
static String indentation(Run *run, Value width) {
    if (width.kind != VALUE_STRING) {
        width = jinja_operate(run, OPERATOR_MULTIPLY, jinja_word(" "), width);
    }
    return width.string;
}

static Value filter_indent(const BuiltinCall *call) {
    Run *run = call->run;
    String indent = indentation(run, jinja_argument(call, 0, INTEGER(4)));
    String text = jinja_as_string(run, call->subject);
    jinja_append_text(run, &text, "\n"); // So that a last, empty line counts.
    List lines = jinja_split_lines(run, text);
    String result = {0};
    for (size_t index = 0; index < lines.count; index++) {
        String line = lines.items[index].string;
        if (index > 0) { // Any line break becomes a line feed, with the mark that it had.
            bool untrusted = jinja_untrusted_at(text, (size_t)(line.data - text.data) - 1);
            jinja_append_character(run, &result, '\n', untrusted);
        }
        if (index == 0 ? jinja_flag_argument(call, 1)
                       : line.length > 0 || jinja_flag_argument(call, 2)) {
            jinja_append(run, &result, indent);
        }
        jinja_append(run, &result, line);
    }
    return STRING(result);
}

// transformers' own, which is json.dumps.
static Value filter_tojson(const BuiltinCall *call) {
    Run *run = call->run;
    JsonLayout layout = {.ascii = jinja_flag_argument(call, 0),
                         .sort_keys = jinja_flag_argument(call, 3),
                         .comma = jinja_word(", ").string,
                         .colon = jinja_word(": ").string};
    Value width = jinja_argument(call, 1, NONE);
    String indent = {0};
    if (width.kind != VALUE_NONE) {
        indent = indentation(run, width);
        layout.indent = &indent;
        layout.comma = jinja_word(",").string;
    }
    Value separators = jinja_argument(call, 2, NONE);
    if (separators.kind != VALUE_NONE) {
        layout.comma = jinja_as_string(run, jinja_item(run, separators, INTEGER(0)));
        layout.colon = jinja_as_string(run, jinja_item(run, separators, INTEGER(1)));
    }
    return STRING(jinja_print_json(run, call->subject, &layout));
}

// The number that a value is or spells in decimal, or else undefined.
static Value read_number(Run *run, Value value) {
    if (value.kind == VALUE_UNDEFINED) {
        jinja_expected(run, "a number or a string", value);
    }
    if (value.kind != VALUE_STRING) {
        return jinja_is_number(value) ? value : UNDEFINED;
    }
    const char *text = jinja_terminate(run, jinja_strip(run, value.string, NULL, SIDE_BOTH));
    char *end = NULL;
    long long integer = strtoll(text, &end, 10);
    if (end != text && *end == '\0' && integer > INT64_MIN && integer < INT64_MAX) {
        return INTEGER(integer);
    }
    double real = strtod(text, &end);
    bool whole = end != text && *end == '\0' && strpbrk(text, "xX") == NULL;
    return whole && isfinite(real) ? FLOAT(real) : UNDEFINED;
}

static Value filter_int(const BuiltinCall *call) {
    Value number = read_number(call->run, call->subject);
    if (number.kind == VALUE_UNDEFINED) {
        return jinja_argument(call, 0, INTEGER(0));
    }
    if (number.kind == VALUE_FLOAT && fabs(number.real) >= 0x1p63) {
        jinja_fail(call->run, "an integer does not fit in 64 bits");
    }
    return number.kind == VALUE_FLOAT ? INTEGER(number.real) : INTEGER(number.integer);
}

static Value filter_float(const BuiltinCall *call) {
    Value number = read_number(call->run, call->subject);
    return number.kind == VALUE_UNDEFINED ? jinja_argument(call, 0, FLOAT(0))
                                          : FLOAT(jinja_as_real(call->run, number));
}

static Value filter_abs(const BuiltinCall *call) {
    bool negative = jinja_as_real(call->run, call->subject) < 0;
    return jinja_operate(call->run, negative ? OPERATOR_SUBTRACT : OPERATOR_ADD, INTEGER(0),
                         call->subject);
}

// Jinja has no such filter, but refuses only on reaching it. DeepSeek's templates have it in the
// branch for a call whose arguments are still a string.
static Value filter_from_json(const BuiltinCall *call) {
    jinja_fail(call->run, "there is no filter 'from_json': give the template an object");
}

const Builtin jinja_filters[] = {
    {"abs", filter_abs, {0}, 0},
    {"capitalize", jinja_method_change_case, {0}, CASE_CAPITAL},
    {"count", filter_length, {0}, 0},
    {"d", filter_default, {"default_value", "boolean"}, 0},
    {"default", filter_default, {"default_value", "boolean"}, 0},
    {"float", filter_float, {"default"}, 0},
    {"from_json", filter_from_json, {0}, 0},
    {"indent", filter_indent, {"width", "first", "blank"}, 0},
    {"int", filter_int, {"default"}, 0},
    {"length", filter_length, {0}, 0},
    {"lower", jinja_method_change_case, {0}, CASE_LOWER},
    {"replace", jinja_method_replace, {"old", "new", "count"}, 0},
    {"safe", filter_string, {0}, 0},
    {"string", filter_string, {0}, 0},
    {"title", jinja_method_change_case, {0}, CASE_JINJA_TITLE},
    {"tojson", filter_tojson, {"ensure_ascii", "indent", "separators", "sort_keys"}, 0},
    {"trim", jinja_method_strip, {"chars"}, SIDE_BOTH},
    {"upper", jinja_method_change_case, {0}, CASE_UPPER},
    {0},
};
