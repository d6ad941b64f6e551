// How quantised weights lie on the GPU: in the order in which the tensor cores take them.
//
// A matrix is cut into panels of 128 outputs by 128 inputs, each one run of bytes. A panel is
// shared out among 256 threads as the left operand of a product is: a thread has two outputs, its
// sides, and of each eight inputs one pair. The panel holds these planes of 32-bit words:
//
//   codes        Each thread's 32 pairs. The low halves of its words are one string of bits with
//                the first code of each pair, and the high halves one with the second.
//   scales       A float16 for each side. In each plane, the four threads that share their outputs
//   min_scales   have 32 inputs each, and share a word if the format has one scale for them all.
//   subs         Two bytes for each side: a sub-scale and a sub-min, or two groups' sub-scales, or
//                two groups' sub-scales in the low four bits under their sub-mins.
//
// So the kernels need a variant for each width of code, and none for each of those formats. The
// others have planes of their own after the codes, as FactorKind says. They are the lone kinds:
// they have kernels of their own too, so a segment of theirs takes a launch to itself.
#pragma once

#include "kernels/quant/block.h"

enum {
    PANEL_OUTPUTS = 128,
    PANEL_INPUTS = 128,
    PANEL_THREADS = 256,
    PANEL_QUADS = PANEL_THREADS / 4, // Of the threads that share their outputs.
    PANEL_HALF_PAIRS = 16, // A thread's, in 64 inputs. They fill as many words as a code has bits.
    PANEL_UNQUANTIZED_BITS = 16,
    PANEL_SUB_ZERO = 128, // A sub that has a whole byte is stored with this added.
    PANEL_NO_SUBS = (PANEL_SUB_ZERO - 1) << 8 | (PANEL_SUB_ZERO + 1),
};

// What codes stand for.
typedef enum {
    LEVELS_UNIFORM,
    LEVELS_CODEBOOK,
    LEVELS_FP8,
    // A code is only a sign. Each pair has the index of the point that its magnitudes are part of,
    // which the threads with the rest of that point share. `low_indices` is [half][owner][pair]
    // bytes, and `high_indices` is as packing_high_bit says.
    LEVELS_LATTICE,
} LevelKind;

// How a panel holds what its levels are multiplied by. A word has the first side in its low half.
typedef enum {
    FACTORS_HALVES, // In the planes above.
    // `scales` is [group][quad] pairs of words in the activations' format: the steps, and the
    // weights of the middle code. A group of 128 inputs serves as four of 32.
    FACTORS_READY,
    // `scales` is [half][quad] words, with a byte for each of two groups: its step's exponent.
    FACTORS_POWERS,
    // `scales` is [quad][side] float32, and `subs` has a thread's two groups as FP8 codes.
    FACTORS_FP8,
    // `scales` is [quad] words of float16. `subs` has a thread's two groups in a byte for each
    // side, and a sub stands for twice itself and one more.
    FACTORS_ODD,
} FactorKind;

// X(code bits, group size, whether there may be mins, levels, factors)
#define FOR_EACH_CODE_KIND(X)                                                                      \
    X(4, 32, true, LEVELS_UNIFORM, FACTORS_HALVES)                                                 \
    X(6, 16, false, LEVELS_UNIFORM, FACTORS_HALVES)                                                \
    X(8, 32, false, LEVELS_UNIFORM, FACTORS_HALVES)                                                \
    X(5, 32, true, LEVELS_UNIFORM, FACTORS_HALVES)                                                 \
    X(3, 16, false, LEVELS_UNIFORM, FACTORS_HALVES)                                                \
    X(2, 16, true, LEVELS_UNIFORM, FACTORS_HALVES)                                                 \
    X(4, 32, false, LEVELS_CODEBOOK, FACTORS_HALVES)                                               \
    X(8, 32, false, LEVELS_FP8, FACTORS_HALVES)                                                    \
    X(PANEL_UNQUANTIZED_BITS, 32, false, LEVELS_UNIFORM, FACTORS_HALVES)
