// SentencePiece's precompiled normalizer: a table of replacements, such as NFKC's. It is the size
// of a trie in 32 bits, that trie as a double array of darts-clone, and then the replacements, each
// of which ends with NUL. All is little-endian.
#pragma once

#include <stdint.h>

#include "config/base/bytes.h"
#include "config/base/status.h"

typedef struct {
    Bytes table;
    size_t unit_count;
    Slice replacements; // Within `table`.
} Charsmap;

// Fills the zeroed `map`, whose table must be freed even on failure.
Status charsmap_read(Slice base64, Charsmap *map, Error *error);

// Finds what replaces the shortest beginning of `text` that has a rule. It is valid UTF-8.
bool charsmap_find(const Charsmap *map, Slice text, Slice *replacement);
