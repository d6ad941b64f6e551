#include <criterion/criterion.h>
#include <math.h>

#include "kernels/format.h"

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

Test(format, every_value_rounds_to_nearest_and_ties_to_even) {
    for (Format format = FORMAT_F16; format <= FORMAT_BF16; format++) {
        for (uint16_t bits = 0; isfinite(unpack(format, bits + 1)); bits++) {
            float value = unpack(format, bits);
            float middle = value + (unpack(format, bits + 1) - value) / 2;
            cr_assert(pack(format, value) == bits && pack(format, -value) == (bits | 0x8000) &&
                          pack(format, middle) == bits + bits % 2 &&
                          pack(format, nextafterf(middle, 0)) == bits &&
                          pack(format, nextafterf(middle, INFINITY)) == bits + 1,
                      "%s 0x%04X", format_name(format), bits);
        }
    }
}
