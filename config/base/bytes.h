// Runs of bytes. Either kind may hold NUL, so both carry a length.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Bytes that someone else owns.
typedef struct {
    const char *data;
    size_t length;
} Slice;

// A growing buffer. `(Bytes){0}` is empty; once appended to, `data` is NUL-terminated.
typedef struct {
    char *data;
    size_t length;
    size_t capacity;
} Bytes;

// Whether it is a later byte of a character in UTF-8.
static inline bool byte_is_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

Slice slice_of(const char *text);
bool slice_equal(Slice left, Slice right);
bool slice_starts_with(Slice text, Slice start);
// As memcmp orders bytes. A slice comes before those that it begins.
int slice_compare(Slice left, Slice right);

void bytes_append(Bytes *bytes, const void *data, size_t length);
void bytes_format(Bytes *bytes, const char *format, ...) __attribute__((format(printf, 2, 3)));
// Removes `length` bytes from the front.
void bytes_consume(Bytes *bytes, size_t length);
// Empties it, and keeps its room.
void bytes_clear(Bytes *bytes);
// Gives back the room that it has to spare.
void bytes_shrink(Bytes *bytes);
// Valid until `bytes` next changes. Its data is never NULL.
Slice bytes_slice(const Bytes *bytes);
// Leaves `bytes` empty and usable.
void bytes_free(Bytes *bytes);
