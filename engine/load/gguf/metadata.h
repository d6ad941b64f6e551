// The start of a GGUF file. Numbers are little-endian, and a string is a 64-bit length and bytes.
//
//     "GGUF", u32 version, u64 tensor count, u64 entry count
//     entries:  string key, u32 type, value. A list is a u32 type, a u64 count and the values.
//     tensors:  string name, u32 rank, u64 sizes (columns first), u32 format, u64 offset
//     padding to `general.alignment`, then the data that the offsets count from
#pragma once

#include "config/base/bytes.h"
#include "engine/load/checkpoint.h"

#define GGUF_MAGIC "GGUF"

enum {
    GGUF_DEFAULT_ALIGNMENT = 32
};

typedef enum {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOLEAN,
    GGUF_STRING,
    GGUF_LIST,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
} GgufType;

// A place in a file's header. The messages of these functions name no file.
typedef struct {
    MappedFile file;
    size_t offset;
    size_t value_count; // So far.
} GgufCursor;

Status gguf_take_integer(GgufCursor *cursor, size_t bytes, uint64_t *number, Error *error);
Status gguf_take_string(GgufCursor *cursor, Slice *string, Error *error);
Status gguf_take_counts(GgufCursor *cursor, uint64_t *tensors, uint64_t *entries, Error *error);

// Adds the next entry to the object `metadata`. What JSON cannot hold, a string that is not UTF-8
// or a number that is not finite, becomes an empty object, and so is harmless until it is needed.
Status gguf_take_entry(GgufCursor *cursor, json_t *metadata, Slice *key, Error *error);

// Takes the counts and every entry.
Status gguf_take_metadata(GgufCursor *cursor, json_t *metadata, uint64_t *tensors, Error *error);
