// Files that last as long as one test. A suite sets `.fini = scratch_remove`.
#pragma once

#include <criterion/criterion.h>
#include <ftw.h>
#include <jansson.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/bytes.h"

#define SCRATCH_PATTERN P_tmpdir "/pagoda-test-XXXXXX"

typedef struct {
    char text[PATH_MAX];
} ScratchPath;

// Empty until the test first needs it. Weak, so that all of a program's files share one.
__attribute__((weak)) char scratch_folder[sizeof SCRATCH_PATTERN];

// The folder is always a new one, since a test that crashes leaves its own behind.
static inline ScratchPath scratch_path(const char *name) {
    if (scratch_folder[0] == '\0') {
        strcpy(scratch_folder, SCRATCH_PATTERN);
        cr_assert_not_null(mkdtemp(scratch_folder));
    }
    ScratchPath path;
    snprintf(path.text, sizeof path.text, "%s/%s", scratch_folder, name);
    return path;
}

static inline ScratchPath scratch_write_bytes(const char *name, Slice content) {
    ScratchPath path = scratch_path(name);
    FILE *file = fopen(path.text, "w");
    cr_assert_not_null(file);
    cr_assert_eq(fwrite(content.data, 1, content.length, file), content.length);
    cr_assert_eq(fclose(file), 0);
    return path;
}

static inline ScratchPath scratch_write(const char *name, const char *text) {
    return scratch_write_bytes(name, slice_of(text));
}

static inline ScratchPath scratch_write_json(const char *name, const json_t *value) {
    ScratchPath path = scratch_path(name);
    cr_assert_eq(json_dump_file(value, path.text, 0), 0);
    return path;
}

static inline int scratch_remove_entry(const char *path, const struct stat *details, int kind,
                                       struct FTW *place) {
    (void)details, (void)kind, (void)place;
    return remove(path);
}

static inline void scratch_remove(void) {
    nftw(scratch_folder, scratch_remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    scratch_folder[0] = '\0';
}
