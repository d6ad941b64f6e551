#pragma once

#include <stdint.h>

typedef struct {
    int64_t prompt; // Cached ones included.
    int64_t cached;
    int64_t completion; // Those of reasoning included.
    int64_t reasoning;
} TokenCounts;
