#include "engine/load/gguf/split.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"

#define NUMBER "[0-9][0-9][0-9][0-9][0-9]"

bool gguf_split_read(const char *name, GgufSplit *split) {
    if (fnmatch("*.gguf", name, 0) != 0) {
        return false;
    }
    *split = (GgufSplit){.stem = {name, strlen(name) - strlen(".gguf")}};
    if (fnmatch("*-" NUMBER "-of-" NUMBER ".gguf", name, 0) == 0) {
        split->count = (int32_t)strtol(name + split->stem.length - strlen("00003"), NULL, 10);
        split->stem.length -= split->count > 0 ? strlen("-00001-of-00003") : 0;
    }
    return true;
}

char *gguf_split_name(GgufSplit split, int32_t part) {
    int length = (int)split.stem.length;
    return split.count == 0 ? memory_format("%.*s.gguf", length, split.stem.data)
                            : memory_format("%.*s-%05d-of-%05d.gguf", length, split.stem.data,
                                            part + 1, split.count);
}
