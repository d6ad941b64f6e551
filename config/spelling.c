#include "config/spelling.h"

#include <ctype.h>
#include <string.h>

#include "config/base/numbers.h"

enum {
    LONGEST_NAME = 64,
};

// Levenshtein's distance, blind to case.
static size_t edit_distance(const char *left, const char *right) {
    size_t width = strnlen(right, LONGEST_NAME);
    size_t row[LONGEST_NAME + 1];
    for (size_t column = 0; column <= width; column++) {
        row[column] = column;
    }
    for (; *left != '\0'; left++) {
        size_t diagonal = row[0]++;
        for (size_t column = 1; column <= width; column++) {
            size_t replaced = diagonal + (tolower((unsigned char)*left) !=
                                          tolower((unsigned char)right[column - 1]));
            diagonal = row[column];
            row[column] = MIN(replaced, MIN(row[column], row[column - 1]) + 1);
        }
    }
    return row[width];
}

void spelling_offer(Spelling *spelling, const char *name) {
    size_t distance = edit_distance(spelling->typed, name);
    if (distance <= MAX(2, strlen(name) / 2) &&
        (spelling->nearest == NULL || distance < spelling->distance)) {
        spelling->nearest = name;
        spelling->distance = distance;
    }
}

Status spelling_refuse(const Spelling *spelling, const char *noun, Error *error) {
    if (spelling->nearest == NULL) {
        return error_set(error, STATUS_INVALID, "unknown %s '%.*s'", noun, LONGEST_NAME,
                         spelling->typed);
    }
    return error_set(error, STATUS_INVALID, "unknown %s '%.*s'; did you mean '%s'?", noun,
                     LONGEST_NAME, spelling->typed, spelling->nearest);
}
