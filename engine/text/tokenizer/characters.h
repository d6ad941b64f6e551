// UTF-8 characters, and the alphabet in which byte-level vocabularies write bytes.
#pragma once

#include <stdint.h>

#include "config/base/bytes.h"

typedef struct {
    int32_t code;
    size_t length; // In bytes; 0 if they are not UTF-8.
} Character;

Character character_at(Slice text, size_t offset);
// The character that ends at `offset`, which is not 0.
Character character_before(Slice text, size_t offset);
void character_append(Bytes *bytes, int32_t code);

// Unicode's White_Space property, and its \w.
bool character_is_space(int32_t code);
bool character_is_word(int32_t code);

// Where the white space from `offset` ends, or where that before it begins, but not before `limit`.
size_t characters_skip_space(Slice text, size_t offset);
size_t characters_skip_space_back(Slice text, size_t offset, size_t limit);

// GPT-2's alphabet gives each byte a visible letter, below this code.
enum {
    BYTE_ALPHABET_END = 0x144
};
int32_t character_of_byte(uint8_t byte);
// The byte that a letter of that alphabet stands for, or -1.
int character_to_byte(int32_t code);
