#include "config/watch.h"

#include <string.h>
#include <sys/stat.h>

FileStamp watch_stamp(const char *path) {
    struct stat details;
    if (path == NULL || stat(path, &details) != 0) {
        return (FileStamp){0};
    }
    return (FileStamp){details.st_ino, details.st_size, details.st_ctim.tv_sec,
                       details.st_ctim.tv_nsec};
}

FileWatch watch_begin(const char *path, const char *noun, const Log *log) {
    return (FileWatch){path, noun, log, .stamp = watch_stamp(path)};
}

// A file that is mounted by itself stays in view after another has taken its name on the host.
static Status check_linked(const char *path, Error *error) {
    struct stat details;
    if (stat(path, &details) == 0 && details.st_nlink == 0) {
        return error_set(error, STATUS_INVALID,
                         "%s has been replaced outside this mount; mount its folder instead", path);
    }
    return STATUS_OK;
}

bool watch_poll(FileWatch *watch, bool forced, WatchReader *read, void *context) {
    FileStamp stamp = watch_stamp(watch->path);
    bool is_news = forced || memcmp(&stamp, &watch->stamp, sizeof stamp) != 0;
    if (watch->path == NULL || (!is_news && !watch->is_unreadable)) {
        return false;
    }
    watch->stamp = stamp;
    Error error;
    Status status = check_linked(watch->path, &error);
    if (status == STATUS_OK) {
        status = read(context, &error);
    }
    watch->is_failing = status != STATUS_OK;
    watch->is_unreadable = status == STATUS_SYSTEM;
    if (watch->is_failing && is_news) {
        log_error(watch->log, "the last good %s stays in force: %s", watch->noun, error.message);
    }
    return !watch->is_failing;
}
