#include "config/dotted.h"

#include <string.h>

#include "config/base/bytes.h"

enum {
    MOST_DOTS = 16,
};

// NULL if it is not UTF-8.
static json_t *read_value(const char *text, bool is_list) {
    json_t *value = is_list ? NULL : json_loads(text, JSON_DECODE_ANY, NULL);
    value = value != NULL ? value : json_string(text);
    if (!is_list || value == NULL) {
        return value;
    }
    json_decref(value);
    json_t *list = json_array();
    for (const char *end = text + strlen(text); text <= end; text += strcspn(text, ",") + 1) {
        json_array_append_new(list, json_stringn(text, strcspn(text, ",")));
    }
    return list;
}

Status dotted_add(json_t *objects, const char *key, const char *path, const char *text,
                  Error *error) {
    json_t *parent = objects;
    Slice name = slice_of(key);
    for (int dots = 0; *path == '.'; dots++) {
        if (!json_is_object(json_object_getn(parent, name.data, name.length))) {
            json_object_setn_new(parent, name.data, name.length, json_object());
        }
        parent = json_object_getn(parent, name.data, name.length);
        name = (Slice){path + 1, strcspn(path + 1, ".=+")};
        path = name.data + name.length;
        if (name.length == 0 || dots == MOST_DOTS) {
            return error_set(error, STATUS_INVALID, "a name must follow each of up to %d dots",
                             MOST_DOTS);
        }
    }
    json_t *value = read_value(text, *path == '+');
    if (json_array_extend(json_object_getn(parent, name.data, name.length), value) == 0) {
        json_decref(value);
    } else if (json_object_setn_new(parent, name.data, name.length, value) != 0) {
        return error_set(error, STATUS_INVALID, "must be UTF-8");
    }
    return STATUS_OK;
}
