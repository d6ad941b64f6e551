#include <math.h>

#include "engine/text/jinja/operations.h"

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    bool overflows = false;
    for (*result = 1; exponent > 0 && !overflows; exponent /= 2) {
        overflows = (exponent % 2 == 1 && __builtin_mul_overflow(*result, base, result)) ||
                    (exponent > 1 && __builtin_mul_overflow(base, base, &base));
    }
    return overflows;
}

static int64_t integer_arithmetic(Run *run, Operator operation, int64_t left, int64_t right) {
    int64_t result = 0;
    bool overflows = false;
    if (operation == OPERATOR_ADD) {
        overflows = __builtin_add_overflow(left, right, &result);
    } else if (operation == OPERATOR_SUBTRACT) {
        overflows = __builtin_sub_overflow(left, right, &result);
    } else if (operation == OPERATOR_MULTIPLY) {
        overflows = __builtin_mul_overflow(left, right, &result);
    } else if (operation == OPERATOR_POWER) {
        overflows = power_overflows(left, right, &result);
    } else if (left == INT64_MIN && right == -1) {
        overflows = true;
    } else { // Python rounds a quotient down, and C towards zero.
        bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
        result = operation == OPERATOR_MODULO ? left % right + (rounded_up ? right : 0)
                                              : left / right - rounded_up;
    }
    if (overflows) {
        jinja_fail(run, "an integer does not fit in 64 bits");
    }
    return result;
}

static double real_modulo(double left, double right) {
    double rest = fmod(left, right);
    return rest != 0 && (rest < 0) != (right < 0) ? rest + right : copysign(rest, right);
}

static double real_arithmetic(Operator operation, double left, double right) {
    switch (operation) {
    case OPERATOR_ADD:
        return left + right;
    case OPERATOR_SUBTRACT:
        return left - right;
    case OPERATOR_MULTIPLY:
        return left * right;
    case OPERATOR_DIVIDE:
        return left / right;
    case OPERATOR_FLOOR_DIVIDE:
        return round((left - real_modulo(left, right)) / right);
    case OPERATOR_MODULO:
        return real_modulo(left, right);
    default:
        return pow(left, right);
    }
}

static Value arithmetic(Run *run, Operator operation, Value left, Value right) {
    double left_real = jinja_as_real(run, left);
    double right_real = jinja_as_real(run, right);
    if (right_real == 0 && operation >= OPERATOR_DIVIDE && operation <= OPERATOR_MODULO) {
        jinja_fail(run, "division by zero");
    }
    bool fractional =
        operation == OPERATOR_DIVIDE || (operation == OPERATOR_POWER && right_real < 0);
    if (jinja_is_integer(left) && jinja_is_integer(right) && !fractional) {
        return INTEGER(integer_arithmetic(run, operation, left.integer, right.integer));
    }
    double result = real_arithmetic(operation, left_real, right_real);
    if (!isfinite(result)) {
        jinja_fail(run, "a result is not a finite number");
    }
    return FLOAT(result);
}

static bool is_sequence(Value value) {
    return value.kind == VALUE_STRING || value.kind == VALUE_LIST;
}

static Value add(Run *run, Value left, Value right) {
    if (!is_sequence(left)) {
        return arithmetic(run, OPERATOR_ADD, left, right);
    }
    if (right.kind != left.kind) {
        jinja_expected(run, jinja_describe(left), right);
    }
    if (left.kind == VALUE_STRING) {
        jinja_append(run, &left.string, right.string);
    } else {
        jinja_list_extend(run, &left.list, right.list);
    }
    return left;
}

static Value repeat(Run *run, Value sequence, int64_t times) {
    Value result = sequence.kind == VALUE_STRING ? STRING((String){0})
                                                 : LIST((List){.style = sequence.list.style});
    for (; times > 0; times--) {
        jinja_spend(run, 1);
        result = add(run, result, sequence);
    }
    return result;
}

static Value multiply(Run *run, Value left, Value right) {
    if (is_sequence(left)) {
        return repeat(run, left, jinja_as_integer(run, right));
    }
    if (is_sequence(right)) {
        return repeat(run, right, jinja_as_integer(run, left));
    }
    return arithmetic(run, OPERATOR_MULTIPLY, left, right);
}

static int compare(Run *run, Value left, Value right) {
    if (!jinja_is_number(left) && !is_sequence(left)) {
        jinja_expected(run, "a value that has an order", left);
    }
    if (jinja_is_number(left) ? !jinja_is_number(right) : right.kind != left.kind) {
        jinja_expected(run, jinja_describe(left), right);
    }
    return jinja_order(run, left, right);
}

static bool contains(Run *run, Value container, Value item) {
    if (container.kind == VALUE_STRING) {
        return jinja_find(run, container.string, jinja_as_string(run, item), &(size_t){0});
    }
    if (container.kind == VALUE_DICT) {
        return jinja_dict_find(run, container.dict, item) != NULL;
    }
    List list = jinja_iterate(run, container);
    for (size_t index = 0; index < list.count; index++) {
        if (jinja_equal(run, list.items[index], item)) {
            return true;
        }
    }
    return false;
}

Value jinja_operate(Run *run, Operator operation, Value left, Value right) {
    switch (operation) {
    case OPERATOR_ADD:
        return add(run, left, right);
    case OPERATOR_MULTIPLY:
        return multiply(run, left, right);
    case OPERATOR_CONCATENATE:
        return add(run, STRING(jinja_print(run, left)), STRING(jinja_print(run, right)));
    case OPERATOR_EQUAL:
        return BOOLEAN(jinja_equal(run, left, right));
    case OPERATOR_NOT_EQUAL:
        return BOOLEAN(!jinja_equal(run, left, right));
    case OPERATOR_LESS:
        return BOOLEAN(compare(run, left, right) < 0);
    case OPERATOR_AT_MOST:
        return BOOLEAN(compare(run, left, right) <= 0);
    case OPERATOR_GREATER:
        return BOOLEAN(compare(run, left, right) > 0);
    case OPERATOR_AT_LEAST:
        return BOOLEAN(compare(run, left, right) >= 0);
    case OPERATOR_IN:
        return BOOLEAN(contains(run, right, left));
    case OPERATOR_NOT_IN:
        return BOOLEAN(!contains(run, right, left));
    default:
        return arithmetic(run, operation, left, right);
    }
}
