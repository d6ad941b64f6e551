// A panel of quantised weights. For each block of inputs in turn it holds, for all its outputs:
//
//   scales      [CPU_PANEL] of the format's kind, or float32 for a lattice, whose codes are
//   unfolded min_scales  [CPU_PANEL] float16, if the format has mins zero_points [CPU_PANEL] int8,
//   if the format has them sub_scales  [group][CPU_PANEL] int8, if the format has them sub_mins as
//   sub_scales; or the upper halves of those bytes, if four bits are enough codes
//   [slice][word][CPU_PANEL] uint32
//
// A slice is 32 inputs, and takes one word for each bit of a code. A word's four bytes belong to
// the four inputs of a quad, which one instruction multiplies, and several quads share its bits.
#pragma once

#include "kernels/quant/block.h"

enum {
    CPU_PANEL = 32, // Outputs, in a panel of any format.
    CPU_SLICE = 32,
    CPU_SLICE_QUADS = CPU_SLICE / 4,
    CPU_WORD_ROW_BYTES = 4 * CPU_PANEL,
};

// Where each part of a block begins, in bytes.
typedef struct {
    const BlockLayout *layout;
    ScaleKind scale_kind;
    int32_t min_scales; // Or the zero points: no format has both.
    int32_t sub_scales;
    int32_t sub_mins;
    int32_t codes;
    int32_t block_bytes;
} BlockPanel;

BlockPanel block_panel_of(Format format);

static inline bool block_panel_shares_subs(const BlockPanel *panel) {
    return panel->layout->has_mins && panel->sub_mins == panel->sub_scales;
}

// Writing and reading move one output's block. `stored` is the start of that block of the panel.
void block_panel_write(const BlockPanel *panel, char *stored, int32_t column, const Block *block);
void block_panel_read(const BlockPanel *panel, const char *stored, int32_t column, Block *block);

// A code of 3, 5 or 6 bits is stored as a low field and then a high one, each a power of two wide.
static inline int low_field_width(int code_width) {
    return code_width == 8 ? 8 : code_width >= 4 ? 4 : 2;
}

// Within a field, a quad's bits are in word `quad * width / 8`, from bit `quad * width % 8` of each
// byte.
static inline uint32_t field_mask(int width) {
    return ((1u << width) - 1) * 0x01010101u;
}
