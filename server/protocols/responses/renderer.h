// Writes a response: one object, or the events that build it item by item.
#pragma once

#include "server/output/protocol.h"

// What the parser leaves for the renderer. JSON waits as text, which is far smaller than a tree.
typedef struct {
    ParseContext context;
    json_t *origins; // As a Toolbox has them.
    Bytes settings;  // The members that a response repeats from its request, with a comma after.
    bool is_stored;
    Bytes previous; // This and `input` are for the store.
    Bytes input;
} ResponseNotes;

// A Protocol's functions of the same names.
void *response_renderer_open(ReplyContext context);
void response_renderer_render(void *state, const OutputEvent *event);
size_t response_renderer_size(const void *state);
void response_renderer_close(void *state);
