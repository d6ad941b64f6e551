// Many short runs of bytes, kept end to end in one buffer.
#pragma once

#include "config/base/bytes.h"

// Empty when zeroed. Append an item's bytes to `bytes`, then close it.
typedef struct {
    Bytes bytes;
    size_t *ends;
    size_t count;
    size_t capacity;
} SliceList;

void slice_list_close_item(SliceList *list);
void slice_list_append(SliceList *list, Slice item);
// Valid until `list` next changes.
Slice slice_list_get(const SliceList *list, size_t index);
// Empties the list, and keeps its room.
void slice_list_clear(SliceList *list);
void slice_list_free(SliceList *list);

// The bytes of `text` from `start` up to `end`.
static inline Slice slice_between(Slice text, size_t start, size_t end) {
    return (Slice){text.data + start, end - start};
}
