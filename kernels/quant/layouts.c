// Every quantised format. A BitField is {offset, width, run}, and BitRuns are
// {first, width, run, stride}.
#include "kernels/quant/block.h"

#include "config/base/status.h"

#define IQ4_CODEBOOK                                                                               \
    { -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113 }

// clang-format off
// Twice the numbers of E2M1.
#define FP4_CODEBOOK {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}

// A float32 scale, the zero point and the codes.
#define INTEGERS(bits, weights)                                                                    \
    .size = (weights), .bytes = 5 + (weights) * (bits) / 8, .group_size = (weights),               \
    .scale_kind = SCALE_FLOAT, .zero_point_offset = 4,                                             \
    .codes = {.low = {5, (bits), 16}, .zero = 1 << ((bits) - 1)}

#define UNFOLDED(magnitude_bits)                                                                   \
    .size = 256, .codes = {.low.width = (magnitude_bits), .high.width = 1},                        \
    .subs = {.low.width = 8}, .has_codebook = true
#define IQ2_UNFOLDED UNFOLDED(2), .codebook = {8, 25, 43, 0, -8, -25, -43}

static const BlockLayout layouts[FORMAT_COUNT] = {
    [FORMAT_Q4_0] = {
        "Q4_0", .size = 32, .bytes = 18, .group_size = 32,
        .codes = {.low = {2, 4, 16}, .zero = 8},
    },
    [FORMAT_Q4_1] = {
        "Q4_1", .size = 32, .bytes = 20, .group_size = 32, .has_mins = true,
        .codes = {.low = {4, 4, 16}},
    },
    [FORMAT_Q5_0] = {
        "Q5_0", .size = 32, .bytes = 22, .group_size = 32,
        .codes = {.low = {6, 4, 16}, .high = {2, 1, 1}, .zero = 16},
    },
    [FORMAT_Q5_1] = {
        "Q5_1", .size = 32, .bytes = 24, .group_size = 32, .has_mins = true,
        .codes = {.low = {8, 4, 16}, .high = {4, 1, 1}},
    },
    [FORMAT_Q8_0] = {
        "Q8_0", .size = 32, .bytes = 34, .group_size = 32,
        .codes = {.low = {2, 8, 32}, .zero = 128},
    },
    [FORMAT_Q2_K] = {
        "Q2_K", .size = 256, .bytes = 84, .group_size = 16, .scale_offset = 80, .has_mins = true,
        .codes = {.low = {16, 2, 32}},
        .subs = {.low = {0, 4, 16}},
    },
    [FORMAT_Q3_K] = {
        "Q3_K", .size = 256, .bytes = 110, .group_size = 16, .scale_offset = 108,
        .codes = {.low = {32, 2, 32}, .high = {0, 1, 32}, .zero = 4},
        .subs = {.low = {96, 4, 8}, .high = {104, 2, 4}, .zero = 32},
    },
    [FORMAT_Q4_K] = {
        "Q4_K", .size = 256, .bytes = 144, .group_size = 32, .has_mins = true,
        .codes = {.low = {16, 4, 32}},
        .subs = {.low = {4, 4, BLOCK_FOLDED}, .high = {4, 2, BLOCK_FOLDED}},
    },
    [FORMAT_Q5_K] = {
        "Q5_K", .size = 256, .bytes = 176, .group_size = 32, .has_mins = true,
        .codes = {.low = {48, 4, 32}, .high = {16, 1, 32}},
        .subs = {.low = {4, 4, BLOCK_FOLDED}, .high = {4, 2, BLOCK_FOLDED}},
    },
    [FORMAT_Q6_K] = {
        "Q6_K", .size = 256, .bytes = 210, .group_size = 16, .scale_offset = 208,
        .codes = {.low = {0, 4, 64}, .high = {128, 2, 32}, .zero = 32},
        .subs = {.low = {192, 8, 16}, .zero = 128},
    },
    [FORMAT_Q8_K] = {
        "Q8_K", .size = 256, .bytes = 292, .group_size = 32,
        .scale_kind = SCALE_FLOAT, .has_level_sums = true,
        .codes = {.low = {4, 8, 256}, .zero = 128},
    },
    [FORMAT_IQ4_NL] = {
        "IQ4_NL", .size = 32, .bytes = 18, .group_size = 32,
        .codes = {.low = {2, 4, 16}}, .has_codebook = true, .codebook = IQ4_CODEBOOK,
    },
    [FORMAT_IQ4_XS] = {
        "IQ4_XS", .size = 256, .bytes = 136, .group_size = 32,
        .codes = {.low = {8, 4, 16}}, .has_codebook = true, .codebook = IQ4_CODEBOOK,
        .subs = {.low = {4, 4, 1}, .high = {2, 2, 1}, .zero = 32},
    },
    [FORMAT_MXFP4] = {
        "MXFP4", .size = 32, .bytes = 17, .group_size = 32, .scale_kind = SCALE_POWER,
        .codes = {.low = {1, 4, 16}}, .has_codebook = true, .codebook = FP4_CODEBOOK,
    },
    [FORMAT_NVFP4] = {
        "NVFP4", .size = 64, .bytes = 40, .group_size = 16, .scale_kind = SCALE_FLOAT,
        .codes = {.low = {8, 4, 16}}, .has_codebook = true, .codebook = FP4_CODEBOOK,
        .subs = {.low = {4, 8, 4}, .zero = 128}, .has_fp8_subs = true,
    },
    [FORMAT_INT4] = {"INT4", INTEGERS(4, 128)},
    [FORMAT_INT4_32] = {"INT4_32", INTEGERS(4, 32)},
    [FORMAT_INT8] = {"INT8", INTEGERS(8, 128)},
    [FORMAT_INT8_32] = {"INT8_32", INTEGERS(8, 32)},
    [FORMAT_IQ2_XXS] = {
        "IQ2_XXS", .bytes = 66, .group_size = 32, IQ2_UNFOLDED,
        .lattice = {8, 0, 0.125f, .low_indices = {16, 8, 4, 64},
                    .signs = {48, 7, 4, 64}, .subs = {76, 4, 1, 64}},
    },
    [FORMAT_IQ2_XS] = {
        "IQ2_XS", .bytes = 74, .group_size = 16, IQ2_UNFOLDED,
        .lattice = {8, 1, 0.125f, .low_indices = {16, 8, 1, 16}, .high_indices = {24, 1, 1, 16},
                    .signs = {25, 7, 1, 16}, .subs = {528, 4, 1, 4}},
    },
    [FORMAT_IQ2_S] = {
        "IQ2_S", .bytes = 82, .group_size = 16, IQ2_UNFOLDED,
        .lattice = {8, 2, 0.125f, .low_indices = {16, 8, 1, 8}, .high_indices = {528, 2, 1, 2},
                    .signs = {272, 8, 1, 8}, .subs = {592, 4, 1, 4}},
    },
    [FORMAT_IQ3_XXS] = {
        "IQ3_XXS", .bytes = 98, .group_size = 32, UNFOLDED(3),
        .codebook = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62},
        .lattice = {4, 3, 0.25f, .low_indices = {16, 8, 1, 8},
                    .signs = {528, 7, 4, 32}, .subs = {556, 4, 1, 32}},
    },
    [FORMAT_IQ3_S] = {
        "IQ3_S", .bytes = 110, .group_size = 32, UNFOLDED(3),
        .codebook = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15},
        .lattice = {4, 4, 1, .low_indices = {16, 8, 1, 8}, .high_indices = {528, 1, 1, 1},
                    .signs = {592, 8, 1, 8}, .subs = {848, 4, 1, 4}},
    },
};
// clang-format on

const BlockLayout *block_layout(Format format) {
    INVARIANT(format_is_quantized(format));
    return &layouts[format];
}
