#pragma once

// Seconds on the monotonic clock: the unit of every time and duration in Pagoda.
double clock_seconds(void);
