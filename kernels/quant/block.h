// Quantised blocks, as C that CUDA can also compile. In every format, weight i of a block is
//
//   scale * sub_scale[group] * level(code[i]) - min_scale * sub_min[group]
//
// where group = i / group_size. Formats differ only in how wide these numbers are and where their
// bits lie, and a BlockLayout says that. It holds no pointer, so it can be a kernel's argument.
//
// In float32 both products are exact, but for Q8_K's, whose scale is a float32.
#pragma once

#include <string.h>

#include "kernels/quant/format.h"

#ifdef __CUDACC__
#define BLOCK_FUNCTION static inline __host__ __device__
#else
#define BLOCK_FUNCTION static inline
#endif

enum {
    BLOCK_MAX_SIZE = 256,
    BLOCK_MAX_GROUPS = 16,
    BLOCK_CODEBOOK_LEVELS = 16,
    BLOCK_FOLDED = 0, // As a BitField's run: the order of Q4_K's and Q5_K's sub-scales.
};

// `width` bits of each of many numbers. The first `run` numbers take the lowest bits of `run`
// bytes, the next `run` the bits above those, and so on until the bytes are full.
typedef struct {
    int16_t offset; // In the block, in bytes.
    int16_t width;  // 1, 2, 4 or 8; or 0 if there is no such field.
    int16_t run;    // A power of two.
} BitField;

// Small unsigned integers, each of which stands for itself less `zero`.
typedef struct {
    BitField low; // If it is 8 bits wide, the file has them in two's complement.
    BitField high;
    int16_t zero;
} BitArray;

typedef struct {
    char name[8];
    int16_t size;       // Weights in a block: 32 or 256.
    int16_t bytes;      // Of a block.
    int16_t group_size; // 16 or 32.

    int16_t scale_offset; // Of a float16, which a float16 min_scale follows if there are mins.
    bool has_mins;
    // Q8_K's is a float32. Its block ends in an int16 sum of each 16 levels, which nothing reads.
    bool has_wide_scale;

    BitArray codes;
    bool has_codebook; // A code's level is codebook[code], not code - codes.zero.
    int8_t codebook[BLOCK_CODEBOOK_LEVELS];

    // Each group's sub-scale, and then each group's sub-min if there are mins. Where a format has
    // none, they are 1 and -1.
    BitArray subs;
} BlockLayout;

// The form that all formats share. With no mins, min_scale is 0.
typedef struct {
    float scale;
    float min_scale;
    int8_t sub_scales[BLOCK_MAX_GROUPS];
    int8_t sub_mins[BLOCK_MAX_GROUPS];
    uint8_t codes[BLOCK_MAX_SIZE];
} Block;

#ifdef __cplusplus
extern "C" {
#endif

// Whole blocks are for the host. A device takes a block's numbers one by one, with BLOCK_FUNCTIONs.
const BlockLayout *block_layout(Format format);
void block_decode(const BlockLayout *layout, const void *packed, Block *block);
void block_encode(const BlockLayout *layout, const Block *block, void *packed);
void block_dequantize(const BlockLayout *layout, const Block *block, float *weights);
// Searches for the block nearest to `weights`. Its scales are ones that the format holds exactly.
void block_quantize(const BlockLayout *layout, const float *weights, Block *block);

#ifdef __cplusplus
}
#endif

BLOCK_FUNCTION int bit_array_width(const BitArray *array) {
    return array->low.width + array->high.width;
}

// Where the bits of number `index` begin, counted in bits from the start of the block.
BLOCK_FUNCTION int bit_field_position(BitField field, int index) {
    if (field.run != BLOCK_FOLDED) {
        unsigned bits_before = (unsigned)index / field.run * field.width;
        unsigned byte = field.offset + bits_before / 8 * field.run + (index & (field.run - 1));
        return (int)(8 * byte + bits_before % 8);
    }
    // Eight bytes hold the first four sub-scales and sub-mins whole, under the top two bits of the
    // last four. Four more bytes hold the rest of those.
    int is_min = index / 8;
    int is_late = index / 4 % 2;
    int first = 8 * (field.offset + index % 4);
    if (field.width == 2) {
        return first + 32 * is_min + (is_late ? 6 : 4);
    }
    return is_late ? first + 64 + 4 * is_min : first + 32 * is_min;
}

BLOCK_FUNCTION int bit_field_read(BitField field, const uint8_t *packed, int index) {
    if (field.width == 0) {
        return 0;
    }
    unsigned position = bit_field_position(field, index);
    int bits = packed[position / 8] >> position % 8 & ((1 << field.width) - 1);
    return field.width == 8 ? bits ^ 0x80 : bits;
}

BLOCK_FUNCTION int bit_array_read(const BitArray *array, const uint8_t *packed, int index) {
    int high = bit_field_read(array->high, packed, index);
    return bit_field_read(array->low, packed, index) | high << array->low.width;
}

// The bits of the float16 scale (0) or min_scale (1).
BLOCK_FUNCTION uint16_t block_half(const BlockLayout *layout, const uint8_t *packed, int which) {
    const uint8_t *half = packed + layout->scale_offset + 2 * which;
    return (uint16_t)(half[0] | half[1] << 8);
}

BLOCK_FUNCTION int block_groups(const BlockLayout *layout) {
    return layout->size / layout->group_size;
}

BLOCK_FUNCTION bool block_has_subs(const BlockLayout *layout) {
    return layout->subs.low.width > 0;
}

BLOCK_FUNCTION int block_sub_scale(const BlockLayout *layout, const uint8_t *packed, int group) {
    const BitArray *subs = &layout->subs;
    return block_has_subs(layout) ? bit_array_read(subs, packed, group) - subs->zero : 1;
}

BLOCK_FUNCTION int block_sub_min(const BlockLayout *layout, const uint8_t *packed, int group) {
    if (!layout->has_mins) {
        return 0;
    }
    int index = block_groups(layout) + group;
    return block_has_subs(layout) ? bit_array_read(&layout->subs, packed, index) : -1;
}

BLOCK_FUNCTION int block_code(const BlockLayout *layout, const uint8_t *packed, int index) {
    return bit_array_read(&layout->codes, packed, index);
}

BLOCK_FUNCTION int block_level(const BlockLayout *layout, int code) {
    return layout->has_codebook ? layout->codebook[code] : code - layout->codes.zero;
}
