#include "tests/fuzz/input.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/numbers.h"
#include "config/base/status.h"

Slice input_take(Slice *input) {
    Slice part = {input->data, strnlen(input->data, input->length)};
    size_t taken = MIN(part.length + 1, input->length);
    *input = (Slice){input->data + taken, input->length - taken};
    return part;
}

uint8_t input_take_last(Slice *input) {
    return input->length > 0 ? (uint8_t)input->data[--input->length] : 0;
}

static int remove_entry(const char *path, const struct stat *entry, int kind, struct FTW *place) {
    (void)entry;
    (void)kind;
    (void)place;
    return remove(path);
}

static void remove_folder(void) {
    nftw(input_folder(), remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

const char *input_folder(void) {
    static char template[] = "/dev/shm/pagoda-fuzz-XXXXXX";
    static const char *folder;
    if (folder == NULL) {
        folder = mkdtemp(template);
        INVARIANT(folder != NULL && atexit(remove_folder) == 0);
    }
    return folder;
}

const char *input_write(const char *name, Slice contents, size_t zeros) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", input_folder(), name);
    unlink(path);
    if (contents.length + zeros > 0) {
        int file = creat(path, 0600);
        INVARIANT(write(file, contents.data, contents.length) == (ssize_t)contents.length);
        INVARIANT(ftruncate(file, (off_t)(contents.length + zeros)) == 0 && close(file) == 0);
    }
    return path;
}
