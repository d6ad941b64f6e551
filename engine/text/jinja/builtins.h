// Filters, tests, methods and functions: how they are found and called. Each family's file ends
// with its table, and the name and parameters in a row are Jinja's or Python's own.
#pragma once

#include "engine/text/jinja/operations.h"

typedef struct {
    Slice keyword; // Empty for an argument given by position.
    Value value;
} Argument;

typedef struct {
    Run *run;
    const Builtin *builtin;
    Value subject; // What stands before the `|`, the `is` or the `.`.
    const Argument *arguments;
    size_t count;
} BuiltinCall;

enum {
    JINJA_PARAMETER_LIMIT = 4
};

struct Builtin {
    const char *name;
    Value (*function)(const BuiltinCall *call);
    // "*" takes any further arguments. "filter" and "test" take the name of one.
    const char *parameters[JINJA_PARAMETER_LIMIT];
    int variant; // Tells apart the rows that share a function.
};

// Each ends with a row that has no name.
extern const Builtin jinja_filters[];
extern const Builtin jinja_list_filters[];
extern const Builtin jinja_tests[];
extern const Builtin jinja_string_methods[];
extern const Builtin jinja_dict_methods[];
extern const Builtin jinja_refused_methods[];
extern const Builtin jinja_functions[];

typedef enum {
    FAMILY_FILTER,
    FAMILY_TEST,
    FAMILY_METHOD
} BuiltinKind;

// Each jinja_find function returns NULL if there is none of that name.
const Builtin *jinja_find_builtin(const Builtin *table, Slice name);
const Builtin *jinja_find_method(ValueKind kind, Slice name);

// These two fail for what is not supported, and name it.
const Builtin *jinja_require(Run *run, BuiltinKind family, Slice name);
void jinja_check_call(const BuiltinCall *call);

// Calls the subject's method of that name, whatever `call->builtin` is.
Value jinja_call_method(const BuiltinCall *call, Slice name);

// The argument at `position` or with `keyword`, or NULL.
const Value *jinja_find_argument(const BuiltinCall *call, size_t position, Slice keyword);
// The argument for the builtin's parameter number `position`, or else `fallback`.
Value jinja_argument(const BuiltinCall *call, size_t position, Value fallback);
// The argument for a parameter that must be given.
Value jinja_required_argument(const BuiltinCall *call, size_t position);
// False unless it is given.
bool jinja_flag_argument(const BuiltinCall *call, size_t position);

// The methods that are filters too. They work on the subject as it prints.
Value jinja_method_strip(const BuiltinCall *call);
Value jinja_method_replace(const BuiltinCall *call);
Value jinja_method_change_case(const BuiltinCall *call);
// The filter that is a method too, with its subject and its first argument swapped.
Value jinja_filter_join(const BuiltinCall *call);
// As by Python's splitlines().
List jinja_split_lines(Run *run, String string);
