#include "config/base/date.h"

#include <string.h>
#include <time.h>

static DateText format(time_t seconds, const char *pattern) {
    DateText date = {0};
    struct tm parts = {0};
    gmtime_r(&seconds, &parts);
    strftime(date.text, sizeof date.text, pattern, &parts);
    return date;
}

DateText date_format_day(int64_t day) {
    return format(day * DATE_DAY_SECONDS, "%F");
}

DateText date_format_time(double seconds) {
    return format((time_t)seconds, "%FT%TZ");
}

// Returns what follows the date, or NULL. strptime alone would take 2026-2-30.
static const char *read_day(const char *text, int64_t *day) {
    static const size_t length = sizeof "YYYY-MM-DD" - 1;
    struct tm parts = {0};
    if (strptime(text, "%F", &parts) == NULL) {
        return NULL;
    }
    *day = timegm(&parts) / DATE_DAY_SECONDS;
    DateText spelt = date_format_day(*day);
    return strlen(spelt.text) == length && strncmp(spelt.text, text, length) == 0 ? text + length
                                                                                  : NULL;
}

bool date_parse_day(const char *text, int64_t *day) {
    const char *rest = read_day(text, day);
    return rest != NULL && *rest == '\0';
}

bool date_parse_time(const char *text, double *seconds) {
    int64_t day = 0;
    const char *rest = read_day(text, &day);
    struct tm time = {0};
    if (rest != NULL && (*rest == 'T' || *rest == ' ')) {
        rest = strptime(rest + 1, "%T", &time);
        if (rest != NULL && *rest == '.') {
            rest += 1 + strspn(rest + 1, "0123456789");
        }
        rest = rest != NULL ? strptime(rest, "%z", &time) : NULL;
    }
    int64_t minutes = 60 * (int64_t)time.tm_hour + time.tm_min;
    *seconds = (double)(day * DATE_DAY_SECONDS + 60 * minutes + time.tm_sec - time.tm_gmtoff);
    return rest != NULL && *rest == '\0';
}

int64_t date_month_start(int64_t day, int later) {
    struct tm parts = {0};
    gmtime_r(&(time_t){day * DATE_DAY_SECONDS}, &parts);
    parts.tm_mday = 1;
    parts.tm_mon += later;
    return timegm(&parts) / DATE_DAY_SECONDS;
}
