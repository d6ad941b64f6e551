#include "engine/text/grammar/keywords.h"

#include <math.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

enum {
    SHOWN_PATH_BYTES = 200,
};

static const char *const type_names[] = {"null",   "boolean", "integer", "number",
                                         "string", "array",   "object"};

// With the type that each one is about.
static const struct {
    const char *name;
    int type;
    const char *reads; // A neighbour on which its meaning depends.
} enforced[] = {
    {"$ref", 0, NULL},
    {"allOf", 0, NULL},
    {"anyOf", 0, NULL},
    {"oneOf", 0, NULL},
    {"type", 0, NULL},
    {"enum", 0, NULL},
    {"const", 0, NULL},
    {"minimum", TYPE_NUMBER, NULL},
    {"maximum", TYPE_NUMBER, NULL},
    {"exclusiveMinimum", TYPE_NUMBER, NULL},
    {"exclusiveMaximum", TYPE_NUMBER, NULL},
    {"multipleOf", TYPE_NUMBER, NULL},
    {"pattern", TYPE_STRING, NULL},
    {"format", TYPE_STRING, NULL},
    {"minLength", TYPE_STRING, NULL},
    {"maxLength", TYPE_STRING, NULL},
    {"items", TYPE_ARRAY, "prefixItems"},
    {"prefixItems", TYPE_ARRAY, "items"},
    {"minItems", TYPE_ARRAY, NULL},
    {"maxItems", TYPE_ARRAY, NULL},
    {"properties", TYPE_OBJECT, "additionalProperties"},
    {"additionalProperties", TYPE_OBJECT, "properties"},
    {"required", TYPE_OBJECT, NULL},
};

// Any keyword in neither table is an annotation, as the standard says.
static const char *const refused[] = {
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "maxProperties",
    "minProperties",
    "not",
    "patternProperties",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
};

Status keyword_blame(const SchemaCompiler *compiler, const char *keyword, Status status) {
    if (status == STATUS_OK) {
        return status;
    }
    const char *path = bytes_slice(&compiler->path).data;
    size_t hidden = MAX(compiler->path.length, SHOWN_PATH_BYTES) - SHOWN_PATH_BYTES;
    Error fault = *compiler->error;
    return error_set(compiler->error, status, "'%s' at %s%s %.200s", keyword,
                     hidden > 0 ? "..." : "#", path + hidden, fault.message);
}

Status keyword_refuse(const SchemaCompiler *compiler, const char *keyword, const char *fault) {
    return keyword_blame(compiler, keyword,
                         error_set(compiler->error, STATUS_INVALID, "%s", fault));
}

json_t *keyword_get(const json_t *schema, const char *keyword) {
    json_t *value = json_object_get(schema, keyword);
    return json_is_null(value) && strcmp(keyword, "const") != 0 ? NULL : value;
}

static bool is_whole_number(const json_t *value) {
    return json_is_number(value) && json_number_value(value) == floor(json_number_value(value));
}

Status keyword_count(const SchemaCompiler *compiler, const json_t *schema, const char *keyword,
                     int32_t *count) {
    const json_t *value = keyword_get(schema, keyword);
    if (value != NULL && (!is_whole_number(value) || json_number_value(value) < 0)) {
        return keyword_refuse(compiler, keyword, "must be a whole number, from 0");
    }
    if (value != NULL) {
        *count = (int32_t)fmin(json_number_value(value), EXPRESSION_UNBOUNDED);
    }
    return STATUS_OK;
}

int keyword_type_named(const json_t *name) {
    for (size_t i = 0; i < COUNT_OF(type_names); i++) {
        if (json_is_string(name) && slice_equal(field_slice(name), slice_of(type_names[i]))) {
            return 1 << i == TYPE_NUMBER ? TYPE_NUMBER | TYPE_INTEGER : 1 << i;
        }
    }
    return 0;
}

Status keyword_types(const SchemaCompiler *compiler, const json_t *schema, int *types) {
    const json_t *field = keyword_get(schema, "type");
    size_t count = json_is_array(field) ? json_array_size(field) : field != NULL;
    *types = field != NULL ? 0 : *types;
    compiler->all->work += (int64_t)count;
    for (size_t i = 0; i < count; i++) {
        int type = keyword_type_named(json_is_array(field) ? json_array_get(field, i) : field);
        if (type == 0) {
            return keyword_refuse(compiler, "type", "must be a JSON type, or a list of them");
        }
        *types |= type;
    }
    return STATUS_OK;
}

int keyword_implied_types(const json_t *schema) {
    int types = 0;
    for (size_t i = 0; i < COUNT_OF(enforced); i++) {
        types |= keyword_get(schema, enforced[i].name) != NULL ? enforced[i].type : 0;
    }
    return types;
}

int keyword_type_of(const json_t *value) {
    static const int types[] = {
        [JSON_OBJECT] = TYPE_OBJECT, [JSON_ARRAY] = TYPE_ARRAY,  [JSON_STRING] = TYPE_STRING,
        [JSON_REAL] = TYPE_NUMBER,   [JSON_TRUE] = TYPE_BOOLEAN, [JSON_FALSE] = TYPE_BOOLEAN,
        [JSON_NULL] = TYPE_NULL,
    };
    return is_whole_number(value) ? TYPE_NUMBER | TYPE_INTEGER : types[json_typeof(value)];
}

// As generators of schemas write for an ordinary list or map.
static bool asks_nothing(const char *keyword, const json_t *value) {
    bool is_any_string = json_object_size(value) == 1 &&
                         keyword_type_named(keyword_get(value, "type")) == TYPE_STRING;
    return (strcmp(keyword, "uniqueItems") == 0 && json_is_false(value)) ||
           (strcmp(keyword, "propertyNames") == 0 && is_any_string);
}

Status keyword_check_all(const SchemaCompiler *compiler, const json_t *schema) {
    if (!json_is_object(schema) && !json_is_boolean(schema)) {
        return keyword_refuse(compiler, "schema", "must be an object");
    }
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        const json_t *value = keyword_get(schema, refused[i]);
        if (value != NULL && !asks_nothing(refused[i], value)) {
            return keyword_refuse(compiler, refused[i], "cannot be enforced");
        }
    }
    return STATUS_OK;
}

Status keyword_merge(SchemaCompiler *compiler, const json_t *outer, const char *keyword,
                     const json_t **schema) {
    const json_t *inner = *schema;
    json_t *merged = json_object();
    json_array_append_new(compiler->merged, merged);
    compiler->all->work += SCHEMA_WORK;
    for (size_t i = 0; i < COUNT_OF(enforced); i++) {
        const char *name = enforced[i].name;
        json_t *own = keyword_get(inner, name);
        json_t *added = strcmp(name, keyword) != 0 ? keyword_get(outer, name) : NULL;
        bool is_same = keyword_type_named(own) != 0 && json_equal(own, added);
        bool is_read = enforced[i].reads != NULL && keyword_get(inner, enforced[i].reads) != NULL;
        if (added != NULL && ((own != NULL && !is_same) || is_read)) {
            Status status = error_set(compiler->error, STATUS_UNSUPPORTED,
                                      "cannot be enforced together with the one in '%s'", keyword);
            return keyword_blame(compiler, name, status);
        }
        json_object_set(merged, name, added != NULL ? added : own);
        *schema = added != NULL && !json_is_false(inner) ? merged : *schema;
    }
    return *schema == merged ? keyword_check_all(compiler, inner) : STATUS_OK;
}
