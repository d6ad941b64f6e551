// What can be done with values.
#pragma once

#include "engine/text/jinja/value.h"

// operators.c: Python's binary operators.

typedef enum {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_MODULO,
    OPERATOR_POWER,
    OPERATOR_CONCATENATE,
    OPERATOR_EQUAL,
    OPERATOR_NOT_EQUAL,
    OPERATOR_LESS,
    OPERATOR_AT_MOST,
    OPERATOR_GREATER,
    OPERATOR_AT_LEAST,
    OPERATOR_IN,
    OPERATOR_NOT_IN,
} Operator;

Value jinja_operate(Run *run, Operator operation, Value left, Value right);

// access.c: reaching into a value. What is absent is undefined; reaching into that is a failure.

// `subject.name`, which prefers a method to a dict's entry.
Value jinja_attribute(Run *run, Value subject, Value name);
// `subject[key]`, which prefers a dict's entry to a method.
Value jinja_item(Run *run, Value subject, Value key);
// `subject[start:stop:step]`. Any of the three may be none.
Value jinja_slice(Run *run, Value subject, Value start, Value stop, Value step);
// What a loop over it would count.
size_t jinja_length(Run *run, Value value);

// print.c: values as text, as Python writes them. A string's bytes keep their marks, escaped or
// not. Numbers, and the quotes and brackets around values, are trusted.

// The settings of Python's json.dumps.
typedef struct {
    bool ascii;
    bool sort_keys;
    const String *indent; // NULL for one line.
    String comma;
    String colon;
} JsonLayout;

// As by str().
String jinja_print(Run *run, Value value);
String jinja_print_json(Run *run, Value value, const JsonLayout *layout);
