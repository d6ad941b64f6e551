#pragma once

#include <time.h>

// For a thread's timed wait: so many seconds from now, on CLOCK_MONOTONIC.
struct timespec deadline_in(double seconds);
