// An integer GEMM: rows quantised to 8 bits, times a panel of quantised weights. A slice of the
// weights is unpacked into registers once, and every row then passes it, so one kernel serves a
// decode and a prefill. Lanes are outputs, and a row's sums are added up in the same order however
// many rows there are.
//
// Beside what types.h asks, the including file defines
//
//   SIMD_QUANTIZED_GEMM  the kernel's name
//   SIMD_UNSIGNED_BITS    the widest codes that vector_dot_quads takes unsigned
//   vector_from_int8      a lane from each byte at an address
//   vector_look_up        each byte's entry in a table of 16
//   vector_dot_quads      adds to each lane the products of its bytes, in two pairs of vectors
//
// Shapes: input [inputs / 32][rows] slices x a panel of block_panel.h -> sums [rows][32] float32
#pragma once

#include "kernels/cpu/simd/vector.h"

enum {
    SLICE_VECTORS = SIMD_LANES == 16 ? 2 : 1, // Whose codes fill half of the registers.
    HALF_QUADS = CPU_SLICE_QUADS / 2,
    BLOCK_LEAD_BYTES = 6 << 10, // How far ahead to fetch.
};

// Weights are steps * (codes - zero) - mins. Where a group is a whole slice, only the first half's
// steps and mins are used.
typedef struct {
    Words codes[CPU_SLICE_QUADS];
    Vector steps[2];
    Vector mins[2];
} UnpackedSlice;

// What selects code. It is constant wherever a row is multiplied.
typedef struct {
    bool is_halved;
    bool has_mins;        // And so no zero.
    bool is_signed;       // And so no zero.
    bool has_zero_points; // Which act as mins.
} Variant;

SIMD_INLINE Words read_field(const char *words, int width, int quad, int to_bit) {
    Words bits;
    memcpy(&bits, words + quad * width / 8 * CPU_WORD_ROW_BYTES, sizeof bits);
    int from_bit = quad * width % 8;
    bits = from_bit > to_bit ? bits >> (from_bit - to_bit) : bits << (to_bit - from_bit);
    return bits & field_mask(width) << to_bit;
}

// `width` is a constant. A codebook's levels come out as 8-bit codes.
SIMD_INLINE void unpack_codes_as(const char *words, int width, const int8_t *codebook,
                                 UnpackedSlice *weights) {
    int low = low_field_width(width);
#pragma GCC unroll 16
    for (int i = 0; i < SLICE_VECTORS * CPU_SLICE_QUADS; i++) {
        int quad = i % CPU_SLICE_QUADS;
        const char *start = words + i / CPU_SLICE_QUADS * sizeof(Words);
        Words codes = read_field(start, low, quad, 0);
        if (width > low) {
            codes |= read_field(start + low * CPU_WORD_ROW_BYTES, width - low, quad, low);
        }
        if (codebook != NULL) {
            codes = vector_look_up(codebook, codes) ^ 0x80808080;
        }
        if ((codebook != NULL ? 8 : width) > SIMD_UNSIGNED_BITS) {
            codes ^= 0x80808080;
        }
        weights[i / CPU_SLICE_QUADS].codes[quad] = codes;
    }
}

SIMD_INLINE void unpack_codes(const BlockLayout *layout, const char *words,
                              UnpackedSlice *weights) {
    if (layout->has_codebook) {
        if (bit_array_width(&layout->codes) == 4) {
            unpack_codes_as(words, 4, layout->codebook, weights);
        } else {
            unpack_codes_as(words, 3, layout->codebook, weights);
        }
        return;
    }
    switch (bit_array_width(&layout->codes)) {
    case 2:
        unpack_codes_as(words, 2, NULL, weights);
        break;
    case 3:
        unpack_codes_as(words, 3, NULL, weights);
        break;
    case 4:
        unpack_codes_as(words, 4, NULL, weights);
        break;
    case 5:
        unpack_codes_as(words, 5, NULL, weights);
        break;
    case 6:
        unpack_codes_as(words, 6, NULL, weights);
        break;
    default:
        unpack_codes_as(words, 8, NULL, weights);
    }
}

