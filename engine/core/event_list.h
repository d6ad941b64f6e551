// Events on their way to the client, each with its own copy of the likeliest tokens.
#pragma once

#include "engine/engine.h"

// Empty when zeroed.
typedef struct {
    EngineEvent *events; // Their `top` is not valid until they are linked.
    size_t count;
    size_t capacity;
    TokenLogprob *tops; // Each event's, one after another.
    size_t top_count;
    size_t top_capacity;
} EventList;

void event_list_append(EventList *list, const EngineEvent *event);
// Points each event at its own tops, until the list next grows.
void event_list_link(EventList *list);
// Appends `from` to `to`, and leaves it empty.
void event_list_move(EventList *from, EventList *to);
// Keeps its room.
void event_list_clear(EventList *list);
void event_list_free(EventList *list);
