#include "engine/load/modules.h"

#include <string.h>

#include "config/base/field.h"
#include "config/base/file.h"
#include "config/base/memory.h"

enum {
    MAX_BYTES = 64 << 10,
};

static bool is_module(const json_t *module) {
    const char *path = json_string_value(field_get(module, "path"));
    return json_is_string(field_get(module, "type")) && path != NULL && strchr(path, '/') == NULL &&
           path[0] != '.';
}

Status modules_read(const char *folder, json_t **modules, Error *error) {
    AUTO_FREE char *path = memory_format("%s/" MODULES_FILE, folder);
    AUTO_FREE Bytes text = {0};
    if (file_size(path) < 0) {
        return STATUS_OK;
    }
    TRY(file_read_text(path, MAX_BYTES, &text, error));
    json_error_t cause;
    json_auto_t *list = json_loadb(bytes_slice(&text).data, text.length, 0, &cause);
    if (list == NULL) {
        return error_set(error, STATUS_INVALID, "%s: line %d: %s", path, cause.line, cause.text);
    }
    bool is_valid = json_array_size(list) > 0;
    for (size_t i = 0; i < json_array_size(list); i++) {
        is_valid = is_valid && is_module(json_array_get(list, i));
    }
    if (!is_valid) {
        return error_set(error, STATUS_INVALID,
                         "%s: must list modules, each with a type, and a path that is empty or "
                         "names a folder beside it",
                         path);
    }
    *modules = json_incref(list);
    return STATUS_OK;
}
