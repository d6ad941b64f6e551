// Dates and times in UTC, as ISO 8601 spells them. A day is a count of days since 1970.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    DATE_DAY_SECONDS = 86400,
};

// Only YYYY-MM-DD, spelt in full, of a day that exists.
bool date_parse_day(const char *text, int64_t *day);
// Such a date, for its first moment, or a time with its zone: 2027-06-01T09:30:00+02:00. A fraction
// of a second is dropped.
bool date_parse_time(const char *text, double *seconds);

typedef struct {
    char text[32];
} DateText;

DateText date_format_day(int64_t day);
// To the second: 2027-06-01T07:30:00Z.
DateText date_format_time(double seconds);

// The first day of the month that is `later` months after the day's own.
int64_t date_month_start(int64_t day, int later);
