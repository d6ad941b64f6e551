#include "config/base/deadline.h"

#include <math.h>
#include <stdint.h>

struct timespec deadline_in(double seconds) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t nanoseconds = now.tv_nsec + (int64_t)ceil(1e9 * seconds);
    return (struct timespec){now.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}
