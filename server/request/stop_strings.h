// Ends a reply at a stop string, which may lie across tokens or inside one.
#pragma once

#include "config/base/bytes.h"

typedef struct {
    Bytes *strings; // None is empty.
    size_t count;
    bool are_kept; // The reply ends after the one that matches, and not before it.
} StopStrings;

// `held` is the text not yet released. Moves to `released` all of it but the longest tail that may
// still begin a stop string. If it holds a whole one, moves only as far as the earliest,
// discards the rest and returns it. Otherwise it returns NULL.
const Bytes *stop_strings_release(const StopStrings *stops, Bytes *held, Bytes *released);

void stop_strings_free(StopStrings *stops);
