// The filters that work through a list or a dict.
#include <ctype.h>
#include <stdlib.h>

#include "engine/text/jinja/builtins.h"

// The variants of `select`.
enum {
    REJECT = 1,
    BY_ATTRIBUTE = 2
};

// Follows a path such as "function.name" or "rows.0" from `item`. None is the empty path.
static Value follow(Run *run, Value item, Value path) {
    if (path.kind != VALUE_STRING) {
        return path.kind == VALUE_NONE ? item : jinja_item(run, item, path);
    }
    for (size_t start = 0, end = 0; start <= path.string.length; start = ++end) {
        if (!jinja_find(run, path.string, jinja_word(".").string, &end)) {
            end = path.string.length;
        }
        Value key = STRING(jinja_substring(run, path.string, start, end));
        if (end > start && isdigit((unsigned char)key.string.data[0])) {
            key = INTEGER(strtoll(jinja_terminate(run, key.string), NULL, 10));
        }
        item = jinja_item(run, item, key);
    }
    return item;
}

// A call of the filter or test that the argument at `position` names, with those after it.
static BuiltinCall inner_call(const BuiltinCall *call, BuiltinKind family, size_t position) {
    Run *run = call->run;
    Slice name = jinja_bytes(jinja_as_string(run, call->arguments[position].value));
    BuiltinCall inner = {.run = run,
                         .builtin = jinja_require(run, family, name),
                         .arguments = call->arguments + position + 1,
                         .count = call->count - position - 1};
    jinja_check_call(&inner);
    return inner;
}

static Value apply(BuiltinCall call, Value subject) {
    call.subject = subject;
    jinja_enter(call.run);
    Value result = call.builtin->function(&call);
    jinja_leave(call.run);
    return result;
}

// `map` and `select` take anything false, such as none, for an empty list.
static List items_if_any(const BuiltinCall *call) {
    return jinja_truth(call->subject) ? jinja_iterate(call->run, call->subject) : (List){0};
}

static Value filter_map(const BuiltinCall *call) {
    List items = items_if_any(call);
    const Value *path = jinja_find_argument(call, SIZE_MAX, slice_of("attribute"));
    const Value *fallback = jinja_find_argument(call, SIZE_MAX, slice_of("default"));
    BuiltinCall filter = {0};
    if (path == NULL) {
        jinja_required_argument(call, 0);
        filter = inner_call(call, FAMILY_FILTER, 0);
    }
    List result = {.style = LIST_GENERATOR};
    for (size_t index = 0; index < items.count; index++) {
        Value item = items.items[index];
        item = path != NULL ? follow(call->run, item, *path) : apply(filter, item);
        bool absent = item.kind == VALUE_UNDEFINED && fallback != NULL;
        jinja_list_append(call->run, &result, absent ? *fallback : item);
    }
    return LIST(result);
}

static Value filter_select(const BuiltinCall *call) {
    List items = items_if_any(call);
    bool rejects = call->builtin->variant & REJECT;
    bool by_attribute = call->builtin->variant & BY_ATTRIBUTE;
    Value path = by_attribute ? jinja_required_argument(call, 0) : NONE;
    size_t position = by_attribute ? 1 : 0;
    bool has_test = call->count > position;
    BuiltinCall test = has_test ? inner_call(call, FAMILY_TEST, position) : (BuiltinCall){0};
    List result = {.style = LIST_GENERATOR};
    jinja_spend(call->run, items.count);
    for (size_t index = 0; index < items.count; index++) {
        Value tested = follow(call->run, items.items[index], path);
        if (jinja_truth(has_test ? apply(test, tested) : tested) != rejects) {
            jinja_list_append(call->run, &result, items.items[index]);
        }
    }
    return LIST(result);
}

Value jinja_filter_join(const BuiltinCall *call) {
    Run *run = call->run;
    String separator = jinja_print(run, jinja_argument(call, 0, UNDEFINED));
    Value path = jinja_argument(call, 1, NONE);
    List items = jinja_iterate(run, call->subject);
    String result = {0};
    jinja_spend(run, items.count);
    for (size_t index = 0; index < items.count; index++) {
        jinja_append(run, &result, index > 0 ? separator : (String){0});
        jinja_append(run, &result, jinja_print(run, follow(run, items.items[index], path)));
    }
    return STRING(result);
}

static Value filter_list(const BuiltinCall *call) {
    return LIST(jinja_iterate(call->run, call->subject));
}

// The variant is the index: 0 for `first`, and -1 for `last`.
static Value filter_end(const BuiltinCall *call) {
    Value sequence = call->subject.kind == VALUE_STRING ? call->subject : filter_list(call);
    return jinja_item(call->run, sequence, INTEGER(call->builtin->variant));
}

static Value filter_reverse(const BuiltinCall *call) {
    Value sequence = call->subject.kind == VALUE_STRING ? call->subject : filter_list(call);
    return jinja_slice(call->run, sequence, NONE, NONE, INTEGER(-1));
}

