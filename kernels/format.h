// The ways in which numbers are stored.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum {
    FORMAT_F32,
    FORMAT_F16,
    FORMAT_BF16,
} Format;

// A tensor as a file holds it: row-major, and not necessarily aligned. A vector has one row.
typedef struct {
    const char *name;
    Format format;
    int32_t rows;
    int32_t columns;
    const void *data;
} HostTensor;

const char *format_name(Format format);

// The size of `count` numbers.
size_t format_bytes(Format format, size_t count);

// Exact.
void format_unpack(Format format, const void *packed, size_t count, float *values);

// Rounds to nearest, and ties to even.
void format_pack(Format format, const float *values, size_t count, void *packed);
