#include "engine/text/jinja/span.h"

#include <string.h>

#include "config/base/numbers.h"

// Enough for the closing tokens that follow a message's text, and a multiple of any alignment.
enum {
    LEAST_SPACE = 48
};

static size_t space_before(Span span) {
    const Room *room = span.room;
    return room != NULL && span.data == room->data + room->first ? room->first : 0;
}

static size_t space_after(Span span) {
    const Room *room = span.room;
    bool is_last = room != NULL && span.data + span.size == room->data + room->last;
    return is_last ? room->capacity - room->last : 0;
}

static void copy_to(Run *run, char *place, Span span) {
    jinja_spend_bytes(run, span.size);
    if (span.size > 0) {
        memcpy(place, span.data, span.size);
    }
}

// When the longer part is itself the result of a join, it is likely to go on growing at the same
// end, so the room doubles there. The other end keeps the space that it had.
static Room *make_room(Run *run, Span left, Span right, size_t layers) {
    size_t size = left.size + right.size;
    size_t before = space_before(left);
    size_t after = MAX(space_after(right), (size_t)LEAST_SPACE);
    if (left.size >= right.size && left.room != NULL) {
        after = MAX(after, size);
    } else if (left.size < right.size && right.room != NULL) {
        before = size;
    }
    size_t capacity = before + size + after;
    Room *room = jinja_allocate(run, 1, sizeof *room);
    *room = (Room){jinja_allocate(run, layers, capacity), capacity, before, before + size};
    return room;
}

Span jinja_span_join(Run *run, Span left, Span right, size_t layers) {
    size_t size = left.size + right.size;
    if (left.room != NULL && right.size <= space_after(left)) {
        copy_to(run, left.room->data + left.room->last, right);
        left.room->last += right.size;
        return (Span){left.data, size, left.room};
    }
    if (right.room != NULL && left.size <= space_before(right)) {
        right.room->first -= left.size;
        copy_to(run, right.room->data + right.room->first, left);
        return (Span){right.data - left.size, size, right.room};
    }
    Room *room = make_room(run, left, right, layers);
    char *start = room->data + room->first;
    copy_to(run, start, left);
    copy_to(run, start + left.size, right);
    return (Span){start, size, room};
}
