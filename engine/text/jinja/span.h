// The storage under strings and lists, which makes `ns.out = ns.out + x` in a loop linear.
//
// A span's bytes never change. The result of a join lies in a room, with free space around it,
// and a later join writes there in place of copying. Spans that share a room each see only their
// own part of it.
#pragma once

#include "engine/text/jinja/run.h"

typedef struct {
    char *data;
    size_t capacity;
    size_t first; // The bytes from `first` up to `last` are taken.
    size_t last;
} Room;

typedef struct {
    const char *data;
    size_t size;
    Room *room; // NULL for bytes that lie elsewhere.
} Span;

// `left`, then `right`, in a room. Neither is moved. A new room is allocated `layers` times over,
// so that the caller can keep something about each byte `capacity` bytes after it.
Span jinja_span_join(Run *run, Span left, Span right, size_t layers);