SIMD_INLINE Vector vector_from_integers(Mask integers) {
    return __builtin_convertvector(integers, Vector);
}

SIMD_INLINE Vector read_scales(ScaleKind kind, const char *block, int column) {
    if (kind == SCALE_HALF) {
        return vector_unpack(FORMAT_F16, block + bytes_of(FORMAT_F16, column));
    }
    if (kind == SCALE_FLOAT) {
        return vector_load((const float *)block + column);
    }
    return (Vector)((vector_from_int8(block + column) & 0xFF) << 23) * 0.5f;
}

SIMD_INLINE void unpack_scales(const BlockPanel *panel, Variant variant, const char *block,
                               int slice, int column, UnpackedSlice *weights) {
    const BlockLayout *layout = panel->layout;
    Vector scale = read_scales(panel->scale_kind, block, column);
    if (variant.has_zero_points) {
        Mask zero_points = vector_from_int8(block + panel->min_scales + column);
        int32_t middle = variant.is_signed ? 0 : layout->codes.zero;
        weights->steps[0] = scale;
        weights->mins[0] = scale * vector_from_integers(zero_points + middle);
        return;
    }
    const char *half_scale = block + bytes_of(FORMAT_F16, column);
    Vector min_scale =
        variant.has_mins ? vector_unpack(FORMAT_F16, half_scale + panel->min_scales) : vector_of(0);
    int groups = 1 + variant.is_halved;
#pragma GCC unroll 2
    for (int half = 0; half < groups; half++) {
        weights->steps[half] = scale;
        weights->mins[half] = -min_scale;
        if (!block_has_subs(layout)) {
            continue;
        }
        const char *subs = block + (slice * groups + half) * CPU_PANEL + column;
        if (variant.is_halved && !variant.has_mins && layout->has_fp8_subs) {
            weights->steps[half] = scale * vector_unpack(FORMAT_FP8, subs + panel->sub_scales);
            continue;
        }
        Mask sub_scales = vector_from_int8(subs + panel->sub_scales);
        Mask sub_mins = vector_from_int8(subs + panel->sub_mins);
        if (variant.has_mins && block_panel_shares_subs(panel)) {
            sub_scales &= 15;
            sub_mins = sub_mins >> 4 & 15;
        }
        weights->steps[half] = scale * vector_from_integers(sub_scales);
        weights->mins[half] = min_scale * vector_from_integers(sub_mins);
    }
}

// `zero_bits` is the logarithm of the codes' zero.
SIMD_INLINE void multiply_row(Variant variant, int zero_bits, const UnpackedSlice *weights,
                              const CpuQuantizedSlice *quantized, float *sums) {
    int groups = 1 + variant.is_halved;
    int min_groups = variant.has_mins ? groups : 0;
    int zero_groups = variant.has_mins || variant.is_signed ? 0 : groups;
    const int32_t *minus_sums = quantized->minus_sums + (variant.is_halved ? 0 : 2);
    Mask dots[SLICE_VECTORS][2] = {0};
#pragma GCC unroll 4
    for (int i = 0; i < SLICE_VECTORS * zero_groups; i++) {
        Words minus_sum = (uint32_t)minus_sums[i % groups] + (Words){0};
        dots[i / groups][i % groups] = (Mask)(minus_sum << zero_bits);
    }
#pragma GCC unroll 4
    for (int quad = 0; quad < CPU_SLICE_QUADS; quad += 2) {
        uint32_t bits[2];
        memcpy(&bits[0], quantized->levels + 4 * quad, 4);
        memcpy(&bits[1], quantized->levels + 4 * quad + 4, 4);
        Words levels[] = {bits[0] + (Words){0}, bits[1] + (Words){0}};
#pragma GCC unroll 2
        for (int v = 0; v < SLICE_VECTORS; v++) {
            Mask *dot = &dots[v][quad / HALF_QUADS];
            *dot = vector_dot_quads(*dot, weights[v].codes + quad, levels, variant.is_signed);
        }
    }
    Vector scale = vector_of(quantized->scale);
#pragma GCC unroll 2
    for (int v = 0; v < SLICE_VECTORS; v++) {
        Mask first = variant.is_halved ? dots[v][0] : dots[v][0] + dots[v][1];
        Vector product = vector_from_integers(first) * weights[v].steps[0];
        if (variant.is_halved) {
            Vector second = vector_from_integers(dots[v][1]);
            product = vector_multiply_add(second, weights[v].steps[1], product);
        }
#pragma GCC unroll 2
        for (int half = 0; half < min_groups; half++) {
            Vector minus_sum = vector_from_integers(minus_sums[half] + (Mask){0});
            product = vector_multiply_add(minus_sum, weights[v].mins[half], product);
        }
        float *sum = sums + v * SIMD_LANES;
        vector_store(sum, vector_multiply_add(product, scale, vector_load(sum)));
    }
}

