// Sets of Unicode characters, and the bytes that spell them.
#pragma once

#include "engine/text/grammar/expression.h"

enum {
    CHARACTER_LAST = 0x10FFFF,
};

typedef struct {
    int32_t low;
    int32_t high;
} CharacterRange;

// Zeroed, it is empty. The ranges may overlap, and come in any order.
typedef ARRAY_OF(CharacterRange) CharacterSet;

typedef enum {
    SPELLING_UTF8,
    SPELLING_JSON, // Inside a string, and with one spelling: escaped only where JSON demands it.
} Spelling;

void characters_add(CharacterSet *set, int32_t low, int32_t high);
void characters_invert(CharacterSet *set);

// One character of the set. Surrogates are never matched.
Expression characters_spell(Expressions *all, const CharacterSet *set, Spelling spelling);
Expression characters_spell_range(Expressions *all, int32_t low, int32_t high, Spelling spelling);
// Any one character inside a JSON string, escaped or not.
Expression characters_any_in_json(Expressions *all);
// Appends this text as a JSON string, in SPELLING_JSON.
void characters_quote(Slice text, Bytes *quoted);
