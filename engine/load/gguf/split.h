// The names of a split model's parts: STEM-00001-of-00003.gguf, and so on.
#pragma once

#include <stdint.h>

#include "config/base/bytes.h"

typedef struct {
    Slice stem;    // Within the name.
    int32_t count; // 0 for a name that is only STEM.gguf.
} GgufSplit;

// False unless the name ends in ".gguf".
bool gguf_split_read(const char *name, GgufSplit *split);

// The name of a part, counted from 0. The caller frees it.
char *gguf_split_name(GgufSplit split, int32_t part);