SIMD_INLINE void quantized_gemm_as(const CpuQuantizedGemm *product, Variant variant) {
    // Copies, which the compiler knows that no store to the sums can change.
    const BlockLayout layout = *product->part->blocks.layout;
    BlockPanel panel = product->part->blocks;
    panel.layout = &layout;
    int32_t rows = product->rows;
    int32_t stride = product->stride;
    float *sums = product->sums;

    int zero_bits = layout.has_codebook ? 7 : __builtin_ctz(layout.codes.zero | 0x80);
    size_t slice_bytes = (size_t)bit_array_width(&layout.codes) * CPU_WORD_ROW_BYTES;
    const CpuQuantizedSlice *quantized = product->quantized;
    const char *block = product->part->weights + product->panel * product->part->panel_stride;
    const char *fetched = block + BLOCK_LEAD_BYTES;
    for (const char *end = block + product->part->panel_bytes; block < end;
         block += panel.block_bytes) {
        for (int slice = 0; slice < layout.size / CPU_SLICE; slice++, quantized += stride) {
            const char *words = block + panel.codes + slice * slice_bytes;
            for (; fetched < words + slice_bytes + BLOCK_LEAD_BYTES; fetched += CACHE_LINE) {
                __builtin_prefetch(fetched, 0, 2);
            }
            for (int column = 0; column < CPU_PANEL; column += SLICE_VECTORS * SIMD_LANES) {
                UnpackedSlice weights[SLICE_VECTORS];
                unpack_codes(&layout, words + column * sizeof(uint32_t), weights);
#pragma GCC unroll 2
                for (int v = 0; v < SLICE_VECTORS; v++) {
                    unpack_scales(&panel, variant, block, slice, column + v * SIMD_LANES,
                                  &weights[v]);
                }
                for (int32_t row = 0; row < rows; row++) {
                    multiply_row(variant, zero_bits, weights, quantized + row,
                                 sums + row * CPU_PANEL + column);
                }
            }
        }
    }
}

SIMD_TARGET void SIMD_QUANTIZED_GEMM(const CpuQuantizedGemm *product) {
    const BlockLayout *layout = product->part->blocks.layout;
    bool is_halved = layout->group_size < CPU_SLICE;
    bool is_signed =
        (layout->has_codebook ? 8 : bit_array_width(&layout->codes)) > SIMD_UNSIGNED_BITS;
    is_signed = is_signed && SIMD_UNSIGNED_BITS < 8; // This spares the compiler those cases.
    if (layout->zero_point_offset > 0 && is_signed) {
        quantized_gemm_as(product,
                          (Variant){.has_mins = true, .is_signed = true, .has_zero_points = true});
    } else if (layout->zero_point_offset > 0) {
        quantized_gemm_as(product, (Variant){.has_mins = true, .has_zero_points = true});
    } else if (is_signed && is_halved) {
        quantized_gemm_as(product, (Variant){.is_halved = true, .is_signed = true});
    } else if (is_signed) {
        quantized_gemm_as(product, (Variant){.is_signed = true});
    } else if (is_halved && layout->has_mins) {
        quantized_gemm_as(product, (Variant){.is_halved = true, .has_mins = true});
    } else if (is_halved) {
        quantized_gemm_as(product, (Variant){.is_halved = true});
    } else if (layout->has_mins) {
        quantized_gemm_as(product, (Variant){.has_mins = true});
    } else {
        quantized_gemm_as(product, (Variant){0});
    }
}
