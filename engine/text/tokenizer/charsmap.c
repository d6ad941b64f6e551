#include "engine/text/tokenizer/charsmap.h"

#include <endian.h>
#include <string.h>

#include "config/base/base64.h"
#include "engine/text/tokenizer/characters.h"
#include "engine/text/tokenizer/slices.h"

enum {
    UNIT_BYTES = 4,
    LONGEST_REPLACEMENT = 64, // It bounds how much a text can grow. NFKC's longest has 33 bytes.
};

// A unit is a value if it has this bit. Otherwise it has a label, a leaf or none, and an offset.
static const uint32_t IS_VALUE = 1U << 31;
static const uint32_t HAS_LEAF = 1U << 8;
static const uint32_t HAS_LONG_OFFSET = 1U << 9;

static uint32_t read_word(const char *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return le32toh(word);
}

static Status check_replacements(Slice replacements, Error *error) {
    size_t start = 0;
    for (size_t offset = 0; offset < replacements.length;) {
        Character character = character_at(replacements, offset);
        offset += character.length;
        start = character.code == '\0' ? offset : start;
        if (character.length == 0 || offset - start > LONGEST_REPLACEMENT) {
            return error_set(error, STATUS_INVALID,
                             "each replacement must be UTF-8 of at most %d bytes",
                             LONGEST_REPLACEMENT);
        }
    }
    return STATUS_OK;
}

Status charsmap_read(Slice base64, Charsmap *map, Error *error) {
    if (!base64_decode(base64, &map->table) || map->table.length < UNIT_BYTES) {
        return error_set(error, STATUS_INVALID, "must be a table in base64");
    }
    map->unit_count = read_word(map->table.data) / UNIT_BYTES;
    size_t trie_end = (1 + map->unit_count) * UNIT_BYTES;
    if (trie_end > map->table.length) {
        return error_set(error, STATUS_INVALID, "is cut short");
    }
    map->replacements = slice_between(bytes_slice(&map->table), trie_end, map->table.length);
    return check_replacements(map->replacements, error);
}

// What lies outside a damaged trie matches no byte, and is the place of no replacement.
static uint32_t unit_at(const Charsmap *map, size_t index) {
    return index < map->unit_count ? read_word(map->table.data + (1 + index) * UNIT_BYTES)
                                   : UINT32_MAX;
}

static size_t offset_of(uint32_t unit) {
    return (size_t)(unit >> 10) << ((unit & HAS_LONG_OFFSET) != 0 ? 8 : 0);
}

static bool replacement_at(const Charsmap *map, size_t place, Slice *replacement) {
    if (place >= map->replacements.length || byte_is_continuation(map->replacements.data[place])) {
        return false;
    }
    *replacement = slice_of(map->replacements.data + place);
    return true;
}

bool charsmap_find(const Charsmap *map, Slice text, Slice *replacement) {
    size_t index = offset_of(unit_at(map, 0));
    for (size_t i = 0; i < text.length && text.data[i] != '\0'; i++) {
        uint8_t byte = (uint8_t)text.data[i];
        uint32_t unit = unit_at(map, index ^ byte);
        if ((unit & (IS_VALUE | UINT8_MAX)) != byte) {
            return false;
        }
        index ^= byte ^ offset_of(unit);
        if ((unit & HAS_LEAF) != 0) {
            return replacement_at(map, unit_at(map, index) & ~IS_VALUE, replacement);
        }
    }
    return false;
}
