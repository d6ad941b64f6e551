#include "config/base/log.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <utf8proc.h>

#include "config/base/field.h"

enum {
    TEXT_SIZE = 1024, // Longer messages and fields are cut.
    PATIENCE_MILLISECONDS = 1000,
};

void log_put(const Log *log, Slice text) {
    if (log->sink != NULL) {
        log->sink(log, text);
    } else if (poll(&(struct pollfd){STDERR_FILENO, .events = POLLOUT}, 1, PATIENCE_MILLISECONDS) !=
               0) {
        fwrite(text.data, 1, text.length, stderr);
    }
}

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

static json_t *printable(const char *text) {
    char copy[TEXT_SIZE];
    snprintf(copy, sizeof copy, "%s", text);
    replace_unprintable(copy);
    return json_string(copy);
}

// Text is quoted only where it could be taken for more than one field.
static void append_field(Bytes *line, const char *name, const json_t *value) {
    bytes_format(line, " %s=", name);
    const char *text = json_string_value(value);
    if (text != NULL && strpbrk(text, " =\"\\") == NULL) {
        bytes_format(line, "%s", text);
    } else {
        field_dump(value, 0, line);
    }
}

void log_write_fields(const Log *log, LogLevel level, const char *message, const LogField *fields,
                      size_t count) {
    static const char *const level_names[] = {"debug", "info", "warning", "error"};
    if (level < log->level) {
        return;
    }
    char stamp[32];
    time_t now = time(NULL);
    strftime(stamp, sizeof stamp, "%FT%TZ", gmtime_r(&now, &(struct tm){0}));
    json_t *words = printable(message);
    json_auto_t *event =
        json_pack("{ssssso}", "time", stamp, "level", level_names[level], "message", words);
    Bytes line = {0};
    if (!log->json) {
        bytes_format(&line, "%s %-7s %s", stamp, level_names[level], json_string_value(words));
    }
    for (const LogField *field = fields; field < fields + count; field++) {
        if (field->is_number || (field->text != NULL && *field->text != '\0')) {
            json_t *value = field->is_number ? json_integer(field->number) : printable(field->text);
            json_object_set_new(event, field->name, value);
            if (!log->json) {
                append_field(&line, field->name, value);
            }
        }
    }
    if (log->json) {
        field_dump(event, 0, &line);
    }
    bytes_append(&line, "\n", 1);
    log_put(log, bytes_slice(&line));
    bytes_free(&line);
}

void log_write(const Log *log, LogLevel level, const char *format, ...) {
    if (level < log->level) {
        return;
    }
    char message[TEXT_SIZE] = "";
    WRITE_FORMATTED(message, format);
    log_write_fields(log, level, message, &(LogField){0}, 0);
}
