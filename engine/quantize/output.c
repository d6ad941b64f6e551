#include "engine/quantize/output.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/file.h"
#include "config/base/memory.h"
#include "engine/load/gguf/metadata.h"

static Status describe_failure(const Output *output, Error *error) {
    return error_set(error, STATUS_SYSTEM, "%s: %s", output->path, strerror(errno));
}

static Status check_room(const Output *output, size_t bytes, Error *error) {
    size_t room = file_room(output->descriptor);
    if (bytes > room) {
        return error_set(error, STATUS_SYSTEM, "%s: needs %.1f MB, but the disk has %.1f MB free",
                         output->path, (double)bytes / 1e6, (double)room / 1e6);
    }
    return STATUS_OK;
}

Status output_open(Output *output, const char *path, size_t bytes, Error *error) {
    *output = (Output){path, memory_format("%s.%d.incomplete", path, (int)getpid()), false, -1, 0};
    AUTO_FREE char *copy = memory_format("%s", path);
    output->descriptor = open(dirname(copy), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    // NFS has no files without a name.
    if (output->descriptor < 0 && errno == EOPNOTSUPP) {
        output->descriptor =
            open(output->draft_path, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
        output->has_draft = output->descriptor >= 0;
    }
    return output->descriptor < 0 ? describe_failure(output, error)
                                  : check_room(output, bytes, error);
}

Status output_append(Output *output, const void *data, size_t length, Error *error) {
    for (size_t done = 0; done < length;) {
        ssize_t written = write(output->descriptor, (const char *)data + done, length - done);
        if (written < 0) {
            return describe_failure(output, error);
        }
        done += (size_t)written;
    }
    output->length += length;
    return STATUS_OK;
}

Status output_pad(Output *output, Error *error) {
    static const char zeros[GGUF_DEFAULT_ALIGNMENT];
    return output_append(output, zeros, -output->length % sizeof zeros, error);
}

Status output_finish(Output *output, Error *error) {
    char unnamed[64];
    snprintf(unnamed, sizeof unnamed, "/proc/self/fd/%d", output->descriptor);
    if (fsync(output->descriptor) != 0 ||
        (!output->has_draft &&
         linkat(AT_FDCWD, unnamed, AT_FDCWD, output->draft_path, AT_SYMLINK_FOLLOW) != 0)) {
        return describe_failure(output, error);
    }
    output->has_draft = rename(output->draft_path, output->path) != 0;
    return output->has_draft ? describe_failure(output, error) : STATUS_OK;
}

void output_close(Output *output) {
    if (output->descriptor >= 0) {
        close(output->descriptor);
    }
    if (output->has_draft) {
        unlink(output->draft_path);
    }
    free(output->draft_path);
}
