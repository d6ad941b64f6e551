// The JSON files that an operator writes and keeps. Each release opens those of every earlier one.
#pragma once

#include <jansson.h>

#include "config/base/bytes.h"
#include "config/base/status.h"

// Reads a file whose "version" is at most `newest`; an absent one is 1. The version is checked
// before anything else, so that a later release's file is named as such and not as misspelt. The
// caller releases `*object`.
Status stored_read(const char *path, int newest, json_t **object, Error *error);
// As stored_read, of a text that is kept elsewhere. Messages begin with `name`.
Status stored_parse(const char *name, Slice text, int newest, json_t **object, Error *error);
// Gives the text that stored_replace would write, which the caller frees even if it is too large.
Status stored_format(const json_t *object, char **text, Error *error);
// As stored_read, but a file whose name ends in .yaml or .yml may be YAML.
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

// STATUS_UNSUPPORTED, with the reason, if the file or its folder is read-only.
Status stored_check_writable(const StoredLock *lock, Error *error);

// As stored_replace, but first adds `record` as a line of the file beside it whose name ends in
// .changes. So no change lacks its line, and only a crash leaves a line with no change.
Status stored_replace_with_record(const StoredLock *lock, const json_t *object,
                                  const json_t *record, Error *error);
// Gives a list of the last `most` records, oldest first, which the caller releases. Only the
// last 16 MiB of them are read.
Status stored_read_records(const char *path, size_t most, json_t **records, Error *error);
