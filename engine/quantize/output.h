// A file that appears whole or not at all. It has no name until it is finished, so however the
// process ends, nothing is left behind and an older file of that name is untouched.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "config/base/status.h"

typedef struct {
    const char *path;
    char *draft_path; // The name that it has just before it takes `path`.
    bool has_draft;
    int descriptor;
    size_t length;
} Output;

// Fails at once if the disk lacks room for `bytes`. The caller closes `output` even then.
Status output_open(Output *output, const char *path, size_t bytes, Error *error);
Status output_append(Output *output, const void *data, size_t length, Error *error);
// Appends zeros, up to where a GGUF file's next tensor may begin.
Status output_pad(Output *output, Error *error);
Status output_finish(Output *output, Error *error);
void output_close(Output *output);
