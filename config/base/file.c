#include "config/base/file.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "config/base/memory.h"

Status file_read_text(const char *path, size_t limit, Bytes *text, Error *error) {
    FILE *file = fopen(path, "rbe");
    if (file == NULL) {
        Status status = errno == ENOENT ? STATUS_NOT_FOUND : STATUS_SYSTEM;
        return error_set(error, status, "%s: %s", path, strerror(errno));
    }
    char chunk[1 << 16];
    while (!feof(file) && !ferror(file) && text->length <= limit) {
        bytes_append(text, chunk, fread(chunk, 1, sizeof chunk, file));
    }
    Status status = STATUS_OK;
    if (ferror(file)) {
        status = error_set(error, STATUS_SYSTEM, "%s: %s", path, strerror(errno));
    } else if (text->length > limit) {
        status = error_set(error, STATUS_TOO_LARGE, "%s: larger than %zu bytes", path, limit);
    }
    fclose(file);
    if (status != STATUS_OK) {
        bytes_free(text);
    } else if (strncmp(text->data, "\xEF\xBB\xBF", 3) == 0) {
        bytes_consume(text, 3);
    }
    return status;
}

// The parser names only the token at which it stopped, which ends at `end`.
static const char *explain_json(const Bytes *text, size_t end) {
    if (text->data[strspn(text->data, " \t\r\n")] == '\0') {
        return " (the file is empty)";
    }
    if (end == 0 || end > text->length) {
        return "";
    }
    char last = text->data[--end];
    if (last == '/' || last == '#') {
        return " (JSON has no comments)";
    }
    while (end > 0 && isspace((unsigned char)text->data[end - 1])) {
        end--;
    }
    bool follows_comma = end > 0 && text->data[end - 1] == ',';
    return follows_comma && (last == '}' || last == ']') ? " (no comma may follow the last item)"
                                                         : "";
}

Status file_parse_json(const char *path, const Bytes *text, size_t flags, json_t **object,
                       Error *error) {
    json_error_t cause;
    json_auto_t *root = json_loadb(text->data, text->length, flags, &cause);
    if (root == NULL) {
        return error_set(error, STATUS_INVALID, "%s: line %d: %s%s", path, cause.line, cause.text,
                         explain_json(text, (size_t)cause.position));
    }
    if (!json_is_object(root)) {
        return error_set(error, STATUS_INVALID, "%s: not a JSON object", path);
    }
    *object = json_incref(root);
    return STATUS_OK;
}

Status file_read_json(const char *path, size_t limit, size_t flags, json_t **object, Error *error) {
    AUTO_FREE Bytes text = {0};
    TRY(file_read_text(path, limit, &text, error));
    return file_parse_json(path, &text, flags, object, error);
}

int64_t file_size(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 ? facts.st_size : -1;
}

size_t file_room(int descriptor) {
    struct statvfs disk;
    // Some network file systems report no size at all.
    bool is_known = fstatvfs(descriptor, &disk) == 0 && disk.f_blocks > 0;
    return is_known ? disk.f_bavail * disk.f_frsize : SIZE_MAX;
}
