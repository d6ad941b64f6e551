#include <criterion/criterion.h>
#include <math.h>

#include "kernels/quant/block.h"
#include "kernels/sampling.h"

static float unpack(Format format, uint16_t bits) {
    float value = 0;
    format_unpack(format, &bits, 1, &value);
    return value;
}

static uint16_t pack(Format format, float value) {
    uint16_t bits = 0;
    format_pack(format, &value, 1, &bits);
    return bits;
}

Test(format, known_values) {
    cr_expect_eq(unpack(FORMAT_F16, 0x3C00), 1);
    cr_expect_eq(unpack(FORMAT_F16, 0xFBFF), -65504);
    cr_expect_eq(unpack(FORMAT_F16, 0x0001), 0x1p-24f);
    cr_expect_eq(unpack(FORMAT_F16, 0x7C00), INFINITY);
    cr_expect_eq(unpack(FORMAT_BF16, 0xC049), -3.140625f);
    cr_expect_eq(pack(FORMAT_F16, 65519), 0x7BFF);
    cr_expect_eq(pack(FORMAT_F16, 65520), 0x7C00);
    cr_expect_eq(pack(FORMAT_F16, -1e30f), 0xFC00);
    cr_expect(isnan(unpack(FORMAT_F16, pack(FORMAT_F16, NAN))));
    cr_expect(isnan(unpack(FORMAT_BF16, pack(FORMAT_BF16, NAN))));
}

// Of the numbers from one code up to the next.
static void expect_rounding(Format format, uint16_t bits, uint16_t sign) {
    float value = unpack(format, bits);
    float middle = value + (unpack(format, bits + 1) - value) / 2;
    cr_assert(pack(format, value) == bits && pack(format, -value) == (bits | sign) &&
                  pack(format, middle) == bits + bits % 2 &&
                  pack(format, nextafterf(middle, 0)) == bits &&
                  pack(format, nextafterf(middle, INFINITY)) == bits + 1,
              "%s 0x%04X", format_name(format), bits);
}

Test(format, every_value_rounds_to_nearest_and_ties_to_even) {
    for (Format format = FORMAT_F16; format <= FORMAT_BF16; format++) {
        for (uint16_t bits = 0; isfinite(unpack(format, bits + 1)); bits++) {
            expect_rounding(format, bits, 0x8000);
        }
    }
}

Test(format, fp8_rounds_to_nearest_and_ties_to_even_and_saturates) {
    cr_expect_eq(unpack(FORMAT_FP8, 0x38), 1);
    cr_expect_eq(unpack(FORMAT_FP8, 0x01), 0x1p-9f);
    cr_expect_eq(unpack(FORMAT_FP8, 0xFE), -448);
    cr_expect_eq(pack(FORMAT_FP8, 465), 0x7E);
    cr_expect_eq(pack(FORMAT_FP8, -INFINITY), 0xFE);
    cr_expect(isnan(unpack(FORMAT_FP8, pack(FORMAT_FP8, NAN))) && isnan(unpack(FORMAT_FP8, 0xFF)));
    for (uint16_t bits = 0; bits < 0x7E; bits++) {
        expect_rounding(FORMAT_FP8, bits, 0x80);
    }
}

// A device reads a block's numbers one by one, and the host reads them all at once.
Test(format, blocks_decode_alike_both_ways_and_encode_back) {
    for (Format format = FORMAT_Q4_0; format < FORMAT_IQ2_XXS; format++) {
        const BlockLayout *layout = block_layout(format);
        uint8_t packed[BLOCK_MAX_SIZE * 2];
        for (size_t i = 0; i < sizeof packed; i++) {
            packed[i] = (uint8_t)sampling_mix(i + 1);
        }
        packed[layout->scale_offset + 1] &= 0xBF; // Finite scales.
        packed[layout->scale_offset + 3] &= 0xBF;
        Block block;
        block_decode(layout, packed, &block);
        float scale = unpack(FORMAT_F16, block_half(layout, packed, 0));
        if (layout->scale_kind != SCALE_HALF) {
            scale = block_wide_scale(layout->scale_kind, packed + layout->scale_offset);
        }
        cr_assert_eq(block.scale, scale, "%s", layout->name);
        for (int i = 0; i < layout->size; i++) {
            cr_assert_eq(block.codes[i], block_code(layout, packed, i), "%s", layout->name);
        }
        uint8_t again[sizeof packed];
        block_encode(layout, &block, again);
        size_t level_sums = layout->has_level_sums ? 32 : 0;
        cr_expect_arr_eq(again, packed, layout->bytes - level_sums, "%s", layout->name);
    }
}
