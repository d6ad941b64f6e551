// Unpacks a panel of packing.h in registers, straight into the tensor cores' left operand.
//
// A code becomes a number with no conversion: under the right exponent, its bits are already a
// mantissa. Each instruction works on a pair.
#pragma once

#include "kernels/cuda/device.cuh"

template <int CODE_BITS, int GROUP_SIZE, bool MAY_HAVE_MINS, bool IS_CURVED>
struct CodeKind {
    static constexpr int BITS = CODE_BITS;
    static constexpr int GROUP = GROUP_SIZE;
    static constexpr bool MINS = MAY_HAVE_MINS;
    static constexpr bool CURVED = IS_CURVED;
};

// Calls work(CodeKind) for the packing's kind.
template <typename Work>
__device__ __forceinline__ void with_code_kind(const Packing &packing, Work work) {
#define TRY_KIND(bits, group, mins, curved)                                                        \
    if (packing.code_bits == bits && packing.is_curved == curved) {                                \
        return work(CodeKind<bits, group, mins, curved>());                                        \
    }
    FOR_EACH_CODE_KIND(TRY_KIND)
}

// (bits & mask) | rest, which the compiler would make two instructions of.
__device__ inline uint32_t insert_bits(uint32_t bits, uint32_t mask, uint32_t rest) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(rest));
    return bits;
}

// Each four bits of `choices` pick one of the eight bytes; with their top bit set, only its sign.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choices) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(choices));
    return low;
}

template <Format FORMAT, typename Kind>
class Unpacker {
  public:
    // The whole warp calls each method. `thread` is the caller's place in a panel.
    __device__ Unpacker(const Packing &packing, int thread) : packing(packing), thread(thread) {
    }

    __device__ void begin(const void *new_panel) {
        panel = static_cast<const char *>(new_panel);
        if constexpr (BITS != PANEL_UNQUANTIZED_BITS) {
            prepare_factors();
        }
    }

    // The operands for the panel's first 64 inputs, or its last.
    __device__ void unpack(int half, uint32_t (&operands)[4][4]) const {
        alignas(16) uint32_t codes[BITS];
        load_codes(half, codes);
        Pair factors[2] = {};
#pragma unroll
        for (int pair = 0; pair < PANEL_HALF_PAIRS; pair++) {
            uint32_t &operand = operands[pair / 4][pair % 4];
            if constexpr (BITS == PANEL_UNQUANTIZED_BITS) {
                operand = codes[pair];
            } else {
                int sixteen = 4 * half + pair / 4;
                Pair &factor = factors[pair % 2];
                if (pair % (8 / FACTOR_WORDS) < 2) {
                    uint32_t own = own_factors[pair % 2][sixteen % FACTOR_WORDS];
                    factor = as_pair(__shfl_sync(ALL_LANES, own, sixteen / 2, 4));
                }
                Pair weights = weigh(levels(codes, pair), factor, sixteen);
                memcpy(&operand, &weights, sizeof operand);
            }
        }
    }

  private:
    using Pair = std::conditional_t<FORMAT == FORMAT_BF16, __nv_bfloat162, __half2>;
    static constexpr int BITS = Kind::BITS;
    static constexpr int MANTISSA = FORMAT == FORMAT_BF16 ? 7 : 10;
    static constexpr int EXPONENT_BIAS = FORMAT == FORMAT_BF16 ? 127 : 15;
    static constexpr int FACTOR_WORDS = Kind::MINS && Kind::GROUP == 16 ? 2 : 1;
    static constexpr uint32_t BOTH = 0x10001;

    const Packing &packing;
    int thread;
    const char *panel;
    // Of this thread's 32 inputs, for each side: a scale and an offset, or two groups' scales. The
    // offset is from the middle code, so it is small, and rounding it loses little.
    uint32_t own_factors[2][FACTOR_WORDS];

    __device__ static Pair as_pair(uint32_t bits) {
        Pair pair;
        memcpy(static_cast<void *>(&pair), &bits, sizeof pair);
        return pair;
    }

    // Two numbers in which bit `place` counts for 1, and the bits from there up are free.
    __device__ static constexpr uint32_t exponents(int place) {
        return BOTH * ((EXPONENT_BIAS + MANTISSA - place) << MANTISSA);
    }

