// The ways in which numbers are stored.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    FORMAT_F32,
    FORMAT_F16,
    FORMAT_BF16,
    FORMAT_FP8, // e4m3fn: one byte, with four bits of exponent and no infinity.
    // The quantised formats, for weights alone. block.h describes them. First come GGUF's.
    FORMAT_Q4_0,
    FORMAT_Q4_1,
    FORMAT_Q5_0,
    FORMAT_Q5_1,
    FORMAT_Q8_0,
    FORMAT_Q2_K,
    FORMAT_Q3_K,
    FORMAT_Q4_K,
    FORMAT_Q5_K,
    FORMAT_Q6_K,
    FORMAT_Q8_K,
    FORMAT_IQ4_NL,
    FORMAT_IQ4_XS,
    FORMAT_MXFP4,
    // No file has these as they are. A checkpoint's codes and scales are put together into them.
    FORMAT_NVFP4,
    FORMAT_INT4, // With a scale and a zero point for each 128 weights. The next has them for 32.
    FORMAT_INT4_32,
    FORMAT_INT8,
    FORMAT_INT8_32,
    // GGUF's lattices, which can be read but not written.
    FORMAT_IQ2_XXS,
    FORMAT_IQ2_XS,
    FORMAT_IQ2_S,
    FORMAT_IQ3_XXS,
    FORMAT_IQ3_S,
} Format;

enum {
    FORMAT_COUNT = FORMAT_IQ3_S + 1,
    FORMAT_FP8_MAX = 448,
};

// A tensor as a file holds it: row-major, and not necessarily aligned. A vector has one row.
typedef struct {
    const char *name;
    Format format;
    int32_t rows;
    int32_t columns; // Whole blocks.
    const void *data;
} HostTensor;

const char *format_name(Format format);
bool format_is_quantized(Format format);

// How many numbers are stored together: a power of two up to 256. Every `count` is a multiple of
// it.
int32_t format_block_size(Format format);

// The size of `count` numbers.
size_t format_bytes(Format format, size_t count);

// Where number `index` lies, counting row after row. It must begin a block.
static inline const char *tensor_address(const HostTensor *tensor, size_t index) {
    return (const char *)tensor->data + format_bytes(tensor->format, index);
}

// Exact.
void format_unpack(Format format, const void *packed, size_t count, float *values);

// Rounds to nearest, and ties to even. FP8 saturates. For a quantised format it searches for the
// nearest blocks, which mean nothing unless every value is finite.
void format_pack(Format format, const float *values, size_t count, void *packed);
