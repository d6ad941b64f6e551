#include "server/base/json_repair.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"

enum {
    ESCAPE_BYTES = 6,
    KEPT_DIGITS = 15,  // That a double is sure to hold.
    DEEPEST_FIELD = 2, // Of a request, as in `options`.
};

typedef struct {
    const char *key; // The last, from its opening quote.
    int32_t depth;   // In objects.
} Place;

// `second_digits` are those of the first half of a pair, or of the second.
static bool is_surrogate(const char *escape, const char *second_digits) {
    return strncmp(escape, "\\u", 2) == 0 && strspn(escape + 2, DIGITS "abcdefABCDEF") >= 4 &&
           (escape[2] == 'd' || escape[2] == 'D') && strchr(second_digits, escape[3]) != NULL;
}

// From after the opening quote. Returns the closing one.
static char *repair_string(char *next, bool *has_changed) {
    while (*next != '\0' && *next != '"') {
        bool is_first = is_surrogate(next, "89abAB");
        if (is_first && is_surrogate(next + ESCAPE_BYTES, "cdefCDEF")) {
            next += ESCAPE_BYTES;
        } else if (is_first || is_surrogate(next, "cdefCDEF")) {
            memcpy(next, "\\ufffd", ESCAPE_BYTES);
            *has_changed = true;
        }
        next += next[0] == '\\' && next[1] != '\0' ? 2 : 1;
    }
    return next;
}

static bool is_key(const char *key, const char *quoted) {
    return strncmp(key, quoted, strlen(quoted)) == 0;
}

// Whether a schema would come to allow more, were its number under `key` nearer to zero.
static bool would_loosen(const char *key, bool is_negative) {
    return is_key(key, "\"const\"") || is_key(key, "\"enum\"") || is_key(key, "\"multipleOf\"") ||
           is_key(key, is_negative ? "\"maximum\"" : "\"minimum\"") ||
           is_key(key, is_negative ? "\"exclusiveMaximum\"" : "\"exclusiveMinimum\"");
}

// Writes `value` over all `length` bytes, which are enough.
static void overwrite(char *start, size_t length, const char *prefix, uint64_t value) {
    char text[24];
    memset(start, ' ', length);
    memcpy(start, text, snprintf(text, sizeof text, "%s%" PRIu64, prefix, value));
}

static bool shorten_integer(char *digits, size_t count, bool is_negative, Place place) {
    if (place.depth <= DEEPEST_FIELD && is_key(place.key, "\"seed\"")) {
        const uint64_t prime = 999999999999999989;
        uint64_t seed = 0;
        for (size_t i = 0; i < count; i++) {
            seed = (seed * 10 + (uint64_t)(digits[i] - '0')) % prime;
        }
        overwrite(digits - is_negative, count + is_negative, "", seed);
        return true;
    }
    size_t dropped = count - KEPT_DIGITS;
    if (strspn(digits + KEPT_DIGITS, "0") < dropped && would_loosen(place.key, is_negative)) {
        return false;
    }
    overwrite(digits + KEPT_DIGITS, dropped, "e", dropped);
    return true;
}

// Returns the end of the number.
static char *repair_number(char *number, Place place, bool *has_changed) {
    char *end = NULL;
    errno = 0;
    (void)strtoll(number, &end, 10);
    char *digits = number + (*number == '-');
    size_t length = strspn(number, DIGITS "+-.eE");
    if (errno == ERANGE && end == number + length && *digits != '0') {
        *has_changed |= shorten_integer(digits, end - digits, digits > number, place);
    }
    return number + length;
}

// JSON holds no NUL, so the one that ends `text` can end each scan.
bool json_repair(Bytes *text) {
    bool has_changed = false;
    const char *string = "";
    Place place = {.key = ""};
    for (char *next = text->data; *next != '\0';) {
        if (strchr(DIGITS "-", *next) != NULL) {
            next = repair_number(next, place, &has_changed);
            continue;
        }
        if (*next == '"') {
            string = next;
            next = repair_string(next + 1, &has_changed);
        } else if (*next == ':') {
            place.key = string;
        }
        place.depth += (*next == '{') - (*next == '}');
        next += *next != '\0';
    }
    return has_changed;
}
