#include "engine/text/jinja/builtins.h"

#include <string.h>

static bool is_named(Slice name, const char *spelling) {
    return name.length > 0 && name.data[0] == spelling[0] && slice_equal(name, slice_of(spelling));
}

const Builtin *jinja_find_builtin(const Builtin *table, Slice name) {
    while (table->name != NULL && !is_named(name, table->name)) {
        table++;
    }
    return table->name != NULL ? table : NULL;
}

const Builtin *jinja_find_method(ValueKind kind, Slice name) {
    if (kind == VALUE_STRING) {
        return jinja_find_builtin(jinja_string_methods, name);
    }
    return kind == VALUE_DICT ? jinja_find_builtin(jinja_dict_methods, name) : NULL;
}

const Builtin *jinja_require(Run *run, BuiltinKind family, Slice name) {
    static const struct {
        const char *noun;
        const Builtin *tables[4];
    } families[] = {
        [FAMILY_FILTER] = {"filter", {jinja_filters, jinja_list_filters}},
        [FAMILY_TEST] = {"test", {jinja_tests}},
        [FAMILY_METHOD] = {"method",
                           {jinja_string_methods, jinja_dict_methods, jinja_refused_methods}},
    };
    for (const Builtin *const *table = families[family].tables; *table != NULL; table++) {
        const Builtin *builtin = jinja_find_builtin(*table, name);
        if (builtin != NULL) {
            return builtin;
        }
    }
    jinja_lack(run, "the %s '%.*s'", families[family].noun, QUOTED(name));
}

// The parameter that takes the argument at `position`, or NULL.
static const char *parameter_for(const BuiltinCall *call, size_t position) {
    Slice keyword = call->arguments[position].keyword;
    const char *const *parameters = call->builtin->parameters;
    for (size_t index = 0; index < JINJA_PARAMETER_LIMIT && parameters[index] != NULL; index++) {
        bool matches =
            keyword.length > 0 ? is_named(keyword, parameters[index]) : index == position;
        if (matches || strcmp(parameters[index], "*") == 0) {
            return parameters[index];
        }
    }
    return NULL;
}

void jinja_check_call(const BuiltinCall *call) {
    for (size_t position = 0; position < call->count; position++) {
        const char *parameter = parameter_for(call, position);
        Argument argument = call->arguments[position];
        if (parameter == NULL && argument.keyword.length > 0) {
            jinja_lack(call->run, "the argument '%.*s' of '%s'", QUOTED(argument.keyword),
                       call->builtin->name);
        }
        if (parameter == NULL) {
            jinja_lack(call->run, "argument %zu of '%s'", position + 1, call->builtin->name);
        }
        bool is_test = strcmp(parameter, "test") == 0;
        if (argument.value.kind == VALUE_STRING && (is_test || strcmp(parameter, "filter") == 0)) {
            jinja_require(call->run, is_test ? FAMILY_TEST : FAMILY_FILTER,
                          jinja_bytes(argument.value.string));
        }
    }
}

Value jinja_call_method(const BuiltinCall *call, Slice name) {
    BuiltinCall bound = *call;
    bound.builtin = jinja_find_method(call->subject.kind, name);
    if (bound.builtin == NULL) {
        bound.builtin = jinja_find_builtin(jinja_refused_methods, name);
    }
    if (call->subject.kind == VALUE_UNDEFINED) {
        jinja_expected(call->run, "a value with methods", call->subject);
    }
    if (bound.builtin == NULL) {
        jinja_fail(call->run, "%s has no method '%.*s'", jinja_describe(call->subject),
                   QUOTED(name));
    }
    return bound.builtin->function(&bound);
}

const Value *jinja_find_argument(const BuiltinCall *call, size_t position, Slice keyword) {
    for (size_t index = 0; index < call->count; index++) {
        const Argument *argument = &call->arguments[index];
        if (argument->keyword.length > 0 ? slice_equal(argument->keyword, keyword)
                                         : index == position) {
            return &argument->value;
        }
    }
    return NULL;
}

static const Value *find_parameter(const BuiltinCall *call, size_t position) {
    const char *name = call->builtin->parameters[position];
    return name != NULL ? jinja_find_argument(call, position, slice_of(name)) : NULL;
}

Value jinja_argument(const BuiltinCall *call, size_t position, Value fallback) {
    const Value *given = find_parameter(call, position);
    return given != NULL ? *given : fallback;
}

Value jinja_required_argument(const BuiltinCall *call, size_t position) {
    const Value *given = find_parameter(call, position);
    if (given == NULL) {
        jinja_fail(call->run, "'%s' needs its argument '%s'", call->builtin->name,
                   call->builtin->parameters[position]);
    }
    return *given;
}

bool jinja_flag_argument(const BuiltinCall *call, size_t position) {
    return jinja_truth(jinja_argument(call, position, BOOLEAN(false)));
}
