#include "config/base/status.h"

#include <stdlib.h>

#include "config/base/log.h"

Status error_set(Error *error, Status status, const char *format, ...) {
    WRITE_FORMATTED(error->message, format);
    return status;
}

Status error_wrap(Error *error, Status status, const char *format, ...) {
    if (status == STATUS_OK) {
        return status;
    }
    Error cause = *error;
    Error context;
    WRITE_FORMATTED(context.message, format);
    return error_set(error, status, "%s: %s", context.message, cause.message);
}

void invariant_broken(const char *condition, const char *file, int line) {
    char text[1024];
    snprintf(text, sizeof text, "pagoda: %s:%d: broken invariant: %s\n", file, line, condition);
    log_put(&(Log){0}, slice_of(text));
    abort();
}
