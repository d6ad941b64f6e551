#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/jinja/builtins.h"

static Value missing(Value key) {
    Slice name = key.kind == VALUE_STRING ? jinja_bytes(key.string) : (Slice){0};
    return (Value){.kind = VALUE_UNDEFINED, .missing = name};
}

static Value loop_attribute(const Loop *loop, Value name) {
    size_t index = loop->index;
    size_t count = loop->items.count;
    const struct {
        const char *name;
        Value value;
    } attributes[] = {
        {"index0", INTEGER(index)},
        {"first", BOOLEAN(index == 0)},
        {"last", BOOLEAN(index + 1 == count)},
        {"index", INTEGER(index + 1)},
        {"length", INTEGER(count)},
        {"revindex", INTEGER(count - index)},
        {"revindex0", INTEGER(count - index - 1)},
        {"previtem", index > 0 ? loop->items.items[index - 1] : missing(name)},
        {"nextitem", index + 1 < count ? loop->items.items[index + 1] : missing(name)},
    };
    for (size_t at = 0; at < COUNT_OF(attributes); at++) {
        if (slice_equal(jinja_bytes(name.string), slice_of(attributes[at].name))) {
            return attributes[at].value;
        }
    }
    return missing(name);
}

static Value method_of(Value subject, Value name) {
    const Builtin *method = jinja_find_method(subject.kind, jinja_bytes(name.string));
    return method != NULL ? (Value){.kind = VALUE_METHOD, .builtin = method} : missing(name);
}

Value jinja_attribute(Run *run, Value subject, Value name) {
    Value method = method_of(subject, name);
    return method.kind == VALUE_METHOD ? method : jinja_item(run, subject, name);
}

size_t jinja_length(Run *run, Value value) {
    if (value.kind == VALUE_STRING) {
        return value.string.characters;
    }
    return value.kind == VALUE_DICT ? value.dict->count : jinja_iterate(run, value).count;
}

// The items or characters from `start` up to `end`, with nothing copied.
static Value stretch(Run *run, Value sequence, size_t start, size_t end) {
    if (sequence.kind == VALUE_STRING) {
        String string = sequence.string;
        return STRING(jinja_substring(run, string, jinja_offset_of(run, string, start),
                                      jinja_offset_of(run, string, end)));
    }
    if (start > 0) {
        sequence.list.items += start;
    }
    sequence.list.count = end - start;
    return sequence;
}

static Value item_at(Run *run, Value sequence, int64_t index) {
    int64_t length = (int64_t)jinja_length(run, sequence);
    if (index < -length || index >= length) {
        return UNDEFINED;
    }
    size_t at = (size_t)(index < 0 ? index + length : index);
    return sequence.kind == VALUE_LIST ? sequence.list.items[at]
                                       : stretch(run, sequence, at, at + 1);
}

Value jinja_item(Run *run, Value subject, Value key) {
    if (subject.kind == VALUE_UNDEFINED) {
        jinja_expected(run, "a value with items", subject);
    }
    if (subject.kind == VALUE_DICT || subject.kind == VALUE_NAMESPACE) {
        const Value *found = jinja_dict_find(run, subject.dict, key);
        if (found != NULL) {
            return *found;
        }
    }
    if (key.kind == VALUE_STRING) {
        return subject.kind == VALUE_LOOP ? loop_attribute(subject.loop, key)
                                          : method_of(subject, key);
    }
    bool is_sequence = subject.kind == VALUE_LIST || subject.kind == VALUE_STRING;
    return is_sequence && jinja_is_integer(key) ? item_at(run, subject, key.integer) : UNDEFINED;
}

// A slice's bound as an index from -1 to `length`. `absent` stands in for none.
static int64_t bound(Run *run, Value value, int64_t absent, int64_t length, bool backwards) {
    int64_t index = absent;
    if (value.kind != VALUE_NONE) {
        index = jinja_as_integer(run, value);
        index += index < 0 ? length : 0;
    }
    return backwards ? MAX(-1, MIN(index, length - 1)) : MAX(0, MIN(index, length));
}

// The items or characters from `start` towards `end`, `stride` apart.
static Value gather(Run *run, Value sequence, int64_t start, int64_t end, int64_t stride) {
    List items = jinja_iterate(run, sequence);
    Value result = stretch(run, sequence, 0, 0);
    for (int64_t at = start; stride > 0 ? at < end : at > end; at += stride) {
        if (result.kind == VALUE_STRING) {
            jinja_append(run, &result.string, items.items[at].string);
        } else {
            jinja_list_append(run, &result.list, items.items[at]);
        }
    }
    return result;
}

Value jinja_slice(Run *run, Value subject, Value start, Value stop, Value step) {
    if (subject.kind != VALUE_LIST && subject.kind != VALUE_STRING) {
        jinja_expected(run, "a list or a string", subject);
    }
    int64_t length = (int64_t)jinja_length(run, subject);
    int64_t stride = step.kind == VALUE_NONE ? 1 : jinja_as_integer(run, step);
    if (stride == 0) {
        jinja_fail(run, "a slice's step is zero");
    }
    bool backwards = stride < 0;
    int64_t first = bound(run, start, backwards ? length : 0, length, backwards);
    int64_t end = bound(run, stop, backwards ? -1 : length, length, backwards);
    if (stride == 1) {
        return stretch(run, subject, (size_t)first, (size_t)MAX(first, end));
    }
    return gather(run, subject, first, end, MAX(-length - 1, MIN(stride, length + 1)));
}
