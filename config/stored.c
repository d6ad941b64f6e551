#include "config/stored.h"

#include <math.h>

#include "config/base/file.h"

static Status check_version(const json_t *version, int newest, Error *error) {
    double number = version == NULL ? 1 : json_number_value(version);
    if (number < 1 || number != floor(number)) {
        return error_set(error, STATUS_INVALID, "version: must be a whole number, such as %d",
                         newest);
    }
    if (number > newest) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "version %g needs a newer Pagoda; this one reads up to version %d", number,
                         newest);
    }
    return STATUS_OK;
}

Status stored_read(const char *path, int newest, json_t **object, Error *error) {
    json_t *root = NULL;
    TRY(file_read_json(path, STORED_MAX_BYTES, JSON_REJECT_DUPLICATES, &root, error));
    Status status = check_version(json_object_get(root, "version"), newest, error);
    if (status != STATUS_OK) {
        json_decref(root);
        return error_wrap(error, status, "%s", path);
    }
    *object = root;
    return STATUS_OK;
}
