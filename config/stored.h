// The JSON files that an operator writes and keeps. Each release opens those of every earlier one.
#pragma once

#include <jansson.h>

#include "config/base/status.h"

// Reads a file whose "version" is at most `newest`; an absent one is 1. The version is checked
// before anything else, so that a later release's file is named as such and not as misspelt. The
// caller releases `*object`.
Status stored_read(const char *path, int newest, json_t **object, Error *error);

enum {
    STORED_MAX_BYTES = 16 << 20,
};
