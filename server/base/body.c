#include "server/base/body.h"

#include <math.h>
#include <string.h>

#include "server/base/json_repair.h"
#include "server/base/limits.h"

const JsonLimits body_inner_limits = {LIMIT_JSON_DEPTH, LIMIT_JSON_VALUES, LIMIT_JSON_CONTAINERS};

// Returns the index of the closing quote.
static size_t skip_string(Slice text, size_t opening) {
    size_t i = opening + 1;
    while (i < text.length && text.data[i] != '"') {
        i += text.data[i] == '\\' ? 2 : 1;
    }
    return i;
}

static Status count_within(Slice text, const JsonLimits *limits, BodyCounts *counts, Error *error) {
    int32_t depth = 0;
    for (size_t i = 0; i < text.length && depth <= limits->depth; i++) {
        char byte = text.data[i];
        bool opens = byte == '[' || byte == '{';
        depth += opens - (byte == ']' || byte == '}');
        counts->containers += opens;
        counts->values += opens || byte == ',';
        if (byte == '"') {
            i = skip_string(text, i);
        }
    }
    if (depth > limits->depth) {
        return error_set(error, STATUS_INVALID, "JSON is nested over %d deep", limits->depth);
    }
    if (counts->containers > limits->containers) {
        return error_set(error, STATUS_INVALID, "JSON has over %d arrays and objects",
                         limits->containers);
    }
    if (counts->values > limits->values) {
        return error_set(error, STATUS_INVALID, "JSON has over %d values", limits->values);
    }
    return STATUS_OK;
}

Status body_count(Slice text, BodyCounts *counts, Error *error) {
    return count_within(text, &body_inner_limits, counts, error);
}

static json_t *load(Slice text, json_error_t *failure) {
    const size_t flags = JSON_ALLOW_NUL | JSON_DECODE_ANY;
    json_t *parsed = json_loadb(text.data, text.length, flags, failure);
    if (parsed == NULL) {
        AUTO_FREE Bytes copy = {0};
        bytes_append(&copy, text.data, text.length);
        parsed = json_repair(&copy) ? json_loadb(copy.data, copy.length, flags, failure) : NULL;
    }
    return parsed;
}

Status body_parse(Slice text, const JsonLimits *limits, json_t **body, ApiError *error) {
    // A request saved by an editor, and sent with `curl -d @file`, may have a byte-order mark.
    if (slice_starts_with(text, slice_of("\xEF\xBB\xBF"))) {
        text = (Slice){text.data + 3, text.length - 3};
    }
    Error excess;
    if (count_within(text, limits, &(BodyCounts){0}, &excess) != STATUS_OK) {
        return api_error_set(error, 400, NULL, "the body's %s", excess.message);
    }
    json_error_t failure;
    json_auto_t *parsed = load(text, &failure);
    if (parsed == NULL) {
        return api_error_set(error, 400, NULL, "the body is not JSON: %s, at byte %d", failure.text,
                             failure.position);
    }
    if (!json_is_object(parsed)) {
        return api_error_set(error, 400, NULL, "the body must be a JSON object");
    }
    *body = json_incref(parsed);
    return STATUS_OK;
}

const char *body_either(const json_t *object, const char *name, const char *alias) {
    return field_get(object, name) == NULL && field_get(object, alias) != NULL ? alias : name;
}

Status body_boolean(const json_t *object, const char *name, bool *value, ApiError *error) {
    const json_t *field = field_get(object, name);
    if (json_is_boolean(field)) {
        *value = json_is_true(field);
    } else if (field != NULL) {
        return api_error_invalid(error, name, "must be true or false");
    }
    return STATUS_OK;
}

Status body_string(const json_t *object, const char *name, Slice *value, ApiError *error) {
    const json_t *field = field_get(object, name);
    if (json_is_string(field)) {
        *value = field_slice(field);
    } else if (field != NULL) {
        return api_error_invalid(error, name, "must be a string");
    }
    return STATUS_OK;
}

bool body_is_within(const json_t *field, double least, double most) {
    double number = json_number_value(field);
    return json_is_number(field) && number >= least && number <= most;
}

// Some clients have one type of number, and write 16 as 16.0.
static bool is_whole_within(const json_t *field, double least, double most) {
    double number = json_number_value(field);
    return body_is_within(field, least, most) && number == floor(number);
}

Status body_number(const json_t *object, const char *name, double least, double most, float *value,
                   ApiError *error) {
    const json_t *field = field_get(object, name);
    if (body_is_within(field, least, most)) {
        *value = (float)json_number_value(field);
    } else if (field != NULL) {
        return api_error_invalid(error, name, "must be a number from %g to %g", least, most);
    }
    return STATUS_OK;
}

Status body_seed(const json_t *object, const char *name, int64_t *value, ApiError *error) {
    const json_t *field = field_get(object, name);
    double number = json_number_value(field);
    if (json_is_integer(field)) {
        *value = json_integer_value(field);
    } else if (is_whole_within(field, -0x1p62, 0x1p62)) {
        *value = (int64_t)number;
    } else if (is_whole_within(field, -INFINITY, INFINITY)) {
        memcpy(value, &number, sizeof *value);
    } else if (field != NULL) {
        return api_error_invalid(error, name, "must be an integer");
    }
    return STATUS_OK;
}

Status body_capped_int32(const json_t *object, const char *name, double least, int32_t *value,
                         ApiError *error) {
    const json_t *field = field_get(object, name);
    if (is_whole_within(field, least, INFINITY)) {
        *value = (int32_t)fmax(fmin(json_number_value(field), INT32_MAX), INT32_MIN);
    } else if (field != NULL) {
        return isinf(least)
                   ? api_error_invalid(error, name, "must be an integer")
                   : api_error_invalid(error, name, "must be an integer, %g or more", least);
    }
    return STATUS_OK;
}

Status body_int32(const json_t *object, const char *name, int32_t least, int32_t most,
                  int32_t *value, ApiError *error) {
    const json_t *field = field_get(object, name);
    if (is_whole_within(field, least, most)) {
        *value = (int32_t)json_number_value(field);
    } else if (field != NULL) {
        return api_error_invalid(error, name, "must be an integer from %d to %d", least, most);
    }
    return STATUS_OK;
}

Status body_token_ids(const json_t *array, const char *name, int32_t vocabulary, TokenList *tokens,
                      ApiError *error) {
    if (!json_is_array(array)) {
        return api_error_invalid(error, name, "must be a list of token ids");
    }
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *id = json_array_get(array, i);
        if (!is_whole_within(id, 0, vocabulary - 1)) {
            return api_error_invalid(error, name, "item %zu is not a token id from 0 to %d", i,
                                     vocabulary - 1);
        }
        token_list_append(tokens, (int32_t)json_number_value(id));
    }
    return STATUS_OK;
}