#define FOR_EACH_LONE_KIND(X)                                                                      \
    X(4, 32, false, LEVELS_CODEBOOK, FACTORS_POWERS)                                               \
    X(4, 32, true, LEVELS_UNIFORM, FACTORS_READY)                                                  \
    X(4, 16, false, LEVELS_CODEBOOK, FACTORS_FP8)                                                  \
    X(8, 32, true, LEVELS_UNIFORM, FACTORS_READY)                                                  \
    X(1, 16, false, LEVELS_LATTICE, FACTORS_ODD)

typedef struct {
    int32_t code_bits;
    int32_t group_size;
    LevelKind levels;
    FactorKind factors;
    bool has_wide_scale; // Then `min_scales` has the high half of each float32 scale.
    // Offsets in the panel, or 0 for a plane that the format lacks.
    int32_t scales;
    int32_t min_scales;
    int32_t subs;
    int32_t low_indices;
    int32_t high_indices;
    int32_t bytes;
    int32_t scale_shift; // log2 of the threads that share a word of scales.
    int32_t point_shift; // log2 of the threads that share a point, and so of its pairs.
    int32_t high_bits;   // Of an index: 0, 1 or 2.
    int8_t codebook[BLOCK_CODEBOOK_LEVELS]; // The kinds that share a launch have the same.
    const uint32_t *points; // On the device: [index][pair] magnitudes, in the activations' format.
} Packing;

BLOCK_FUNCTION bool packing_is_lone(const Packing *packing) {
    return packing->factors != FACTORS_HALVES;
}

// The blocks of a row on its way to a panel. Those of a quantised format are the file's. A block of
// FP8 is a float32 scale and 128 codes, and one of activations is a single number.
BlockLayout packing_source(Format format);
Packing packing_of(Format format);

BLOCK_FUNCTION int32_t packing_code_bytes(int32_t code_bits) {
    return PANEL_OUTPUTS * PANEL_INPUTS * code_bits / 8;
}

// Fills in the offsets of the planes of FACTORS_HALVES.
BLOCK_FUNCTION Packing packing_place(Packing packing, bool has_min_scales, bool has_subs) {
    int32_t plane_bytes = PANEL_THREADS * (int32_t)sizeof(uint32_t);
    int32_t scale_bytes = plane_bytes >> packing.scale_shift;
    packing.scales = packing_code_bytes(packing.code_bits);
    packing.min_scales = has_min_scales ? packing.scales + scale_bytes : 0;
    packing.bytes = packing.scales + (has_min_scales ? 2 : 1) * scale_bytes;
    packing.subs = has_subs ? packing.bytes : 0;
    packing.bytes += has_subs ? plane_bytes : 0;
    return packing;
}

// Threads load their words of codes this many at a time.
BLOCK_FUNCTION int packing_vector_words(int code_bits) {
    return code_bits % 4 == 0 ? 4 : 2 - code_bits % 2;
}

// In words from the start of the panel.
BLOCK_FUNCTION int packing_code_word(int code_bits, int thread, int word) {
    int vector = packing_vector_words(code_bits);
    return (word / vector * PANEL_THREADS + thread) * vector + word % vector;
}

BLOCK_FUNCTION int packing_output(int thread, int side) {
    return thread / 32 * 16 + thread % 32 / 4 + 8 * side;
}

// Of the pair's first number. Pairs go to the sides in turn.
BLOCK_FUNCTION int packing_input(int thread, int pair) {
    return pair / 2 * 8 + thread % 4 * 2;
}

// Where the high bits of the index of one of a thread's 32 pairs begin. `high_indices` is
// [bit / 8][owner] words, and they are in byte pair % 4, from bit % 8.
BLOCK_FUNCTION int packing_high_bit(const Packing *packing, int pair) {
    return pair / 4 * packing->high_bits;
}