static Value filter_sum(const BuiltinCall *call) {
    List items = jinja_iterate(call->run, call->subject);
    Value path = jinja_argument(call, 0, NONE);
    Value sum = jinja_argument(call, 1, INTEGER(0));
    jinja_spend(call->run, items.count);
    for (size_t index = 0; index < items.count; index++) {
        sum = jinja_operate(call->run, OPERATOR_ADD, sum,
                            follow(call->run, items.items[index], path));
    }
    return sum;
}

static List pairs_of(const BuiltinCall *call) {
    if (call->subject.kind != VALUE_DICT) {
        jinja_expected(call->run, "a dict", call->subject);
    }
    return jinja_dict_items(call->run, call->subject.dict);
}

static Value filter_items(const BuiltinCall *call) {
    List pairs = call->subject.kind == VALUE_UNDEFINED ? (List){0} : pairs_of(call);
    pairs.style = LIST_GENERATOR;
    return LIST(pairs);
}

typedef struct {
    Value path;
    bool case_sensitive;
    bool reverse;
} Ordering;

// Each item's key, with the item's index as its value, in order.
static const DictEntry *rank(Run *run, List items, Ordering ordering) {
    DictEntry *ranks = jinja_allocate(run, items.count, sizeof *ranks);
    for (size_t index = 0; index < items.count; index++) {
        Value key = follow(run, items.items[index], ordering.path);
        if (key.kind == VALUE_STRING && !ordering.case_sensitive) {
            key.string = jinja_change_case(run, key.string, CASE_LOWER);
        }
        ranks[index] = (DictEntry){key, INTEGER(index)};
    }
    jinja_sort(run, ranks, items.count, ordering.reverse);
    return ranks;
}

static Value sorted(Run *run, List items, Ordering ordering) {
    const DictEntry *ranks = rank(run, items, ordering);
    List result = {0};
    for (size_t index = 0; index < items.count; index++) {
        jinja_list_append(run, &result, items.items[ranks[index].value.integer]);
    }
    return LIST(result);
}

static Value filter_sort(const BuiltinCall *call) {
    Ordering ordering = {jinja_argument(call, 2, NONE), jinja_flag_argument(call, 1),
                         jinja_flag_argument(call, 0)};
    return sorted(call->run, jinja_iterate(call->run, call->subject), ordering);
}

static Value filter_dictsort(const BuiltinCall *call) {
    bool by_value = jinja_equal(call->run, jinja_argument(call, 1, NONE), jinja_word("value"));
    Ordering ordering = {INTEGER(by_value), jinja_flag_argument(call, 0),
                         jinja_flag_argument(call, 2)};
    return sorted(call->run, pairs_of(call), ordering);
}

// The variant is true for `max`.
static Value filter_extreme(const BuiltinCall *call) {
    Ordering ordering = {jinja_argument(call, 1, NONE), jinja_flag_argument(call, 0),
                         call->builtin->variant};
    Value list = sorted(call->run, jinja_iterate(call->run, call->subject), ordering);
    return jinja_item(call->run, list, INTEGER(0));
}

static Value filter_unique(const BuiltinCall *call) {
    Run *run = call->run;
    List items = jinja_iterate(run, call->subject);
    Ordering ordering = {jinja_argument(call, 1, NONE), jinja_flag_argument(call, 0), false};
    const DictEntry *ranks = rank(run, items, ordering);
    bool *repeats = jinja_allocate(run, items.count, sizeof *repeats);
    for (size_t index = 1; index < items.count; index++) {
        repeats[ranks[index].value.integer] =
            jinja_equal(run, ranks[index - 1].key, ranks[index].key);
    }
    List result = {.style = LIST_GENERATOR};
    for (size_t index = 0; index < items.count; index++) {
        if (!repeats[index]) {
            jinja_list_append(run, &result, items.items[index]);
        }
    }
    return LIST(result);
}

const Builtin jinja_list_filters[] = {
    {"dictsort", filter_dictsort, {"case_sensitive", "by", "reverse"}, 0},
    {"first", filter_end, {0}, 0},
    {"items", filter_items, {0}, 0},
    {"join", jinja_filter_join, {"d", "attribute"}, 0},
    {"last", filter_end, {0}, -1},
    {"list", filter_list, {0}, 0},
    {"map", filter_map, {"filter", "*"}, 0},
    {"max", filter_extreme, {"case_sensitive", "attribute"}, true},
    {"min", filter_extreme, {"case_sensitive", "attribute"}, false},
    {"reject", filter_select, {"test", "*"}, REJECT},
    {"rejectattr", filter_select, {"attribute", "test", "*"}, REJECT | BY_ATTRIBUTE},
    {"reverse", filter_reverse, {0}, 0},
    {"select", filter_select, {"test", "*"}, 0},
    {"selectattr", filter_select, {"attribute", "test", "*"}, BY_ATTRIBUTE},
    {"sort", filter_sort, {"reverse", "case_sensitive", "attribute"}, 0},
    {"sum", filter_sum, {"attribute", "start"}, 0},
    {"unique", filter_unique, {"case_sensitive", "attribute"}, 0},
    {0},
};
