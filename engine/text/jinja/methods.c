// The methods of Python's strings and dicts.
#include <ctype.h>

#include "engine/text/jinja/builtins.h"

static String subject_of(const BuiltinCall *call) {
    return jinja_print(call->run, call->subject);
}

static String string_argument(const BuiltinCall *call, size_t position) {
    return jinja_as_string(call->run, jinja_required_argument(call, position));
}

// An argument that counts something. Negative, none or absent, it sets no limit.
static int64_t limit_argument(const BuiltinCall *call, size_t position) {
    Value limit = jinja_argument(call, position, NONE);
    return limit.kind == VALUE_NONE ? -1 : jinja_as_integer(call->run, limit);
}

// The variant is the Side.
Value jinja_method_strip(const BuiltinCall *call) {
    bool given = jinja_argument(call, 0, NONE).kind != VALUE_NONE;
    String characters = given ? string_argument(call, 0) : (String){0};
    return STRING(jinja_strip(call->run, subject_of(call), given ? &characters : NULL,
                              (Side)call->builtin->variant));
}

Value jinja_method_replace(const BuiltinCall *call) {
    String old = jinja_print(call->run, jinja_required_argument(call, 0));
    String replacement = jinja_print(call->run, jinja_required_argument(call, 1));
    return STRING(
        jinja_replace(call->run, subject_of(call), old, replacement, limit_argument(call, 2)));
}

// The variant is the Case.
Value jinja_method_change_case(const BuiltinCall *call) {
    return STRING(jinja_change_case(call->run, subject_of(call), (Case)call->builtin->variant));
}

static bool has_affix(const BuiltinCall *call, String affix) {
    Slice text = jinja_bytes(subject_of(call));
    if (affix.length > text.length) {
        return false;
    }
    size_t start = call->builtin->variant == SIDE_LEFT ? 0 : text.length - affix.length;
    jinja_spend_bytes(call->run, affix.length);
    return slice_equal((Slice){text.data + start, affix.length}, jinja_bytes(affix));
}

// `startswith` and `endswith`, which take a string or a tuple of them. The variant is the Side.
static Value method_has_affix(const BuiltinCall *call) {
    Value given = jinja_required_argument(call, 0);
    List affixes = given.kind == VALUE_LIST ? given.list : (List){.items = &given, .count = 1};
    for (size_t index = 0; index < affixes.count; index++) {
        jinja_spend(call->run, 1);
        if (has_affix(call, jinja_as_string(call->run, affixes.items[index]))) {
            return BOOLEAN(true);
        }
    }
    return BOOLEAN(false);
}

// The variant is the Side.
static Value method_remove_affix(const BuiltinCall *call) {
    String string = subject_of(call);
    String affix = string_argument(call, 0);
    size_t removed = has_affix(call, affix) ? affix.length : 0;
    size_t start = call->builtin->variant == SIDE_LEFT ? removed : 0;
    return STRING(jinja_substring(call->run, string, start, start + string.length - removed));
}

static Value method_find(const BuiltinCall *call) {
    String string = subject_of(call);
    size_t offset = 0;
    if (!jinja_find(call->run, string, string_argument(call, 0), &offset)) {
        return INTEGER(-1);
    }
    return INTEGER(jinja_substring(call->run, string, 0, offset).characters);
}

static void append_part(Run *run, List *parts, String string, size_t start, size_t end) {
    jinja_list_append(run, parts, STRING(jinja_substring(run, string, start, end)));
}

// Returns the offset after the characters from `start` on that are, or are not, white space.
static size_t skip_while(String string, size_t start, bool space) {
    for (size_t next = start;
         next < string.length && jinja_is_space(jinja_next_character(string, &next)) == space;) {
        start = next;
    }
    return start;
}

static List split_words(Run *run, String string, int64_t limit) {
    List words = {0};
    jinja_spend_bytes(run, string.length);
    for (size_t start = skip_while(string, 0, true); start < string.length;) {
        size_t end =
            (int64_t)words.count == limit ? string.length : skip_while(string, start, false);
        append_part(run, &words, string, start, end);
        start = skip_while(string, end, true);
    }
    return words;
}

static Value method_split(const BuiltinCall *call) {
    Run *run = call->run;
    String string = subject_of(call);
    int64_t limit = limit_argument(call, 1);
    if (jinja_argument(call, 0, NONE).kind == VALUE_NONE) {
        return LIST(split_words(run, string, limit));
    }
    String separator = string_argument(call, 0);
    if (separator.length == 0) {
        jinja_fail(run, "the separator of 'split' is empty");
    }
    List parts = {0};
    size_t start = 0;
    for (size_t end = 0;
         (int64_t)parts.count != limit && jinja_find(run, string, separator, &end);) {
        append_part(run, &parts, string, start, end);
        end += separator.length;
        start = end;
    }
    append_part(run, &parts, string, start, string.length);
    return LIST(parts);
}

static bool breaks_line(int32_t character) {
    return (character >= '\n' && character <= '\r') || (character >= 0x1C && character <= 0x1E) ||
           character == 0x85 || character == 0x2028 || character == 0x2029;
}

