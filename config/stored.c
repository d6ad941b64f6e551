#include "config/stored.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/file.h"
#include "config/base/memory.h"

enum {
    STORED_MAX_BYTES = 16 << 20,
};

static Status check_version(const json_t *version, int newest, Error *error) {
    double number = version == NULL || json_is_null(version) ? 1 : json_number_value(version);
    if (number < 1 || number != floor(number)) {
        return error_set(error, STATUS_INVALID,
                         "version: must be a whole number, such as %d, unquoted", newest);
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

Status stored_lock(const char *path, StoredLock *lock, Error *error) {
    char *real = realpath(path, NULL);
    lock->path = real != NULL ? real : memory_format("%s", path);
    char *copy = memory_format("%s", lock->path);
    lock->folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    Status status = STATUS_OK;
    if (lock->folder < 0 || flock(lock->folder, LOCK_EX) != 0) {
        status = error_set(error, STATUS_SYSTEM, "%s: its folder: %s", path, strerror(errno));
        stored_unlock(lock);
    }
    free(copy);
    return status;
}

void stored_unlock(StoredLock *lock) {
    if (lock->folder >= 0) {
        close(lock->folder);
    }
    free(lock->path);
}

// The owner is kept so that the server can still read a file that root has changed.
static bool fill(int file, const char *original, const char *text) {
    struct stat details;
    return (stat(original, &details) != 0 || fchown(file, details.st_uid, (gid_t)-1) == 0) &&
           fchmod(file, S_IRUSR | S_IWUSR) == 0 && dprintf(file, "%s\n", text) >= 0 &&
           fsync(file) == 0;
}

static Status replace_text(const StoredLock *lock, const char *text, Error *error) {
    char *draft = memory_format("%s.XXXXXX", lock->path);
    int file = mkostemp(draft, O_CLOEXEC);
    Status status = STATUS_OK;
    if (file < 0 || !fill(file, lock->path, text) || rename(draft, lock->path) != 0 ||
        fsync(lock->folder) != 0) {
        status = error_set(error, STATUS_SYSTEM, "cannot replace it: %s", strerror(errno));
    }
    if (file >= 0) {
        close(file);
        unlink(draft);
    }
    free(draft);
    return status;
}

Status stored_replace(const StoredLock *lock, const json_t *object, Error *error) {
    char *text = json_dumps(object, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    Status status = strlen(text) < STORED_MAX_BYTES
                        ? replace_text(lock, text, error)
                        : error_set(error, STATUS_TOO_LARGE, "it would be larger than %d bytes",
                                    STORED_MAX_BYTES);
    free(text);
    return error_wrap(error, status, "%s", lock->path);
}
