// The JSON files that an operator writes and keeps. Each release opens those of every earlier one.
#pragma once

#include <jansson.h>

#include "config/base/status.h"

// Reads a file whose "version" is at most `newest`; an absent one is 1. The version is checked
// before anything else, so that a later release's file is named as such and not as misspelt. The
// caller releases `*object`.
Status stored_read(const char *path, int newest, json_t **object, Error *error);
// Likewise, but a file whose name ends in .yaml or .yml may be YAML.
Status stored_read_settings(const char *path, int newest, json_t **object, Error *error);

// The right to replace a file. Others who ask for it wait, so that no change is lost.
typedef struct {
    char *path; // With symbolic links followed.
    int folder; // Holds the lock, since the file itself is replaced and may not exist yet.
} StoredLock;

// Call stored_unlock even if it fails.
Status stored_lock(const char *path, StoredLock *lock, Error *error);
void stored_unlock(StoredLock *lock);

// Replaces the file whole or not at all, with the owner, group, mode and ACL that it had; a new one
// has mode 0600. Where a replacement could not keep those, or the hard links, it writes in place.
Status stored_replace(const StoredLock *lock, const json_t *object, Error *error);
