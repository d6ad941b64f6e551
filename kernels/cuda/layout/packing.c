#include "kernels/cuda/layout/packing.h"

#include "config/base/status.h"

BlockLayout packing_source(Format format) {
    if (format == FORMAT_FP8) {
        return (BlockLayout){
            .size = PANEL_INPUTS,
            .bytes = sizeof(float) + PANEL_INPUTS,
            .group_size = 32,
            .scale_kind = SCALE_FLOAT,
            .codes = {.low = {sizeof(float), 8, PANEL_INPUTS}, .zero = 128},
        };
    }
    return format_is_quantized(format) ? *block_layout(format)
                                       : (BlockLayout){.size = 1, .bytes = sizeof(uint16_t)};
}

// The kernels also take it that codes count from the middle unless there are mins, and that groups
// of 16 have subs under one scale.
static bool has_kernels(const Packing *packing, const BlockLayout *layout) {
    int32_t zero = layout->has_mins || layout->has_codebook ? 0 : 1 << (packing->code_bits - 1);
    if (layout->codes.zero != zero ||
        (layout->group_size == 16 && (!block_has_subs(layout) || layout->size < PANEL_INPUTS))) {
        return false;
    }
#define MATCHES(bits, group, mins, kind, factors)                                                  \
    (packing->code_bits == (bits) && layout->group_size == (group) &&                              \
     ((mins) || !layout->has_mins) && packing->levels == (kind)) ||
    return FOR_EACH_CODE_KIND(MATCHES) false;
}

static FactorKind factors_of(const BlockLayout *layout) {
    if (block_has_lattice(layout)) {
        return FACTORS_ODD;
    }
    if (layout->zero_point_offset > 0) {
        return FACTORS_READY;
    }
    if (layout->scale_kind == SCALE_POWER) {
        return FACTORS_POWERS;
    }
    return layout->has_fp8_subs ? FACTORS_FP8 : FACTORS_HALVES;
}

// Returns the offset of a new plane of words.
static int32_t add_plane(Packing *packing, int32_t words) {
    packing->bytes += words * (int32_t)sizeof(uint32_t);
    return packing->bytes - words * (int32_t)sizeof(uint32_t);
}

static Packing place_lattice(Packing packing, const Lattice *lattice) {
    packing.levels = LEVELS_LATTICE;
    packing.code_bits = 1;
    packing.group_size = 16;
    packing.point_shift = lattice->point_size == 8 ? 2 : 1;
    packing.high_bits = lattice->high_indices.width;
    packing.bytes = packing_code_bytes(packing.code_bits);
    packing.scales = add_plane(&packing, PANEL_QUADS);
    packing.subs = add_plane(&packing, PANEL_THREADS / 2);
    int32_t owners = PANEL_THREADS >> packing.point_shift;
    // This plane is not the last, since it is read even if it is empty.
    packing.high_indices = add_plane(&packing, owners * packing.high_bits);
    packing.low_indices = add_plane(&packing, owners * 2 * PANEL_HALF_PAIRS / 4);
    return packing;
}

static Packing place_lone(Packing packing) {
    int32_t groups = packing.factors == FACTORS_READY ? PANEL_INPUTS / packing.group_size : 1;
    packing.bytes = packing_code_bytes(packing.code_bits);
    packing.scales = add_plane(&packing, 2 * groups * PANEL_QUADS);
    packing.subs = packing.factors == FACTORS_FP8 ? add_plane(&packing, PANEL_THREADS) : 0;
    return packing;
}

Packing packing_of(Format format) {
    BlockLayout layout = packing_source(format);
    if (layout.size == 1) {
        return (Packing){.code_bits = PANEL_UNQUANTIZED_BITS,
                         .bytes = packing_code_bytes(PANEL_UNQUANTIZED_BITS)};
    }
    LevelKind levels = layout.has_codebook ? LEVELS_CODEBOOK : LEVELS_UNIFORM;
    Packing packing = {
        .code_bits = bit_array_width(&layout.codes),
        .group_size = layout.group_size,
        .levels = format == FORMAT_FP8 ? LEVELS_FP8 : levels,
        .factors = factors_of(&layout),
        .has_wide_scale = layout.scale_kind == SCALE_FLOAT,
        .scale_shift = layout.size >= PANEL_INPUTS ? 2 : 0,
    };
    memcpy(packing.codebook, layout.codebook, sizeof packing.codebook);
    if (packing_is_lone(&packing)) {
        return block_has_lattice(&layout) ? place_lattice(packing, &layout.lattice)
                                          : place_lone(packing);
    }
    INVARIANT(has_kernels(&packing, &layout));
    return packing_place(packing, layout.has_mins || packing.has_wide_scale,
                         block_has_subs(&layout));
}
