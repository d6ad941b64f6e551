#include "engine/text/tokenizer/fields.h"

#include <string.h>

#include "config/base/memory.h"

Status field_require(const json_t *object, const char *key, json_type type, json_t **value,
                     Error *error) {
    static const char *const names[] = {
        [JSON_OBJECT] = "an object", [JSON_ARRAY] = "an array", [JSON_STRING] = "a string"};
    *value = field_get(object, key);
    if (*value == NULL) {
        return error_set(error, STATUS_INVALID, "%s is missing", key);
    }
    if (json_typeof(*value) != type) {
        return error_set(error, STATUS_INVALID, "%s must be %s", key, names[type]);
    }
    return STATUS_OK;
}

Status field_expect(const json_t *object, const char *key, const char *expected, Error *error) {
    json_t *member = NULL;
    TRY(field_require(object, key, JSON_STRING, &member, error));
    if (!slice_equal(field_slice(member), slice_of(expected))) {
        return error_set(error, STATUS_UNSUPPORTED, "%s \"%s\" is not supported, only \"%s\"", key,
                         json_string_value(member), expected);
    }
    return STATUS_OK;
}

Status field_id(const json_t *number, int32_t *id, Error *error) {
    json_int_t value = json_is_integer(number) ? json_integer_value(number) : -1;
    if (value < 0 || value >= TOKENIZER_MAX_TOKENS) {
        return error_set(error, STATUS_INVALID, "an id must be an integer from 0 to %d",
                         TOKENIZER_MAX_TOKENS - 1);
    }
    *id = (int32_t)value;
    return STATUS_OK;
}

// Reads ["left", "right"] or "left right".
static bool read_merge(const json_t *item, Merge *merge) {
    if (json_array_size(item) == 2) {
        merge->left = field_slice(json_array_get(item, 0));
        merge->right = field_slice(json_array_get(item, 1));
        return merge->left.length > 0 && merge->right.length > 0;
    }
    Slice text = field_slice(item);
    const char *space = memchr(text.data, ' ', text.length);
    if (space == NULL) {
        return false;
    }
    merge->left = (Slice){text.data, (size_t)(space - text.data)};
    merge->right = (Slice){space + 1, text.length - merge->left.length - 1};
    return true;
}

Status field_merges(const json_t *object, const char *key, Merge **merges, size_t *count,
                    Error *error) {
    json_t *items = NULL;
    TRY(field_require(object, key, JSON_ARRAY, &items, error));
    *count = json_array_size(items);
    *merges = memory_allocate(*count, sizeof **merges);
    for (size_t i = 0; i < *count; i++) {
        if (!read_merge(json_array_get(items, i), &(*merges)[i])) {
            return error_set(error, STATUS_INVALID, "%s[%zu] must be a pair of tokens", key, i);
        }
    }
    return STATUS_OK;
}
