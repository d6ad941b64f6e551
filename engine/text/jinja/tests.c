// The tests, as in `x is defined`.
#include "engine/text/jinja/builtins.h"

#define KIND(name) (1 << VALUE_##name)
// Python can take the length of these and index them, and Jinja asks no more of a sequence.
#define SEQUENCES (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(DICT))

// The variant is a set of kinds.
static Value test_kind(const BuiltinCall *call) {
    return BOOLEAN(call->builtin->variant & (1 << call->subject.kind));
}

// The variant is the boolean.
static Value test_boolean(const BuiltinCall *call) {
    return BOOLEAN(call->subject.kind == VALUE_BOOLEAN &&
                   call->subject.integer == call->builtin->variant);
}

// The variant is the operator.
static Value test_operator(const BuiltinCall *call) {
    return jinja_operate(call->run, (Operator)call->builtin->variant, call->subject,
                         jinja_required_argument(call, 0));
}

// The variant is the remainder, and the divisor is 2 unless it is given.
static Value test_remainder(const BuiltinCall *call) {
    Value divisor = jinja_argument(call, 0, INTEGER(2));
    Value remainder = jinja_operate(call->run, OPERATOR_MODULO, call->subject, divisor);
    return BOOLEAN(jinja_equal(call->run, remainder, INTEGER(call->builtin->variant)));
}

// Templates use it for `true`, `false` and `none`, where identity is kind and value.
static Value test_same(const BuiltinCall *call) {
    Value other = jinja_required_argument(call, 0);
    return BOOLEAN(call->subject.kind == other.kind &&
                   jinja_equal(call->run, call->subject, other));
}

const Builtin jinja_tests[] = {
    {"defined", test_kind, {0}, ~KIND(UNDEFINED)},
    {"undefined", test_kind, {0}, KIND(UNDEFINED)},
    {"none", test_kind, {0}, KIND(NONE)},
    {"boolean", test_kind, {0}, KIND(BOOLEAN)},
    {"integer", test_kind, {0}, KIND(INTEGER)},
    {"float", test_kind, {0}, KIND(FLOAT)},
    {"number", test_kind, {0}, KIND(BOOLEAN) | KIND(INTEGER) | KIND(FLOAT)},
    {"string", test_kind, {0}, KIND(STRING)},
    {"mapping", test_kind, {0}, KIND(DICT)},
    {"sequence", test_kind, {0}, SEQUENCES},
    {"iterable", test_kind, {0}, SEQUENCES},
    {"callable", test_kind, {0}, KIND(UNDEFINED) | KIND(MACRO) | KIND(FUNCTION) | KIND(METHOD)},
    {"true", test_boolean, {0}, true},
    {"false", test_boolean, {0}, false},
    {"even", test_remainder, {0}, 0},
    {"odd", test_remainder, {0}, 1},
    {"divisibleby", test_remainder, {"num"}, 0},
    {"sameas", test_same, {"other"}, 0},
    {"in", test_operator, {"seq"}, OPERATOR_IN},
    {"==", test_operator, {"other"}, OPERATOR_EQUAL},
    {"eq", test_operator, {"other"}, OPERATOR_EQUAL},
    {"equalto", test_operator, {"other"}, OPERATOR_EQUAL},
    {"!=", test_operator, {"other"}, OPERATOR_NOT_EQUAL},
    {"ne", test_operator, {"other"}, OPERATOR_NOT_EQUAL},
    {"<", test_operator, {"other"}, OPERATOR_LESS},
    {"lt", test_operator, {"other"}, OPERATOR_LESS},
    {"lessthan", test_operator, {"other"}, OPERATOR_LESS},
    {"<=", test_operator, {"other"}, OPERATOR_AT_MOST},
    {"le", test_operator, {"other"}, OPERATOR_AT_MOST},
    {">", test_operator, {"other"}, OPERATOR_GREATER},
    {"gt", test_operator, {"other"}, OPERATOR_GREATER},
    {"greaterthan", test_operator, {"other"}, OPERATOR_GREATER},
    {">=", test_operator, {"other"}, OPERATOR_AT_LEAST},
    {"ge", test_operator, {"other"}, OPERATOR_AT_LEAST},
    {0},
};
