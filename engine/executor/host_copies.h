// Where a block or a state lies on the devices and on the host. On the host, it is each stage's
// part in turn, and a block's part is its page of each row.
#pragma once

#include "engine/executor/host_memory.h"
#include "engine/executor/runner.h"
#include "kvcache/offload.h"

typedef struct {
    int32_t stage;
    StridedCopy copy;
} StageCopy;

typedef ARRAY_OF(StageCopy) StageCopyList;

size_t host_copies_bytes(const Runner *runner, bool is_state);

// Adds the copies that move it, from or to where it is at present.
void host_copies_list(const Runner *runner, const HostTier *tier, const HostMemory *memory,
                      const HostCopy *what, StageCopyList *list);
