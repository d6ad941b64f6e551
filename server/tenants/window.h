// The sum of what was counted in the last minute. It is kept in slots, so an amount may count for
// up to one slot's time longer.
#pragma once

#include <stdint.h>

enum {
    WINDOW_SLOT_SECONDS = 5,
    WINDOW_SLOTS = 60 / WINDOW_SLOT_SECONDS + 1,
};

// `(MinuteWindow){0}` is empty.
typedef struct {
    double clock;
    int64_t slots[WINDOW_SLOTS];
    int64_t sum;
} MinuteWindow;

// `clock` never goes back.
void window_advance(MinuteWindow *window, double clock);
void window_add(MinuteWindow *window, int64_t amount);
