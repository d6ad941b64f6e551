#include "config/base/text_pool.h"

#include <stdlib.h>

const char *text_pool_keep(TextPool *pool, char *text) {
    ARRAY_APPEND(pool, text);
    return text;
}

void text_pool_free(TextPool *pool) {
    for (size_t i = 0; i < pool->count; i++) {
        free(pool->items[i]);
    }
    free(pool->items);
    *pool = (TextPool){0};
}
