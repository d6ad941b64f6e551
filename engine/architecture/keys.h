// A family's table of keys: how config.json and GGUF name each, and where its value goes.
#pragma once

#include <stddef.h>

#include "engine/architecture/architecture.h"

typedef enum {
    KEY_INTEGER,
    KEY_COUNT, // As for field_count.
    KEY_WIDTH, // As for field_width.
    KEY_POSITIVE,
    KEY_BOOLEAN,
    KEY_WORD,
} KeyType;

// How GGUF has it.
typedef enum {
    KEY_REQUIRED = 1 << 0,
    KEY_ZERO_IS_ABSENT = 1 << 1,
    KEY_BY_LAYER = 1 << 2,          // It may be a list, with a value for each layer.
    KEY_IN_ROPE = 1 << 3,           // It goes in rope_parameters.
    KEY_IS_TENSOR = 1 << 4,         // It names a tensor, and is true if any layer has that.
    KEY_REQUIRED_IF_DENSE = 1 << 5, // In a file with no expert_count.
} KeyFlag;

// A table ends with a zeroed row. Of two keys with one place, the later wins.
typedef struct {
    const char *name;
    const char *gguf; // After the architecture's name and a dot. May be NULL.
    KeyType type;
    size_t place; // In an Architecture. If 0, a function reads the key, and the row only names it.
    int32_t least;
    int32_t most;
    unsigned flags;
} ConfigKey;

// Up to the first NULL, in the order in which they are read, and written to GGUF.
typedef const ConfigKey *KeyTables[8];

// A row's type, place and limits.
#define KEY_PLACE(member) offsetof(Architecture, member)
#define TO_INTEGER(member, least, most) KEY_INTEGER, KEY_PLACE(member), least, most
#define TO_COUNT(member, least, most) KEY_COUNT, KEY_PLACE(member), least, most
#define TO_WIDTH(member, most) KEY_WIDTH, KEY_PLACE(member), 1, most
#define TO_POSITIVE(member) KEY_POSITIVE, KEY_PLACE(member), 0, 0
#define TO_BOOLEAN(member) KEY_BOOLEAN, KEY_PLACE(member), 0, 0
#define NAMED_ONLY(type) type, 0, 0, 0

// The row after `key`, or the first for NULL. Gives NULL after the last.
const ConfigKey *keys_next(const KeyTables tables, const ConfigKey *key);

// Puts the keys that `config` has in their places.
Status keys_read(const KeyTables tables, const json_t *config, Architecture *architecture,
                 Error *error);
// The other way, for those that GGUF has. The caller releases the object.
json_t *keys_describe(const KeyTables tables, const Architecture *architecture);
