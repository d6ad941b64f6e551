// Holds the strings that are made for a struct's fields, so that they are freed together.
#pragma once

#include "config/base/memory.h"

// Empty when zeroed.
typedef ARRAY_OF(char *) TextPool;

// Takes over `text`, and returns it.
const char *text_pool_keep(TextPool *pool, char *text);
void text_pool_free(TextPool *pool);
