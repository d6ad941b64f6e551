#include "engine/core/event_list.h"

#include <stdlib.h>

#include "config/base/memory.h"

void event_list_append(EventList *list, const EngineEvent *event) {
    list->tops = memory_grow(list->tops, &list->top_capacity, list->top_count + event->top_count,
                             sizeof *list->tops);
    MEMORY_APPEND(list->events, list->count, list->capacity, *event);
    for (int32_t i = 0; i < event->top_count; i++) {
        list->tops[list->top_count++] = event->top[i];
    }
}

void event_list_link(EventList *list) {
    const TokenLogprob *top = list->tops;
    for (size_t i = 0; i < list->count; i++) {
        list->events[i].top = top;
        top += list->events[i].top_count;
    }
}

void event_list_move(EventList *from, EventList *to) {
    if (to->count == 0) {
        EventList empty = *to;
        *to = *from;
        *from = empty;
    }
    event_list_link(from);
    for (size_t i = 0; i < from->count; i++) {
        event_list_append(to, &from->events[i]);
    }
    event_list_clear(from);
}

void event_list_clear(EventList *list) {
    list->count = 0;
    list->top_count = 0;
}

void event_list_free(EventList *list) {
    free(list->events);
    free(list->tops);
}
