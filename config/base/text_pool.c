#include "config/base/text_pool.h"

#include <stdlib.h>

#include "config/base/memory.h"

const char *text_pool_keep(TextPool *pool, char *text) {
    pool->items = memory_grow(pool->items, &pool->capacity, pool->count + 1, sizeof *pool->items);
    pool->items[pool->count++] = text;
    return text;
}

void text_pool_free(TextPool *pool) {
    for (size_t i = 0; i < pool->count; i++) {
        free(pool->items[i]);
    }
    free(pool->items);
    *pool = (TextPool){0};
}
