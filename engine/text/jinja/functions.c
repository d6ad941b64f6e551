// The global functions: Jinja's, and the two that transformers adds.
#include <time.h>

#include "engine/text/jinja/builtins.h"

enum {
    RANGE_LIMIT = 100000,
    DATE_LIMIT = 256
}; // The first is that of Jinja's sandbox.

static Value function_range(const BuiltinCall *call) {
    Run *run = call->run;
    bool has_start = call->count > 1;
    int64_t at = has_start ? jinja_as_integer(run, jinja_required_argument(call, 0)) : 0;
    int64_t stop = jinja_as_integer(run, jinja_required_argument(call, has_start ? 1 : 0));
    int64_t step = jinja_as_integer(run, jinja_argument(call, 2, INTEGER(1)));
    if (step == 0) {
        jinja_fail(run, "a range's step is zero");
    }
    List numbers = {0};
    for (bool overflowed = false; !overflowed && (step > 0 ? at < stop : at > stop);) {
        if (numbers.count == RANGE_LIMIT) {
            jinja_stop(run, STATUS_TOO_LARGE, "a range has more than %d numbers", RANGE_LIMIT);
        }
        jinja_list_append(run, &numbers, INTEGER(at));
        overflowed = __builtin_add_overflow(at, step, &at);
    }
    return LIST(numbers);
}

// `dict` and `namespace`, from a dict, keywords or both. The variant is the ValueKind.
static Value function_dict(const BuiltinCall *call) {
    Run *run = call->run;
    Value result = jinja_dict_new(run, (ValueKind)call->builtin->variant, call->count);
    for (size_t position = 0; position < call->count; position++) {
        Argument argument = call->arguments[position];
        if (argument.keyword.length > 0) {
            jinja_dict_set(run, result.dict, STRING(jinja_borrow(argument.keyword, false)),
                           argument.value);
            continue;
        }
        if (argument.value.kind != VALUE_DICT) {
            jinja_expected(run, "a dict", argument.value);
        }
        for (size_t index = 0; index < argument.value.dict->count; index++) {
            DictEntry entry = argument.value.dict->entries[index];
            jinja_dict_set(run, result.dict, entry.key, entry.value);
        }
    }
    return result;
}

static Value function_raise_exception(const BuiltinCall *call) {
    Slice message = jinja_bytes(jinja_print(call->run, jinja_required_argument(call, 0)));
    call->run->line = 0; // These words are for the caller, who has no use for a line's number.
    jinja_fail(call->run, "%.*s", QUOTED(message));
}

static Value function_strftime_now(const BuiltinCall *call) {
    Run *run = call->run;
    String format = jinja_as_string(run, jinja_required_argument(call, 0));
    time_t now = time(NULL);
    struct tm local;
    char *date = jinja_allocate(run, DATE_LIMIT, 1);
    size_t length =
        strftime(date, DATE_LIMIT, jinja_terminate(run, format), localtime_r(&now, &local));
    if (length == 0 && format.length > 0) {
        jinja_fail(run, "a date is empty or longer than %d bytes", DATE_LIMIT - 1);
    }
    return STRING(jinja_borrow((Slice){date, length}, jinja_any_untrusted(run, format)));
}

const Builtin jinja_functions[] = {
    {"dict", function_dict, {"*"}, VALUE_DICT},
    {"namespace", function_dict, {"*"}, VALUE_NAMESPACE},
    {"raise_exception", function_raise_exception, {"message"}, 0},
    {"range", function_range, {"start", "stop", "step"}, 0},
    {"strftime_now", function_strftime_now, {"format"}, 0},
    {0},
};
