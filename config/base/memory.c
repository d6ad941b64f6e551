#include "config/base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/status.h"

void *memory_allocate(size_t count, size_t size) {
    void *items = calloc(count > 0 ? count : 1, size);
    INVARIANT(items != NULL);
    return items;
}

void *memory_copy(const void *items, size_t count, size_t size) {
    void *copy = memory_allocate(count, size);
    if (count > 0) {
        memcpy(copy, items, count * size);
    }
    return copy;
}

void *memory_grow(void *items, size_t *capacity, size_t count, size_t size) {
    if (items == NULL || count > *capacity) {
        size_t doubled = *capacity < 8 ? 16 : 2 * *capacity;
        *capacity = count > doubled ? count : doubled;
        items = reallocarray(items, *capacity, size);
    }
    INVARIANT(items != NULL);
    return items;
}

char *memory_format(const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    INVARIANT(length >= 0);
    return text;
}

void memory_free_variable(void *variable) {
    free(*(void **)variable);
}
