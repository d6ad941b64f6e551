#include "kernels/cpu/block_panel.h"

static const int32_t SCALE_BYTES[] = {[SCALE_HALF] = 2, [SCALE_FLOAT] = 4, [SCALE_POWER] = 1};

BlockPanel block_panel_of(Format format) {
    const BlockLayout *layout = block_layout(format);
    ScaleKind scale_kind = block_has_lattice(layout) ? SCALE_FLOAT : layout->scale_kind;
    int32_t scale_bytes = SCALE_BYTES[scale_kind] * CPU_PANEL;
    int32_t sub_bytes = block_has_subs(layout) ? block_groups(layout) * CPU_PANEL : 0;
    bool mins_apart = layout->has_mins && bit_array_width(&layout->subs) > 4;
    BlockPanel panel = {layout, scale_kind, .min_scales = scale_bytes};
    panel.sub_scales = panel.min_scales + (layout->has_mins ? scale_bytes : 0) +
                       (layout->zero_point_offset > 0 ? CPU_PANEL : 0);
    panel.sub_mins = panel.sub_scales + (mins_apart ? sub_bytes : 0);
    panel.codes = panel.sub_mins + sub_bytes;
    panel.block_bytes =
        panel.codes + layout->size * bit_array_width(&layout->codes) / 8 * CPU_PANEL;
    return panel;
}

static inline void write_field_as(uint32_t *words, int width, const uint32_t *quads, int shift) {
    uint32_t bits = 0;
#pragma GCC unroll 8
    for (int quad = 0; quad < CPU_SLICE_QUADS; quad++) {
        bits |= (quads[quad] >> shift & field_mask(width)) << quad * width % 8;
        if ((quad + 1) * width % 8 == 0) {
            words[quad * width / 8 * CPU_PANEL] = bits;
            bits = 0;
        }
    }
}

// `words` is the first of a column's, which lie CPU_PANEL apart. The width becomes a constant.
static void write_field(uint32_t *words, int width, const uint32_t *quads, int shift) {
    if (width == 1) {
        write_field_as(words, 1, quads, shift);
    } else if (width == 2) {
        write_field_as(words, 2, quads, shift);
    } else if (width == 4) {
        write_field_as(words, 4, quads, shift);
    } else if (width == 8) {
        write_field_as(words, 8, quads, shift);
    }
}

static void read_field(const uint32_t *words, int width, uint32_t *quads, int shift) {
    for (int quad = 0; quad < CPU_SLICE_QUADS && width > 0; quad++) {
        uint32_t bits = words[quad * width / 8 * CPU_PANEL] >> quad * width % 8;
        quads[quad] |= (bits & field_mask(width)) << shift;
    }
}

void block_panel_write(const BlockPanel *panel, char *stored, int32_t column, const Block *block) {
    const BlockLayout *layout = panel->layout;
    char *scale = stored + column * SCALE_BYTES[panel->scale_kind];
    block_write_scale(panel->scale_kind, block->scale, scale);
    if (layout->has_mins) {
        block_write_scale(SCALE_HALF, block->min_scale, scale + panel->min_scales);
    } else if (layout->zero_point_offset > 0) {
        ((int8_t *)stored)[panel->min_scales + column] = block->zero_point;
    }
    for (int group = 0; block_has_subs(layout) && group < block_groups(layout); group++) {
        int8_t *subs = (int8_t *)stored + group * CPU_PANEL + column;
        subs[panel->sub_scales] = block->sub_scales[group];
        if (block_panel_shares_subs(panel)) {
            subs[panel->sub_mins] |= (int8_t)(block->sub_mins[group] << 4);
        } else if (layout->has_mins) {
            subs[panel->sub_mins] = block->sub_mins[group];
        }
    }
    int width = bit_array_width(&layout->codes);
    int low = low_field_width(width);
    uint32_t *words = (uint32_t *)(stored + panel->codes) + column;
    for (int first = 0; first < layout->size; first += CPU_SLICE, words += width * CPU_PANEL) {
        uint32_t quads[CPU_SLICE_QUADS];
        memcpy(quads, block->codes + first, sizeof quads);
        write_field(words, low, quads, 0);
        write_field(words + low * CPU_PANEL, width - low, quads, low);
    }
}

void block_panel_read(const BlockPanel *panel, const char *stored, int32_t column, Block *block) {
    const BlockLayout *layout = panel->layout;
    const char *scale = stored + column * SCALE_BYTES[panel->scale_kind];
    *block = (Block){.scale = block_read_scale(panel->scale_kind, scale)};
    if (layout->has_mins) {
        block->min_scale = block_read_scale(SCALE_HALF, scale + panel->min_scales);
    } else if (layout->zero_point_offset > 0) {
        block->zero_point = ((const int8_t *)stored)[panel->min_scales + column];
    }
    for (int group = 0; group < block_groups(layout); group++) {
        const int8_t *subs = (const int8_t *)stored + group * CPU_PANEL + column;
        if (!block_has_subs(layout)) {
            block->sub_scales[group] = 1;
            block->sub_mins[group] = (int8_t)-layout->has_mins;
        } else if (block_panel_shares_subs(panel)) {
            block->sub_scales[group] = subs[panel->sub_scales] & 15;
            block->sub_mins[group] = (int8_t)((uint8_t)subs[panel->sub_mins] >> 4);
        } else {
            block->sub_scales[group] = subs[panel->sub_scales];
            block->sub_mins[group] = layout->has_mins ? subs[panel->sub_mins] : 0;
        }
    }
    int width = bit_array_width(&layout->codes);
    int low = low_field_width(width);
    const uint32_t *words = (const uint32_t *)(stored + panel->codes) + column;
    for (int first = 0; first < layout->size; first += CPU_SLICE, words += width * CPU_PANEL) {
        uint32_t quads[CPU_SLICE_QUADS] = {0};
        read_field(words, low, quads, 0);
        read_field(words + low * CPU_PANEL, width - low, quads, low);
        memcpy(block->codes + first, quads, sizeof quads);
    }
}
