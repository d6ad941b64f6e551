// Host memory, released with free(). These never return NULL: callers bound every size that comes
// from outside before they allocate, so running out is a broken invariant.
#pragma once

#include <stddef.h>

// Zeroed room for `count` items of `size` bytes.
void *memory_allocate(size_t count, size_t size) __attribute__((returns_nonnull));

// A copy of `count` items of `size` bytes.
void *memory_copy(const void *items, size_t count, size_t size) __attribute__((returns_nonnull));

// Returns `items` with room for at least `count`, growing `*capacity` geometrically. New room is
// not zeroed.
void *memory_grow(void *items, size_t *capacity, size_t count, size_t size)
    __attribute__((returns_nonnull));

// Puts an item after the `count` that are there. It may name none of them, since they may move.
#define MEMORY_APPEND(items, count, capacity, ...)                                                 \
    do {                                                                                           \
        (items) = memory_grow(items, &(capacity), (size_t)(count) + 1, sizeof *(items));           \
        (items)[count] = (__VA_ARGS__);                                                            \
        (count)++;                                                                                 \
    } while (0)

// A growing array. It is empty when zeroed, and its owner frees `items`.
#define ARRAY_OF(type)                                                                             \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count;                                                                              \
        size_t capacity;                                                                           \
    }
#define ARRAY_APPEND(array, ...)                                                                   \
    MEMORY_APPEND((array)->items, (array)->count, (array)->capacity, __VA_ARGS__)

// A new string, formatted as by printf.
char *memory_format(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));

// Before a local variable, these release it however its block is left, as jansson's json_auto_t
// does. So a function that holds something can still use TRY. Give the variable a value at once.
#define AUTO(release) __attribute__((cleanup(release)))
// For a pointer, or what begins with the one that it owns: an ARRAY_OF, or Bytes.
#define AUTO_FREE AUTO(memory_free_variable)
void memory_free_variable(void *variable);

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
