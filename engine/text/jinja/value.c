#include "engine/text/jinja/value.h"

#include <string.h>

#include "config/base/field.h"
#include "config/base/numbers.h"

// A dict from JSON with more keys than this gets an index.
enum {
    SMALL_DICT = 8
};

#define SIGN_OF_DIFFERENCE(left, right) (((left) > (right)) - ((left) < (right)))

Value jinja_word(const char *text) {
    return STRING(jinja_borrow(slice_of(text), false));
}

static String read_trust(Run *run, Slice bytes) {
    String string = {0};
    int depth = 0;
    for (size_t start = 0, end = 0; end <= bytes.length; end++) {
        char byte = end < bytes.length ? bytes.data[end] : TRUST_END[0];
        if (byte == TRUST_BEGIN[0] || byte == TRUST_END[0]) {
            Slice piece = {bytes.data + start, end - start};
            jinja_append(run, &string, jinja_borrow(piece, depth == 0));
            depth += byte == TRUST_BEGIN[0] ? 1 : -1;
            start = end + 1;
        }
    }
    return string;
}

static Value borrow_string(Run *run, Slice bytes, bool untrusted) {
    jinja_spend_bytes(run, bytes.length);
    bool is_mixed = memchr(bytes.data, TRUST_BEGIN[0], bytes.length) != NULL;
    return STRING(is_mixed ? read_trust(run, bytes) : jinja_borrow(bytes, untrusted));
}

static Value list_from_json(Run *run, const json_t *array, bool untrusted) {
    size_t count = json_array_size(array);
    Value *items = jinja_allocate(run, count, sizeof *items);
    for (size_t index = 0; index < count; index++) {
        items[index] = jinja_from_json(run, json_array_get(array, index), untrusted);
    }
    return LIST(((List){.items = items, .count = count}));
}

static Value dict_from_json(Run *run, const json_t *object, bool untrusted) {
    Value result = jinja_dict_new(run, VALUE_DICT, json_object_size(object));
    Dict *dict = result.dict;
    FOR_EACH_MEMBER_SLICE(key, member, object) {
        dict->entries[dict->count++] = (DictEntry){borrow_string(run, key, untrusted),
                                                   jinja_from_json(run, member, untrusted)};
    }
    if (dict->count > SMALL_DICT) {
        DictEntry *index = jinja_allocate(run, dict->count, sizeof *index);
        for (size_t number = 0; number < dict->count; number++) {
            index[number] = (DictEntry){dict->entries[number].key, INTEGER(number)};
        }
        jinja_sort(run, index, dict->count, false);
        dict->index = index;
    }
    return result;
}

Value jinja_from_json(Run *run, const json_t *json, bool untrusted) {
    Value value = NONE;
    jinja_enter(run);
    if (json_is_object(json)) {
        value = dict_from_json(run, json, untrusted);
    } else if (json_is_array(json)) {
        value = list_from_json(run, json, untrusted);
    } else if (json_is_string(json)) {
        value = borrow_string(run, field_slice(json), untrusted);
    } else if (json_is_integer(json)) {
        value = INTEGER(json_integer_value(json));
    } else if (json_is_real(json)) {
        value = FLOAT(json_real_value(json));
    } else if (json_is_boolean(json)) {
        value = BOOLEAN(json_is_true(json));
    }
    jinja_leave(run);
    return value;
}

