#include "config/location.h"

#include <string.h>

#include "config/base/memory.h"

bool location_is_url(const char *location) {
    static const char *const marks[] = {"://", "postgres:", "postgresql:", "password="};
    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        if (strcasestr(location, marks[i]) != NULL) {
            return true;
        }
    }
    return false;
}

const char *location_name(const char *location) {
    return location_is_url(location) ? "the PostgreSQL database" : location;
}
