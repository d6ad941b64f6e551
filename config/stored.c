#include "config/stored.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <linux/limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "config/base/file.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/yaml_file.h"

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

// Takes over `root`.
static Status admit(const char *path, json_t *root, int newest, json_t **object, Error *error) {
    Status status = check_version(json_object_get(root, "version"), newest, error);
    if (status != STATUS_OK) {
        json_decref(root);
        return error_wrap(error, status, "%s", path);
    }
    *object = root;
    return STATUS_OK;
}

Status stored_read(const char *path, int newest, json_t **object, Error *error) {
    json_t *root = NULL;
    TRY(file_read_json(path, STORED_MAX_BYTES, JSON_REJECT_DUPLICATES, &root, error));
    return admit(path, root, newest, object, error);
}

Status stored_parse(const char *name, Slice text, int newest, json_t **object, Error *error) {
    json_t *root = NULL;
    const Bytes bytes = {(char *)text.data, text.length, 0};
    TRY(file_parse_json(name, &bytes, JSON_REJECT_DUPLICATES, &root, error));
    return admit(name, root, newest, object, error);
}

Status stored_read_settings(const char *path, int newest, json_t **object, Error *error) {
    Bytes text = {0};
    TRY(file_read_text(path, STORED_MAX_BYTES, &text, error));
    json_t *root = NULL;
    Status status = file_parse_json(path, &text, JSON_REJECT_DUPLICATES, &root, error);
    if (status != STATUS_OK && fnmatch("*.y?(a)ml", path, FNM_EXTMATCH | FNM_CASEFOLD) == 0) {
        status = error_wrap(error, yaml_file_parse(bytes_slice(&text), &root, error), "%s", path);
    }
    bytes_free(&text);
    return status == STATUS_OK ? admit(path, root, newest, object, error) : status;
}

static char *follow_links(const char *path) {
    char *real = realpath(path, NULL);
    return real != NULL ? real : memory_format("%s", path);
}

Status stored_lock(const char *path, StoredLock *lock, Error *error) {
    lock->path = follow_links(path);
    AUTO_FREE char *copy = memory_format("%s", lock->path);
    lock->folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (lock->folder < 0 || flock(lock->folder, LOCK_EX) != 0) {
        return error_set(error, STATUS_SYSTEM, "%s: its folder: %s", path, strerror(errno));
    }
    return STATUS_OK;
}

void stored_unlock(StoredLock *lock) {
    if (lock->folder >= 0) {
        close(lock->folder);
    }
    free(lock->path);
}

// These hold a file's ACL and its SELinux label. The draft may have had an ACL from its folder.
static bool copy_attributes(const char *original, int draft) {
    fremovexattr(draft, "system.posix_acl_access");
    AUTO_FREE char *names = memory_allocate(XATTR_LIST_MAX + XATTR_SIZE_MAX, 1);
    char *value = names + XATTR_LIST_MAX;
    ssize_t length = listxattr(original, names, XATTR_LIST_MAX);
    bool copied = true;
    for (ssize_t at = 0; copied && at < length; at += (ssize_t)strlen(names + at) + 1) {
        ssize_t size = getxattr(original, names + at, value, XATTR_SIZE_MAX);
        copied = size >= 0 && fsetxattr(draft, names + at, value, (size_t)size, 0) == 0;
    }
    return copied;
}

// Whether the draft can be made to serve all who read the original, as the server does. It cannot
// if the original has other names, or an owner that the caller may not give files to.
static bool takes_place_of(const char *original, int draft) {
    struct stat details;
    if (stat(original, &details) != 0) {
        return true;
    }
    return details.st_nlink == 1 && fchown(draft, details.st_uid, details.st_gid) == 0 &&
           copy_attributes(original, draft) && fchmod(draft, details.st_mode & ALLPERMS) == 0;
}

// The room comes first, so that a full disk leaves the file as it was.
static bool overwrite(const char *path, const char *text) {
    int file = open(path, O_WRONLY | O_CLOEXEC);
    if (file < 0) {
        return false;
    }
    off_t length = (off_t)strlen(text) + 1;
    bool written = (fallocate(file, FALLOC_FL_KEEP_SIZE, 0, length) == 0 || errno == EOPNOTSUPP) &&
                   dprintf(file, "%s\n", text) >= 0 && ftruncate(file, length) == 0 &&
                   fsync(file) == 0;
    return close(file) == 0 && written;
}

// The draft is on the disk in either case, so a crash leaves one whole copy.
static bool commit(const StoredLock *lock, const char *draft, int file, const char *text) {
    bool replaces = takes_place_of(lock->path, file);
    if (dprintf(file, "%s\n", text) < 0 || fsync(file) != 0) {
        return false;
    }
    return replaces ? rename(draft, lock->path) == 0 && fsync(lock->folder) == 0
                    : overwrite(lock->path, text);
}

