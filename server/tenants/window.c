#include "server/tenants/window.h"

static int64_t slot_of(double clock) {
    return (int64_t)(clock / WINDOW_SLOT_SECONDS);
}

void window_advance(MinuteWindow *window, double clock) {
    for (int64_t slot = slot_of(window->clock) + 1; slot <= slot_of(clock) && window->sum > 0;
         slot++) {
        window->sum -= window->slots[slot % WINDOW_SLOTS];
        window->slots[slot % WINDOW_SLOTS] = 0;
    }
    window->clock = clock;
}

void window_add(MinuteWindow *window, int64_t amount) {
    window->slots[slot_of(window->clock) % WINDOW_SLOTS] += amount;
    window->sum += amount;
}
