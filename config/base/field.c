#include "config/base/field.h"

static const double LEAST_POSITIVE = 1e-15;
static const double MOST_POSITIVE = 1e15;

json_t *field_get(const json_t *object, const char *name) {
    json_t *field = json_object_get(object, name);
    return json_is_null(field) ? NULL : field;
}

Slice field_slice(const json_t *string) {
    return json_is_string(string) ? (Slice){json_string_value(string), json_string_length(string)}
                                  : slice_of("");
}

bool field_is_text(const json_t *value, const char *text) {
    return json_is_string(value) && slice_equal(field_slice(value), slice_of(text));
}

static int append(const char *piece, size_t length, void *out) {
    bytes_append(out, piece, length);
    return 0;
}

bool field_dump(const json_t *value, size_t flags, Bytes *out) {
    return json_dump_callback(value, append, out, flags | JSON_ENCODE_ANY | JSON_COMPACT) == 0;
}

Status field_integer(const json_t *object, const char *name, int32_t least, int32_t most,
                     int32_t *value, Error *error) {
    const json_t *field = field_get(object, name);
    if (field == NULL) {
        return STATUS_OK;
    }
    double number = json_number_value(field);
    if (!json_is_number(field) || number < least || number > most || number != (int32_t)number) {
        return error_set(error, STATUS_INVALID, "%s must be an integer from %d to %d", name, least,
                         most);
    }
    *value = (int32_t)number;
    return STATUS_OK;
}

Status field_positive(const json_t *object, const char *name, double *value, Error *error) {
    const json_t *field = field_get(object, name);
    if (field == NULL) {
        return STATUS_OK;
    }
    double number = json_number_value(field); // 0 for anything but a number.
    if (number < LEAST_POSITIVE || number > MOST_POSITIVE) {
        return error_set(error, STATUS_INVALID, "%s must be a number from %g to %g", name,
                         LEAST_POSITIVE, MOST_POSITIVE);
    }
    *value = number;
    return STATUS_OK;
}

Status field_boolean(const json_t *object, const char *name, bool *value, Error *error) {
    const json_t *field = field_get(object, name);
    if (json_is_boolean(field)) {
        *value = json_is_true(field);
    } else if (field != NULL) {
        return error_set(error, STATUS_INVALID, "%s must be true or false", name);
    }
    return STATUS_OK;
}

Status field_string(const json_t *object, const char *name, const char **value, Error *error) {
    const json_t *field = field_get(object, name);
    if (json_is_string(field)) {
        *value = json_string_value(field);
    } else if (field != NULL) {
        return error_set(error, STATUS_INVALID, "%s must be a string", name);
    }
    return STATUS_OK;
}
