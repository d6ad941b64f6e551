#include "engine/text/grammar/branches.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "engine/text/grammar/limits.h"

enum {
    MAX_REFERENCE_BYTES = 1024,
};

// Takes one step of a JSON pointer in a URI's fragment, and returns what it names.
static const json_t *follow_segment(const json_t *parent, const char **pointer) {
    char name[MAX_REFERENCE_BYTES + 1];
    size_t length = 0;
    const char *next = *pointer + 1;
    for (; *next != '\0' && *next != '/'; next++) {
        if (next[0] == '%' && isxdigit((uint8_t)next[1]) && isxdigit((uint8_t)next[2])) {
            name[length++] = (char)strtol((char[]){next[1], next[2], '\0'}, NULL, 16);
            next += 2;
        } else if (next[0] == '~' && (next[1] == '0' || next[1] == '1')) {
            name[length++] = *++next == '0' ? '~' : '/';
        } else {
            name[length++] = *next;
        }
    }
    name[length] = '\0';
    *pointer = next;
    bool is_index = json_is_array(parent) && length > 0 && strspn(name, "0123456789") == length;
    return is_index ? json_array_get(parent, strtoul(name, NULL, 10))
                    : json_object_getn(parent, name, length);
}

const json_t *branches_follow(const SchemaCompiler *compiler, const json_t *reference) {
    const char *pointer = json_string_value(reference);
    if (pointer == NULL || *pointer++ != '#' ||
        json_string_length(reference) > MAX_REFERENCE_BYTES) {
        return NULL;
    }
    const json_t *schema = compiler->root;
    while (*pointer == '/') {
        schema = follow_segment(schema, &pointer);
    }
    return *pointer == '\0' ? schema : NULL;
}

static const json_t *look_through(const SchemaCompiler *compiler, const json_t *schema) {
    const json_t *reference = keyword_get(schema, "$ref");
    return reference != NULL ? branches_follow(compiler, reference) : schema;
}

// Whether the branches are objects that one required property, a different constant string in each,
// tells apart. Then no value can match two, and `oneOf` is `anyOf`.
static bool is_tagged(const SchemaCompiler *compiler, const json_t *branches, const json_t *tag) {
    json_t *seen = json_object();
    for (size_t i = 0; i < json_array_size(branches) && json_object_size(seen) == i; i++) {
        const json_t *branch = look_through(compiler, json_array_get(branches, i));
        const json_t *property = json_object_getn(keyword_get(branch, "properties"),
                                                  json_string_value(tag), json_string_length(tag));
        const json_t *value = keyword_get(property, "const");
        const json_t *required = keyword_get(branch, "required");
        compiler->all->work +=
            SCHEMA_WORK + (int64_t)(json_array_size(required) + json_string_length(value));
        for (size_t j = 0; j < json_array_size(required); j++) {
            if (json_equal(json_array_get(required, j), tag) && json_is_string(value) &&
                keyword_type_named(keyword_get(branch, "type")) == TYPE_OBJECT) {
                json_object_setn(seen, json_string_value(value), json_string_length(value),
                                 json_true());
            }
        }
    }
    bool is_distinct = json_object_size(seen) == json_array_size(branches);
    json_decref(seen);
    return is_distinct;
}

Status branches_check(const SchemaCompiler *compiler, const char *keyword, const json_t *branches) {
    if (json_array_size(branches) == 0) {
        return keyword_refuse(compiler, keyword, "must be a list of schemas");
    }
    if (json_array_size(branches) == 1 || strcmp(keyword, "anyOf") == 0) {
        return STATUS_OK;
    }
    if (strcmp(keyword, "allOf") == 0) {
        return keyword_refuse(compiler, keyword, "cannot be enforced with more than one schema");
    }
    const json_t *tags =
        keyword_get(look_through(compiler, json_array_get(branches, 0)), "required");
    for (size_t i = 0; i < json_array_size(tags) && compiler->all->work <= GRAMMAR_MAX_WORK; i++) {
        const json_t *tag = json_array_get(tags, i);
        if (json_is_string(tag) && is_tagged(compiler, branches, tag)) {
            return STATUS_OK;
        }
    }
    return keyword_refuse(compiler, keyword,
                          "cannot be enforced unless a required 'const' property tells its objects "
                          "apart; use 'anyOf'");
}