const char *jinja_describe(Value value) {
    static const char *const descriptions[] = {
        [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",
        [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer",
        [VALUE_FLOAT] = "a float",
        [VALUE_STRING] = "a string",
        [VALUE_LIST] = "a list",
        [VALUE_DICT] = "a dict",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",
        [VALUE_MACRO] = "a macro",
        [VALUE_FUNCTION] = "a function",
        [VALUE_METHOD] = "a method",
    };
    return descriptions[value.kind];
}

void jinja_expected(Run *run, const char *wanted, Value value) {
    if (value.kind == VALUE_UNDEFINED && value.missing.length > 0) {
        jinja_fail(run, "'%.*s' is undefined", QUOTED(value.missing));
    }
    jinja_fail(run, "expected %s, not %s", wanted, jinja_describe(value));
}

bool jinja_is_integer(Value value) {
    return value.kind == VALUE_INTEGER || value.kind == VALUE_BOOLEAN;
}

bool jinja_is_number(Value value) {
    return jinja_is_integer(value) || value.kind == VALUE_FLOAT;
}

bool jinja_truth(Value value) {
    switch (value.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return false;
    case VALUE_BOOLEAN:
    case VALUE_INTEGER:
        return value.integer != 0;
    case VALUE_FLOAT:
        return value.real != 0;
    case VALUE_STRING:
        return value.string.length > 0;
    case VALUE_LIST:
        return value.list.count > 0 || value.list.style == LIST_GENERATOR;
    case VALUE_DICT:
        return value.dict->count > 0;
    default:
        return true;
    }
}

int64_t jinja_as_integer(Run *run, Value value) {
    if (!jinja_is_integer(value)) {
        jinja_expected(run, "an integer", value);
    }
    return value.integer;
}

double jinja_as_real(Run *run, Value value) {
    if (!jinja_is_number(value)) {
        jinja_expected(run, "a number", value);
    }
    return value.kind == VALUE_FLOAT ? value.real : (double)value.integer;
}

String jinja_as_string(Run *run, Value value) {
    if (value.kind != VALUE_STRING) {
        jinja_expected(run, "a string", value);
    }
    return value.string;
}

List jinja_iterate(Run *run, Value value) {
    List list = {0};
    if (value.kind == VALUE_LIST) {
        list = value.list;
        list.style = LIST_PLAIN;
    } else if (value.kind == VALUE_DICT) {
        for (size_t index = 0; index < value.dict->count; index++) {
            jinja_list_append(run, &list, value.dict->entries[index].key);
        }
    } else if (value.kind == VALUE_STRING) {
        for (size_t start = 0, end = 0; start < value.string.length; start = end) {
            jinja_next_character(value.string, &end);
            jinja_list_append(run, &list, STRING(jinja_substring(run, value.string, start, end)));
        }
    } else if (value.kind != VALUE_UNDEFINED) {
        jinja_expected(run, "a list, a dict or a string", value);
    }
    return list;
}

static bool lists_equal(Run *run, List left, List right) {
    bool equal = left.style == right.style && left.count == right.count;
    for (size_t index = 0; equal && index < left.count; index++) {
        equal = jinja_equal(run, left.items[index], right.items[index]);
    }
    return equal;
}

static bool dicts_equal(Run *run, const Dict *left, const Dict *right) {
    bool equal = left->count == right->count;
    for (size_t index = 0; equal && index < left->count; index++) {
        const Value *other = jinja_dict_find(run, right, left->entries[index].key);
        equal = other != NULL && jinja_equal(run, left->entries[index].value, *other);
    }
    return equal;
}

static bool contents_equal(Run *run, Value left, Value right) {
    if (jinja_is_number(left) && jinja_is_number(right)) {
        return jinja_order(run, left, right) == 0;
    }
    if (left.kind != right.kind) {
        return false;
    }
    switch (left.kind) {
    case VALUE_STRING:
        return left.string.length == right.string.length && jinja_order(run, left, right) == 0;
    case VALUE_LIST:
        return lists_equal(run, left.list, right.list);
    case VALUE_DICT:
        return dicts_equal(run, left.dict, right.dict);
    case VALUE_NAMESPACE:
        return left.dict == right.dict;
    case VALUE_LOOP:
        return left.loop == right.loop;
    case VALUE_MACRO:
        return left.macro.definition == right.macro.definition;
    case VALUE_FUNCTION:
    case VALUE_METHOD:
        return left.builtin == right.builtin;
    default:
        return true;
    }
}

bool jinja_equal(Run *run, Value left, Value right) {
    jinja_enter(run);
    bool equal = contents_equal(run, left, right);
    jinja_leave(run);
    return equal;
}

static int order_lists(Run *run, List left, List right) {
    int order = 0;
    jinja_enter(run);
    for (size_t index = 0; order == 0 && index < MIN(left.count, right.count); index++) {
        order = jinja_order(run, left.items[index], right.items[index]);
    }
    jinja_leave(run);
    return order != 0 ? order : SIGN_OF_DIFFERENCE(left.count, right.count);
}

int jinja_order(Run *run, Value left, Value right) {
    jinja_spend(run, 1);
    if (jinja_is_integer(left) && jinja_is_integer(right)) {
        return SIGN_OF_DIFFERENCE(left.integer, right.integer);
    }
    if (jinja_is_number(left) && jinja_is_number(right)) {
        return SIGN_OF_DIFFERENCE(jinja_as_real(run, left), jinja_as_real(run, right));
    }
    if (left.kind != right.kind) {
        return SIGN_OF_DIFFERENCE(left.kind, right.kind);
    }
    if (left.kind == VALUE_STRING) {
        jinja_spend_bytes(run, MIN(left.string.length, right.string.length));
        return slice_compare(jinja_bytes(left.string), jinja_bytes(right.string));
    }
    if (left.kind == VALUE_LIST) {
        return order_lists(run, left.list, right.list);
    }
    if (!jinja_equal(run, left, right)) {
        jinja_expected(run, "values that have an order", left);
    }
    return 0;
}

// qsort is not stable, and would leak its buffer when a comparison ends the run.
static void merge_sort(Run *run, DictEntry *entries, DictEntry *spare, size_t count,
                       int direction) {
    if (count < 2) {
        return;
    }
    size_t half = count / 2;
    merge_sort(run, entries, spare, half, direction);
    merge_sort(run, entries + half, spare, count - half, direction);
    memcpy(spare, entries, half * sizeof *spare);
    for (size_t left = 0, right = half, out = 0; left < half; out++) {
        int order = right < count ? jinja_order(run, spare[left].key, entries[right].key) : 0;
        bool right_first = SIGN_OF_DIFFERENCE(order, 0) == direction;
        entries[out] = right_first ? entries[right++] : spare[left++];
    }
}

void jinja_sort(Run *run, DictEntry *entries, size_t count, bool reverse) {
    DictEntry *spare = jinja_allocate(run, count / 2, sizeof *spare);
    merge_sort(run, entries, spare, count, reverse ? -1 : 1);
}

static Span span_of(List list) {
    return (Span){(const char *)list.items, list.count * sizeof(Value), list.room};
}

void jinja_list_extend(Run *run, List *list, List more) {
    Span span = jinja_span_join(run, span_of(*list), span_of(more), 1);
    *list = (List){(const void *)span.data, list->count + more.count, span.room, list->style};
}

void jinja_list_append(Run *run, List *list, Value item) {
    jinja_list_extend(run, list, (List){.items = &item, .count = 1});
}

// A tuple of the key and the value.
static Value pair_of(Run *run, DictEntry entry) {
    Value *items = jinja_allocate(run, 2, sizeof *items);
    items[0] = entry.key;
    items[1] = entry.value;
    return LIST(((List){.items = items, .count = 2, .style = LIST_TUPLE}));
}

Value jinja_dict_new(Run *run, ValueKind kind, size_t capacity) {
    Dict *dict = jinja_allocate(run, 1, sizeof *dict);
    dict->entries = jinja_allocate(run, capacity, sizeof *dict->entries);
    dict->capacity = capacity;
    return (Value){.kind = kind, .dict = dict};
}

static Value *find_in_index(Run *run, const Dict *dict, Value key) {
    for (size_t low = 0, high = dict->count; low < high;) {
        size_t middle = (low + high) / 2;
        int order = jinja_order(run, key, dict->index[middle].key);
        if (order == 0) {
            return &dict->entries[dict->index[middle].value.integer].value;
        }
        if (order < 0) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return NULL;
}

Value *jinja_dict_find(Run *run, const Dict *dict, Value key) {
    if (dict->index != NULL) {
        return find_in_index(run, dict, key);
    }
    for (size_t index = 0; index < dict->count; index++) {
        if (jinja_equal(run, dict->entries[index].key, key)) {
            return &dict->entries[index].value;
        }
    }
    return NULL;
}

void jinja_dict_set(Run *run, Dict *dict, Value key, Value value) {
    INVARIANT(dict->index == NULL);
    Value *present = jinja_dict_find(run, dict, key);
    if (present != NULL) {
        *present = value;
        return;
    }
    if (dict->count == dict->capacity) {
        dict->capacity = 2 * dict->capacity + 2;
        DictEntry *entries = jinja_allocate(run, dict->capacity, sizeof *entries);
        dict->entries = memcpy(entries, dict->entries, dict->count * sizeof *entries);
    }
    dict->entries[dict->count++] = (DictEntry){key, value};
}

List jinja_dict_items(Run *run, const Dict *dict) {
    List items = {0};
    for (size_t index = 0; index < dict->count; index++) {
        jinja_list_append(run, &items, pair_of(run, dict->entries[index]));
    }
    return items;
}
