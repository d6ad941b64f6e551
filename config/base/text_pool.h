// Holds the strings that are made for a struct's fields, so that they are freed together.
#pragma once

#include <stddef.h>

// Empty when zeroed.
typedef struct {
    char **items;
    size_t count;
    size_t capacity;
} TextPool;

// Takes over `text`, and returns it.
const char *text_pool_keep(TextPool *pool, char *text);
void text_pool_free(TextPool *pool);
