#pragma once

#include <stddef.h>

#define RANDOM_HEX_DIGITS "0123456789abcdef"

// Fills `word` with `size` - 1 unguessable characters of `alphabet`, at most 256, and a NUL.
void random_word(const char *alphabet, char *word, size_t size);
