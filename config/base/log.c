#include "config/base/log.h"

#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <utf8proc.h>

// Messages quote names from files and requests. Those must not start a line of their own, drive
// the terminal or spoil the JSON.
static void replace_unprintable(char *message) {
    while (*message != '\0') {
        utf8proc_int32_t character;
        utf8proc_ssize_t length = utf8proc_iterate((utf8proc_uint8_t *)message, -1, &character);
        if (length < 0 || utf8proc_category(character) == UTF8PROC_CATEGORY_CC) {
            *message = '?';
            length = 1;
        }
        message += length;
    }
}

void log_write(const Log *log, LogLevel level, const char *format, ...) {
    static const char *const level_names[] = {"debug", "info", "warning", "error"};
    if (level < log->level) {
        return;
    }
    char message[1024] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    replace_unprintable(message);

    char stamp[32];
    time_t now = time(NULL);
    strftime(stamp, sizeof stamp, "%FT%TZ", gmtime_r(&now, &(struct tm){0}));
    if (log->json) {
        json_t *event =
            json_pack("{ssssss}", "time", stamp, "level", level_names[level], "message", message);
        char *line = json_dumps(event, JSON_COMPACT);
        fprintf(stderr, "%s\n", line);
        free(line);
        json_decref(event);
    } else {
        fprintf(stderr, "%s %-7s %s\n", stamp, level_names[level], message);
    }
}
