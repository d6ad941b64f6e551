// JSON written with ' for ", which a C string need not escape.
#pragma once

#include <criterion/criterion.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"

// The caller frees it.
static inline char *quoted_json_text(const char *quoted) {
    char *text = memory_format("%s", quoted);
    for (char *mark = text; (mark = strchr(mark, '\'')) != NULL;) {
        *mark = '"';
    }
    return text;
}

static inline json_t *quoted_json_parse(const char *quoted) {
    char *text = quoted_json_text(quoted);
    json_t *value = json_loads(text, 0, NULL);
    free(text);
    cr_assert_not_null(value, "not JSON: %s", quoted);
    return value;
}

// Lays `changes` over the object, in depth.
static inline void quoted_json_merge(json_t *object, const char *changes) {
    json_t *parsed = quoted_json_parse(changes);
    cr_assert_eq(json_object_update_recursive(object, parsed), 0);
    json_decref(parsed);
}
