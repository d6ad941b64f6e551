// Files that last as long as one test. A suite sets `.fini = scratch_remove`.
#pragma once

#include <criterion/criterion.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    char text[PATH_MAX];
} ScratchPath;

// Each test is a process of its own, so the process's id names its folder.
static inline ScratchPath scratch_path(const char *name) {
    ScratchPath path;
    int length = snprintf(path.text, sizeof path.text, "%s/pagoda-test-%d", P_tmpdir, getpid());
    mkdir(path.text, 0700);
    snprintf(path.text + length, sizeof path.text - (size_t)length, "/%s", name);
    return path;
}

static inline ScratchPath scratch_write(const char *name, const char *text) {
    ScratchPath path = scratch_path(name);
    FILE *file = fopen(path.text, "w");
    cr_assert_not_null(file);
    fputs(text, file);
    cr_assert_eq(fclose(file), 0);
    return path;
}

static inline int scratch_remove_entry(const char *path, const struct stat *details, int kind,
                                       struct FTW *place) {
    (void)details, (void)kind, (void)place;
    return remove(path);
}

static inline void scratch_remove(void) {
    nftw(scratch_path("").text, scratch_remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}
