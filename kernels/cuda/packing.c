#include "kernels/cuda/packing.h"

#include "config/base/status.h"

static bool has_kernels(const BlockLayout *layout) {
    int32_t code_bits = bit_array_width(&layout->codes);
#define MATCHES(bits, group, mins, curved)                                                         \
    (code_bits == (bits) && layout->group_size == (group) && ((mins) || !layout->has_mins) &&      \
     layout->is_curved == (curved)) ||
    return FOR_EACH_CODE_KIND(MATCHES) false;
}

static int32_t add_plane(Packing *packing, int32_t words) {
    int32_t offset = packing->bytes;
    packing->bytes += words * (int32_t)sizeof(uint32_t);
    return offset;
}

Packing packing_of(Format format) {
    Packing packing = {.code_bits = PANEL_UNQUANTIZED_BITS};
    if (!format_is_quantized(format)) {
        add_plane(&packing, 2 * packing.code_bits * PANEL_THREADS);
        return packing;
    }
    const BlockLayout *layout = block_layout(format);
    INVARIANT(has_kernels(layout));
    packing.code_bits = bit_array_width(&layout->codes);
    packing.is_curved = layout->is_curved;
    packing.has_wide_scale = layout->has_wide_scale;
    packing.scale_shift = layout->size >= PANEL_INPUTS ? 2 : 0;
    if (!layout->is_curved) {
        packing.middle = (float)block_level(layout, 1 << (packing.code_bits - 1));
        INVARIANT(layout->has_mins || packing.middle == 0);
    }

    add_plane(&packing, 2 * packing.code_bits * PANEL_THREADS);
    packing.scales = add_plane(&packing, PANEL_THREADS >> packing.scale_shift);
    if (layout->has_mins || layout->has_wide_scale) {
        packing.min_scales = add_plane(&packing, PANEL_THREADS >> packing.scale_shift);
    }
    if (block_has_subs(layout)) {
        packing.subs = add_plane(&packing, PANEL_THREADS);
    }
    return packing;
}
