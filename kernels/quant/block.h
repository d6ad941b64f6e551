// Quantised blocks, as C that CUDA can also compile. In every format, weight i of a block is
//
//   scale * sub_scale[group] * (level(code[i]) - zero_point) - min_scale * sub_min[group]
//
// where group = i / group_size. Formats differ only in how wide these numbers are and where their
// bits lie, and a BlockLayout says that. It holds no pointer, so it can be a kernel's argument.
//
// In float32 both products are exact, unless the scale needs all of a float32.
#pragma once

#include <math.h>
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
    BLOCK_MAX_POINT_SIZE = 8,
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

// Numbers of up to 8 bits, in runs. Number i is at bit first + i / run * stride + i % run * width.
typedef struct {
    int16_t first;
    int16_t width; // 0 if there are no such numbers.
    int16_t run;
    int16_t stride;
} BitRuns;

// The magnitudes of a few neighbouring weights are one of a lattice's points, which a block names
// by its index. Decoding unfolds that into a code for each weight: its magnitude's, under its sign.
typedef struct {
    int16_t point_size; // Weights: 4 or 8, or 0 if the format has no lattice.
    int16_t points;     // Which list of them, in lattices.c.
    float unit;         // What the stored scale is multiplied by: a power of two.
    BitRuns low_indices;
    BitRuns high_indices;
    BitRuns signs; // Of each 8 weights. With 7 bits, the eighth makes the minus signs even.
    BitRuns subs;  // Each stands for twice itself and one more.
} Lattice;

typedef enum {
    SCALE_HALF,  // A float16, which a float16 min_scale follows if there are mins.
    SCALE_FLOAT, // A float32.
    SCALE_POWER, // A byte, for 2 ** (byte - 128).
} ScaleKind;

typedef struct {
    char name[8];
    int16_t size;       // Weights in a block.
    int16_t bytes;      // Of a block.
    int16_t group_size; // 16, 32 or 128.

    int16_t scale_offset;
    ScaleKind scale_kind;
    bool has_mins;
    bool has_level_sums;       // The block ends in an int16 for each 16 levels. Nothing reads them.
    int16_t zero_point_offset; // Of an int8, or 0 if there is none.

    BitArray codes;
    bool has_codebook; // A code's level is codebook[code], not code - codes.zero.
    int8_t codebook[BLOCK_CODEBOOK_LEVELS];

    // Each group's sub-scale, and then each group's sub-min if there are mins. Where a format has
    // none, they are 1 and -1.
    BitArray subs;
    // A sub-scale is the code of a positive FP8 number. The blocks of a row must share their scale.
    bool has_fp8_subs;

    Lattice lattice; // With one, `codes` and `subs` have only the widths of what is unfolded.
} BlockLayout;

// The form that all formats share. With no mins, min_scale is 0.
typedef struct {
    float scale;
    float min_scale;
    int8_t zero_point;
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

float block_read_scale(ScaleKind kind, const void *stored);
void block_write_scale(ScaleKind kind, float scale, void *stored);

// The codes of a point's magnitudes.
void lattice_point(const Lattice *lattice, int index, uint8_t *codes);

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

BLOCK_FUNCTION int bit_runs_read(BitRuns runs, const uint8_t *packed, int index) {
    if (runs.width == 0) {
        return 0;
    }
    int position = runs.first + index / runs.run * runs.stride + index % runs.run * runs.width;
    int bits = packed[position / 8] | packed[(position + runs.width - 1) / 8] << 8;
    return bits >> position % 8 & ((1 << runs.width) - 1);
}

BLOCK_FUNCTION bool block_has_lattice(const BlockLayout *layout) {
    return layout->lattice.point_size > 0;
}

// Of the point that weight `index` belongs to.
BLOCK_FUNCTION int lattice_index(const Lattice *lattice, const uint8_t *packed, int index) {
    int point = index / lattice->point_size;
    return bit_runs_read(lattice->low_indices, packed, point) |
           bit_runs_read(lattice->high_indices, packed, point) << 8;
}

// A bit for each of the 8 weights that `index` is among, set if it is negative.
BLOCK_FUNCTION int lattice_signs(const Lattice *lattice, const uint8_t *packed, int index) {
    int signs = bit_runs_read(lattice->signs, packed, index / 8);
    int parity = 0x6996 >> ((signs ^ signs >> 4) & 15) & 1;
    return lattice->signs.width == 7 ? signs | parity << 7 : signs;
}

// A scale of any kind but SCALE_HALF.
BLOCK_FUNCTION float block_wide_scale(ScaleKind kind, const uint8_t *stored) {
    if (kind == SCALE_POWER) {
        return ldexpf(1, *stored - 128);
    }
    float scale = 0;
    memcpy(&scale, stored, sizeof scale);
    return scale;
}

BLOCK_FUNCTION int block_zero_point(const BlockLayout *layout, const uint8_t *packed) {
    return layout->zero_point_offset > 0 ? (int8_t)packed[layout->zero_point_offset] : 0;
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
    if (block_has_lattice(layout)) {
        return 2 * bit_runs_read(layout->lattice.subs, packed, group) + 1;
    }
    return block_has_subs(layout) ? bit_array_read(subs, packed, group) - subs->zero : 1;
}

BLOCK_FUNCTION int block_sub_min(const BlockLayout *layout, const uint8_t *packed, int group) {
    if (!layout->has_mins) {
        return 0;
    }
    int index = block_groups(layout) + group;
    return block_has_subs(layout) ? bit_array_read(&layout->subs, packed, index) : -1;
}

// Of a format with no lattice.
BLOCK_FUNCTION int block_code(const BlockLayout *layout, const uint8_t *packed, int index) {
    return bit_array_read(&layout->codes, packed, index);
}

BLOCK_FUNCTION int block_level(const BlockLayout *layout, int code) {
    return layout->has_codebook ? layout->codebook[code] : code - layout->codes.zero;
}
