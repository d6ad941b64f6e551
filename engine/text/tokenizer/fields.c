#include "engine/text/tokenizer/fields.h"

#include "engine/text/tokenizer/description.h"

json_t *field_find(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

Status field_require(const json_t *object, const char *key, json_type type, json_t **value,
                     Error *error) {
    static const char *const names[] = {
        [JSON_OBJECT] = "an object", [JSON_ARRAY] = "an array", [JSON_STRING] = "a string"};
    *value = field_find(object, key);
    if (*value == NULL) {
        return error_set(error, STATUS_INVALID, "%s is missing", key);
    }
    if (json_typeof(*value) != type) {
        return error_set(error, STATUS_INVALID, "%s must be %s", key, names[type]);
    }
    return STATUS_OK;
}

Status field_flag(const json_t *object, const char *key, bool *value, Error *error) {
    const json_t *member = field_find(object, key);
    if (member == NULL) {
        return STATUS_OK;
    }
    if (!json_is_boolean(member)) {
        return error_set(error, STATUS_INVALID, "%s must be true or false", key);
    }
    *value = json_is_true(member);
    return STATUS_OK;
}

Status field_text(const json_t *object, const char *key, const char **value, Error *error) {
    json_t *member = field_find(object, key);
    if (member != NULL) {
        TRY(field_require(object, key, JSON_STRING, &member, error));
        *value = json_string_value(member);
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

Slice field_slice(const json_t *string) {
    return json_is_string(string) ? (Slice){json_string_value(string), json_string_length(string)}
                                  : slice_of("");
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