List jinja_split_lines(Run *run, String string) {
    List lines = {0};
    size_t start = 0;
    for (size_t end = 0, next = 0; end < string.length; end = next) {
        int32_t character = jinja_next_character(string, &next);
        if (breaks_line(character)) {
            append_part(run, &lines, string, start, end);
            next += character == '\r' && next < string.length && string.data[next] == '\n';
            start = next;
        }
    }
    if (start < string.length) {
        append_part(run, &lines, string, start, string.length);
    }
    return lines;
}

static Value method_splitlines(const BuiltinCall *call) {
    return LIST(jinja_split_lines(call->run, subject_of(call)));
}

static Value method_join(const BuiltinCall *call) {
    Argument separator = {.value = call->subject};
    BuiltinCall swapped = {call->run, call->builtin, jinja_required_argument(call, 0), &separator,
                           1};
    return jinja_filter_join(&swapped);
}

// The argument for `{field}`: the next, the one with that number, or the one with that keyword.
static Value format_argument(const BuiltinCall *call, String field, size_t *next) {
    Slice name = jinja_bytes(field);
    size_t position = SIZE_MAX;
    if (name.length == 0) {
        position = (*next)++;
    } else if (name.length == 1 && isdigit((unsigned char)name.data[0])) {
        position = (size_t)(name.data[0] - '0');
    }
    const Value *argument = jinja_find_argument(call, position, name);
    if (argument == NULL) {
        jinja_fail(call->run, "'format' has no argument for {%.*s}", QUOTED(name));
    }
    return *argument;
}

static Value method_format(const BuiltinCall *call) {
    Run *run = call->run;
    String pattern = subject_of(call);
    String result = {0};
    size_t copied = 0;
    size_t next = 0;
    for (size_t at = 0; at < pattern.length; at++) {
        char brace = pattern.data[at];
        if (brace != '{' && brace != '}') {
            continue;
        }
        jinja_append(run, &result, jinja_substring(run, pattern, copied, at));
        size_t start = ++at;
        if (at < pattern.length && pattern.data[at] == brace) { // Doubled, it stands for itself.
            copied = at;
        } else if (brace == '{' && jinja_find(run, pattern, jinja_word("}").string, &at)) {
            String field = jinja_substring(run, pattern, start, at);
            jinja_append(run, &result, jinja_print(run, format_argument(call, field, &next)));
            copied = at + 1;
        } else {
            jinja_fail(run, "a brace in the string for 'format' has no partner");
        }
    }
    jinja_append(run, &result, jinja_substring(run, pattern, copied, pattern.length));
    return STRING(result);
}

const Builtin jinja_string_methods[] = {
    {"capitalize", jinja_method_change_case, {0}, CASE_CAPITAL},
    {"endswith", method_has_affix, {"suffix"}, SIDE_RIGHT},
    {"find", method_find, {"sub"}, 0},
    {"format", method_format, {"*"}, 0},
    {"join", method_join, {"iterable"}, 0},
    {"lower", jinja_method_change_case, {0}, CASE_LOWER},
    {"lstrip", jinja_method_strip, {"chars"}, SIDE_LEFT},
    {"removeprefix", method_remove_affix, {"prefix"}, SIDE_LEFT},
    {"removesuffix", method_remove_affix, {"suffix"}, SIDE_RIGHT},
    {"replace", jinja_method_replace, {"old", "new", "count"}, 0},
    {"rstrip", jinja_method_strip, {"chars"}, SIDE_RIGHT},
    {"split", method_split, {"sep", "maxsplit"}, 0},
    {"splitlines", method_splitlines, {0}, 0},
    {"startswith", method_has_affix, {"prefix"}, SIDE_LEFT},
    {"strip", jinja_method_strip, {"chars"}, SIDE_BOTH},
    {"title", jinja_method_change_case, {0}, CASE_PYTHON_TITLE},
    {"upper", jinja_method_change_case, {0}, CASE_UPPER},
    {0},
};

static Value method_get(const BuiltinCall *call) {
    const Value *found =
        jinja_dict_find(call->run, call->subject.dict, jinja_required_argument(call, 0));
    return found != NULL ? *found : jinja_argument(call, 1, NONE);
}

static Value method_items(const BuiltinCall *call) {
    return LIST(jinja_dict_items(call->run, call->subject.dict));
}

static Value method_keys(const BuiltinCall *call) {
    return LIST(jinja_iterate(call->run, call->subject));
}

static Value method_values(const BuiltinCall *call) {
    const Dict *dict = call->subject.dict;
    List values = {0};
    for (size_t index = 0; index < dict->count; index++) {
        jinja_list_append(call->run, &values, dict->entries[index].value);
    }
    return LIST(values);
}

const Builtin jinja_dict_methods[] = {
    {"get", method_get, {"key", "default"}, 0},
    {"items", method_items, {0}, 0},
    {"keys", method_keys, {0}, 0},
    {"values", method_values, {0}, 0},
    {0},
};

static Value refuse(const BuiltinCall *call) {
    jinja_fail(call->run, "a template may not change a value with '%s'", call->builtin->name);
}

// transformers' sandbox loads a template that has these, and refuses only when it reaches one.
const Builtin jinja_refused_methods[] = {
    {"append", refuse, {"*"}, 0},
    {"extend", refuse, {"*"}, 0},
    {"pop", refuse, {"*"}, 0},
    {"update", refuse, {"*"}, 0},
    {0},
};
