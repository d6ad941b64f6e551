// Notices changes to a file that a running server follows.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "config/base/log.h"
#include "config/base/status.h"

// Differs after any write to a file, or any replacement of it. All zero if it is missing.
typedef struct {
    uint64_t inode;
    int64_t size;
    int64_t changed_seconds;
    int64_t changed_nanoseconds;
} FileStamp;

FileStamp watch_stamp(const char *path);

typedef struct {
    const char *path; // NULL if there is no file to follow.
    const char *noun; // As in "tenants file".
    const Log *log;
    FileStamp stamp;    // From just before it was last read, well or not.
    bool is_failing;    // It is broken or cannot be read, so an older one is in force.
    bool is_unreadable; // That may pass with no change to the file, as a lack of descriptors does.
} FileWatch;

// Before the file is first read.
FileWatch watch_begin(const char *path, const char *noun, const Log *log);

// Puts the file in force, or else changes nothing.
typedef Status WatchReader(void *context, Error *error);

// Has the file read again if it has changed or could not be read, or if `forced`. Returns whether a
// new one is in force; a broken one is only logged.
bool watch_poll(FileWatch *watch, bool forced, WatchReader *read, void *context);
