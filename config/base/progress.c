#include "config/base/progress.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    BAR_WIDTH = 24
};

static bool draws_bar(const Log *log) {
    return !log->json && log->level <= LOG_LEVEL_INFO && isatty(STDERR_FILENO);
}

bool progress_is_due(const Log *log, double elapsed, bool finished) {
    return elapsed >= 10 || ((elapsed >= 0.2 || finished) && draws_bar(log));
}

void progress_show(const Log *log, const char *job, double share, const char *figures) {
    if (!draws_bar(log)) {
        log_info(log, "%s: %3.0f%% %s", job, 100 * share, figures);
        return;
    }
    char bar[BAR_WIDTH + 1] = "";
    memset(bar, '#', (size_t)(share * BAR_WIDTH));
    fprintf(stderr, "\r[%-*s] %3.0f%% %s\033[K", BAR_WIDTH, bar, 100 * share, figures);
}

void progress_clear(const Log *log) {
    if (draws_bar(log)) {
        fputs("\r\033[K", stderr);
    }
}
