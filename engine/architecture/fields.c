#include "engine/architecture/fields.h"

#include <string.h>

#include "engine/architecture/architecture.h"

bool field_is_null(const json_t *config, const char *name) {
    return json_is_null(json_object_get(config, name));
}

const char *field_either(const json_t *config, const char *preferred, const char *otherwise) {
    return field_get(config, preferred) != NULL ? preferred : otherwise;
}

json_t *field_default(const json_t *config, const char *name, json_t *value) {
    json_t *copy = json_copy((json_t *)config);
    if (field_get(config, name) == NULL) {
        json_object_set(copy, name, value);
    }
    json_decref(value);
    return copy;
}

Status field_option(const json_t *config, const char *name, double *value, Error *error) {
    const json_t *field = field_get(config, name);
    return json_is_number(field) && json_number_value(field) == 0
               ? STATUS_OK
               : field_positive(config, name, value, error);
}

Status field_width(const json_t *config, const char *name, int32_t most, int32_t *width,
                   Error *error) {
    TRY(field_integer(config, name, 1, ARCHITECTURE_MAX_WIDTH, width, error));
    if (*width == 0 || *width > most || *width % BACKEND_WIDTH_UNIT != 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "%s is %d, but must be a multiple of %d, at most %d", name, *width,
                         BACKEND_WIDTH_UNIT, most);
    }
    return STATUS_OK;
}

Status field_count(const json_t *config, const char *name, int32_t least, int32_t most,
                   int32_t *count, Error *error) {
    TRY(field_integer(config, name, least, INT32_MAX, count, error));
    if (*count > most) {
        return error_set(error, STATUS_UNSUPPORTED, "%s is %d, and more than %d is not supported",
                         name, *count, most);
    }
    return STATUS_OK;
}

Status field_off(const json_t *config, const char *name, Error *error) {
    const json_t *field = field_get(config, name);
    return field == NULL || json_is_false(field)
               ? STATUS_OK
               : error_set(error, STATUS_UNSUPPORTED, "%s is not supported", name);
}

Status field_only(const json_t *config, const char *name, const char *only, Error *error) {
    const char *word = only;
    TRY(field_string(config, name, &word, error));
    if (strcmp(word, only) != 0) {
        return error_set(error, STATUS_UNSUPPORTED, "%s \"%.64s\" is not supported: only %s is",
                         name, word, only);
    }
    return STATUS_OK;
}