    __device__ void prepare_factors() {
        auto read = [&](int plane, int index) {
            return reinterpret_cast<const uint32_t *>(panel + plane)[index];
        };
        int owner = thread >> packing.scale_shift;
        uint32_t scale_bits = read(packing.scales, owner);
        uint32_t min_bits = packing.min_scales != 0 ? read(packing.min_scales, owner) : 0;
        uint32_t subs = packing.subs != 0 ? read(packing.subs, thread) : BOTH * 0xFF01;
        float2 scales = unpack_pair(FORMAT_F16, scale_bits);
        float2 min_scales = unpack_pair(FORMAT_F16, min_bits);
        if (BITS == 8 && packing.has_wide_scale) {
            scales = {__uint_as_float(pick_bytes(scale_bits, min_bits, 0x5410)),
                      __uint_as_float(pick_bytes(scale_bits, min_bits, 0x7632))};
        }
#pragma unroll
        for (int side = 0; side < 2; side++) {
            float scale = side == 0 ? scales.x : scales.y;
            float min_scale = side == 0 ? min_scales.x : min_scales.y;
            auto sub = [&](int index, uint32_t mask, int shift) {
                return float(int8_t((subs >> shift & mask) >> 8 * (2 * side + index)));
            };
            auto with_offset = [&](float sub_scale, float sub_min) {
                float step = scale * sub_scale;
                return pack_pair(FORMAT, step, step * packing.middle - min_scale * sub_min);
            };
            if constexpr (FACTOR_WORDS == 2) {
                constexpr uint32_t LOW = 0x0F0F0F0F;
                own_factors[side][0] = with_offset(sub(0, LOW, 0), sub(0, LOW, 4));
                own_factors[side][1] = with_offset(sub(1, LOW, 0), sub(1, LOW, 4));
            } else if constexpr (Kind::MINS) {
                own_factors[side][0] = with_offset(sub(0, ~0u, 0), sub(1, ~0u, 0));
            } else {
                own_factors[side][0] = pack_pair(FORMAT, scale * sub(0, ~0u, 0),
                                                 scale * sub(Kind::GROUP == 16, ~0u, 0));
            }
        }
    }

    __device__ void load_codes(int half, uint32_t (&codes)[BITS]) const {
        using Vector = std::conditional_t<BITS % 4 == 0, uint4,
                                          std::conditional_t<BITS % 2 == 0, uint2, uint32_t>>;
        auto words = reinterpret_cast<const uint32_t *>(panel) + packing_code_word(BITS, thread, 0);
#pragma unroll
        for (int word = 0; word < BITS; word += packing_vector_words(BITS)) {
            *reinterpret_cast<Vector *>(&codes[word]) = *reinterpret_cast<const Vector *>(
                words + packing_code_word(BITS, 0, half * BITS + word));
        }
    }

    // Counted from the middle code, exactly.
    __device__ Pair levels(const uint32_t (&codes)[BITS], int pair) const {
        uint32_t word = codes[pair * BITS / 16];
        int start = pair * BITS % 16;
        if constexpr (Kind::CURVED) {
            // Magnitudes have no sign, so the half of the curve that a code is not in gives 0.
            const uint32_t *curve = packing.curve_magnitudes;
            int shift = pair / 2 % 2 * 16;
            uint32_t negative = pick_bytes(curve[0], curve[1], word >> shift);
            uint32_t positive = pick_bytes(curve[2], curve[3], (word ^ 0x88888888) >> shift);
            uint32_t choices = pair % 2 == 0 ? 0x5150 : 0x5352;
            return __hsub2(as_pair(pick_bytes(positive, exponents(0), choices)),
                           as_pair(pick_bytes(negative, exponents(0), choices)));
        } else if constexpr (BITS > MANTISSA) {
            // The top bit lands in the exponent of what is subtracted, and doubles it if clear.
            return __hsub2(as_pair(insert_bits(word >> start, BOTH * 0x7F, exponents(0))),
                           as_pair(insert_bits(~(word >> start), BOTH * 0x80, exponents(0))));
        } else {
            // A code may stay anywhere in the mantissa, so that several share one shift.
            int held = min(BITS, 16 - start);
            int place = held == BITS ? start % (MANTISSA + 1 - BITS) : 0;
            uint32_t bits = insert_bits(word >> (start - place), BOTH * ((1 << held) - 1) << place,
                                        exponents(place));
            if (held < BITS) {
                uint32_t next = codes[(pair * BITS / 16 + 1) % BITS];
                bits = insert_bits(next << held, BOTH * ((1 << BITS) - (1 << held)), bits);
            }
            return __hsub2(as_pair(bits), as_pair(exponents(place) | BOTH << (place + BITS - 1)));
        }
    }

    __device__ static Pair weigh(Pair levels, Pair factor, int sixteen) {
        Pair low = {factor.x, factor.x};
        Pair high = {factor.y, factor.y};
        if constexpr (Kind::MINS) {
            return __hfma2(levels, low, high);
        }
        return __hmul2(levels, sixteen % 2 == 0 ? low : high);
    }
};