static Status replace_text(const StoredLock *lock, const char *text, Error *error) {
    AUTO_FREE char *draft = memory_format("%s.XXXXXX", lock->path);
    int file = mkostemp(draft, O_CLOEXEC);
    Status status = STATUS_OK;
    if (file < 0 || !commit(lock, draft, file, text)) {
        status = error_set(error, STATUS_SYSTEM, "cannot replace it: %s", strerror(errno));
    }
    if (file >= 0) {
        close(file);
        unlink(draft);
    }
    return status;
}

Status stored_format(const json_t *object, char **text, Error *error) {
    *text = json_dumps(object, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    return strlen(*text) < STORED_MAX_BYTES
               ? STATUS_OK
               : error_set(error, STATUS_TOO_LARGE, "it would be larger than %d bytes",
                           STORED_MAX_BYTES);
}

Status stored_replace(const StoredLock *lock, const json_t *object, Error *error) {
    AUTO_FREE char *text = NULL;
    Status status = stored_format(object, &text, error);
    if (status == STATUS_OK) {
        status = replace_text(lock, text, error);
    }
    return error_wrap(error, status, "%s", lock->path);
}

// The mode is asked too, since root may write to any file, and a rename would pass it by.
Status stored_check_writable(const StoredLock *lock, Error *error) {
    struct stat details;
    if (stat(lock->path, &details) == 0 && (details.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)) == 0) {
        return error_set(error, STATUS_UNSUPPORTED, "it is read-only: its mode is %04o",
                         details.st_mode & ALLPERMS);
    }
    if (access(lock->path, W_OK) != 0 && errno != ENOENT) {
        return error_set(error, STATUS_UNSUPPORTED, "it is read-only: %s", strerror(errno));
    }
    if (faccessat(lock->folder, ".", W_OK, 0) != 0) {
        return error_set(error, STATUS_UNSUPPORTED, "its folder is read-only: %s", strerror(errno));
    }
    return STATUS_OK;
}

static char *records_path(const char *path) {
    return memory_format("%s.changes", path);
}

// As far as the caller can, gives a new file of records to all who may change the original.
static void share_like(const char *original, int file) {
    struct stat details;
    if (stat(original, &details) == 0) {
        bool has_group = fchown(file, details.st_uid, details.st_gid) == 0 ||
                         fchown(file, (uid_t)-1, details.st_gid) == 0;
        copy_attributes(original, file);
        fchmod(file, details.st_mode & (has_group ? DEFFILEMODE : S_IRUSR | S_IWUSR));
    }
}

// A line that a crash cut short is ended first, so that it spoils no other.
static bool append_line(int file, off_t size, const json_t *record) {
    char last = '\n';
    AUTO_FREE char *text = json_dumps(record, JSON_COMPACT | JSON_REAL_PRECISION(15));
    return (size == 0 || pread(file, &last, 1, size - 1) == 1) &&
           dprintf(file, "%s%s\n", last == '\n' ? "" : "\n", text) >= 0 && fsync(file) == 0;
}

Status stored_replace_with_record(const StoredLock *lock, const json_t *object,
                                  const json_t *record, Error *error) {
    AUTO_FREE char *path = records_path(lock->path);
    int file = open(path, O_RDWR | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file < 0) {
        return error_set(error, STATUS_SYSTEM, "%s: %s", path, strerror(errno));
    }
    off_t size = lseek(file, 0, SEEK_END);
    if (size == 0) {
        share_like(lock->path, file);
    }
    Status status = append_line(file, size, record)
                        ? stored_replace(lock, object, error)
                        : error_set(error, STATUS_SYSTEM, "%s: %s", path, strerror(errno));
    if (status != STATUS_OK && ftruncate(file, size) == 0 && size == 0) {
        unlink(path);
    }
    close(file);
    return status;
}

// A line that is no whole object was cut by a crash, or by where the reading began.
Status stored_read_records(const char *path, size_t most, json_t **records, Error *error) {
    AUTO_FREE char *real = follow_links(path);
    AUTO_FREE char *name = records_path(real);
    FILE *file = fopen(name, "re");
    if (file == NULL && errno != ENOENT) {
        return error_set(error, STATUS_SYSTEM, "%s: %s", name, strerror(errno));
    }
    *records = json_array();
    if (file == NULL) {
        return STATUS_OK;
    }
    fseeko(file, MAX(0, file_size(name) - STORED_MAX_BYTES), SEEK_SET);
    AUTO_FREE char *line = NULL;
    for (size_t room = 0; getline(&line, &room, file) > 0;) {
        json_array_append_new(*records, json_loads(line, 0, NULL));
        if (json_array_size(*records) > most) {
            json_array_remove(*records, 0);
        }
    }
    fclose(file);
    return STATUS_OK;
}
