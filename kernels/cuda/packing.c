#include "kernels/cuda/packing.h"

#include "config/base/status.h"

static bool has_kernels(const BlockLayout *layout) {
    int32_t code_bits = bit_array_width(&layout->codes);
#define MATCHES(bits, group, mins, curved)                                                         \
    (code_bits == (bits) && layout->group_size == (group) && ((mins) || !layout->has_mins) &&      \
     layout->is_curved == (curved)) ||
    return FOR_EACH_CODE_KIND(MATCHES) false;
}

Packing packing_of(Format format) {
    if (!format_is_quantized(format)) {
        return (Packing){
            .code_bits = PANEL_UNQUANTIZED_BITS,
            .bytes = PANEL_OUTPUTS * PANEL_INPUTS * PANEL_UNQUANTIZED_BITS / 8,
        };
    }
    const BlockLayout *layout = block_layout(format);
    Packing packing = {
        .code_bits = bit_array_width(&layout->codes),
        .is_curved = layout->is_curved,
        .has_wide_scale = layout->has_wide_scale,
        .scale_shift = layout->size >= PANEL_INPUTS ? 2 : 0,
    };
    int32_t middle = layout->is_curved ? 0 : block_level(layout, 1 << (packing.code_bits - 1));
    INVARIANT(has_kernels(layout) &&
              middle == (layout->has_mins ? 1 << (packing.code_bits - 1) : 0));
    INVARIANT(layout->group_size == 32 || (block_has_subs(layout) && packing.scale_shift == 2));
    return packing_place(packing, layout->has_mins || layout->has_wide_scale,
                         block_has_subs(layout));
}
