// Dequantizes a panel of packing.h in registers, straight into the tensor cores' left operand.
//
// A code becomes a number with no conversion: under the right exponent, its bits are already a
// mantissa. Each instruction works on a pair.
//
// Shapes: a panel of 128 x 128 codes -> 32 pairs of 16-bit numbers for each of 256 threads
// Source: Who Says Elephants Can't Run (Kim et al., 2022, arXiv:2211.10017).
#pragma once

#include "kernels/cuda/quant/codebook.cuh"
#include "kernels/cuda/quant/factors.cuh"

template <int CODE_BITS, int GROUP_SIZE, bool MAY_HAVE_MINS, LevelKind CODE_LEVELS,
          FactorKind CODE_FACTORS>
struct CodeKind {
    static constexpr int BITS = CODE_BITS;
    static constexpr int GROUP = GROUP_SIZE;
    static constexpr bool MINS = MAY_HAVE_MINS;
    static constexpr LevelKind LEVELS = CODE_LEVELS;
    static constexpr FactorKind FACTORS = CODE_FACTORS;

    // The lowest bit of a code that has been extracted. Two of four bits share a shift.
    __device__ static constexpr int code_place(int side) {
        return BITS == 4 ? 4 * side : 0;
    }
};

template <Format FORMAT>
using PairOf = std::conditional_t<FORMAT == FORMAT_BF16, __nv_bfloat162, __half2>;

// Calls work(CodeKind) for the packing's kind, if that is among the lone ones or among the rest.
template <bool IS_LONE, typename Work>
__device__ __forceinline__ void with_code_kind(const Packing &packing, Work work) {
#define TRY_KIND(bits, group, mins, kind, own_factors)                                             \
    if (packing.code_bits == bits && packing.levels == kind &&                                     \
        (!IS_LONE || packing.factors == own_factors)) {                                            \
        return work(CodeKind<bits, group, mins, kind, own_factors>());                             \
    }
    if constexpr (IS_LONE) {
        FOR_EACH_LONE_KIND(TRY_KIND)
    } else {
        FOR_EACH_CODE_KIND(TRY_KIND)
    }
}

template <Format FORMAT, typename Kind, int CODEBOOK_COPIES>
class Dequantizer {
  public:
    // The whole warp calls each method. `thread` is the caller's place in a panel.
    __device__ Dequantizer(const Packing &packing, CodebookTable<CODEBOOK_COPIES> codebook,
                           int thread)
        : packing(packing), factors(packing, thread), codebook(codebook), thread(thread) {
    }

    __device__ void begin(const void *new_panel) {
        panel = static_cast<const char *>(new_panel);
        if constexpr (BITS != PANEL_UNQUANTIZED_BITS) {
            factors.begin(panel);
        }
    }

    // The operands for the panel's first 64 inputs, or its last.
    __device__ void dequantize(int half, uint32_t (&operands)[4][4]) const {
        alignas(16) uint32_t codes[BITS];
        load_codes(half, codes);
        if constexpr (Kind::LEVELS == LEVELS_LATTICE) {
            look_up_points(half, operands);
        }
        Pair steps = {};
        Pair offsets = {};
#pragma unroll
        for (int pair = 0; pair < PANEL_HALF_PAIRS; pair++) {
            uint32_t &operand = operands[pair / 4][pair % 4];
            if constexpr (BITS == PANEL_UNQUANTIZED_BITS) {
                operand = codes[pair];
                continue;
            }
            if (pair % (Kind::GROUP / 4) == 0) {
                GroupFactors group =
                    factors_of((half * PANEL_HALF_PAIRS + pair) / (Kind::GROUP / 4));
                steps = as_pair(group.steps);
                steps = IS_SUBNORMAL ? __hmul2(steps, power_of_two(SUBNORMAL_SHIFT)) : steps;
                offsets = as_pair(group.offsets);
            }
            auto of_side = [&](Pair sides) {
                return pair % 2 == 0 ? Pair{sides.x, sides.x} : Pair{sides.y, sides.y};
            };
            Pair level = levels(codes, pair, operand);
            operand =
                bits_as<uint32_t>(Kind::MINS ? __hfma2(level, of_side(steps), of_side(offsets))
                                             : __hmul2(level, of_side(steps)));
        }
    }

    // As `dequantize` for uniform levels, but the operands' bits are the codes, at
    // Kind::code_place.
    __device__ void extract(int half, uint32_t (&operands)[4][4]) const {
        alignas(16) uint32_t codes[BITS];
        load_codes(half, codes);
#pragma unroll
        for (int pair = 0; pair < PANEL_HALF_PAIRS; pair++) {
            operands[pair / 4][pair % 4] = code_bits(codes, pair, Kind::code_place(pair % 2), 0);
        }
    }

    __device__ GroupFactors factors_of(unsigned group) const {
        return factors.of(panel, group);
    }

  private:
    using Pair = PairOf<FORMAT>;
    static constexpr int BITS = Kind::BITS;
    static constexpr int MANTISSA = FORMAT == FORMAT_BF16 ? 7 : 10;
    static constexpr int EXPONENT_BIAS = FORMAT == FORMAT_BF16 ? 127 : 15;
    // Under any exponent, bfloat16 has room for one code of four bits, but subnormal it has two.
    // Their levels then come out smaller by a power of two, which the steps make up for.
    static constexpr bool IS_SUBNORMAL =
        FORMAT == FORMAT_BF16 && BITS == 4 && Kind::LEVELS == LEVELS_UNIFORM;
    static constexpr int SUBNORMAL_SHIFT = MANTISSA - 1;

    Packing packing;
    PanelFactors<FORMAT, Kind> factors;
    CodebookTable<CODEBOOK_COPIES> codebook;
    int thread;
    const char *panel;

    __device__ static Pair as_pair(uint32_t bits) {
        return bits_as<Pair>(bits);
    }

    // Two numbers in which bit `place` counts for 1, and the bits from there up are free.
    __device__ static constexpr uint32_t exponents(int place) {
        return BOTH * ((EXPONENT_BIAS + MANTISSA - place) << MANTISSA);
    }

    __device__ static Pair power_of_two(int exponent) {
        return as_pair(BOTH * ((EXPONENT_BIAS + exponent) << MANTISSA));
    }

    // A pair's codes, moved down to bit `place`, among the bits of `rest`. One that runs into the
    // next word must have a place of 0.
    __device__ static uint32_t code_bits(const uint32_t (&codes)[BITS], int pair, int place,
                                         uint32_t rest) {
        int start = pair * BITS % 16;
        int held = min(BITS, 16 - start);
        uint32_t bits = insert_bits(codes[pair * BITS / 16] >> (start - place),
                                    BOTH * ((1 << held) - 1) << place, rest);
        if (held < BITS) {
            uint32_t next = codes[(pair * BITS / 16 + 1) % BITS];
            bits = insert_bits(next << held, BOTH * ((1 << BITS) - (1 << held)), bits);
        }
        return bits;
    }

    // The points are few enough to stay in the first-level cache.
    __device__ void look_up_points(int half, uint32_t (&magnitudes)[4][4]) const {
        int owners = PANEL_THREADS >> packing.point_shift;
        int owner = thread >> packing.point_shift;
        const uint32_t *own = packing.points + thread % (1 << packing.point_shift);
        uint4 lows = read_plane<uint4>(panel, packing.low_indices, half * owners + owner);
        int bit = packing_high_bit(&packing, half * PANEL_HALF_PAIRS);
        uint32_t highs =
            read_plane<uint32_t>(panel, packing.high_indices, bit / 8 * owners + owner) >> bit % 8;
        uint32_t mask = 0x01010101 * ((1 << packing.high_bits) - 1);
#pragma unroll
        for (int word = 0; word < 4; word++, highs >>= packing.high_bits) {
            uint32_t low = word == 0 ? lows.x : word == 1 ? lows.y : word == 2 ? lows.z : lows.w;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t index = __byte_perm(low, highs & mask, 0x40 + 0x11 * i) & 0xFFFF;
                magnitudes[word][i] = __ldg(own + (index << packing.point_shift));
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

    // Counted from the middle code, exactly. Only a lattice has `magnitudes`.
    __device__ Pair levels(const uint32_t (&codes)[BITS], int pair,
                           const uint32_t &magnitudes) const {
        uint32_t word = codes[pair * BITS / 16];
        int start = pair * BITS % 16;
        if constexpr (Kind::LEVELS == LEVELS_CODEBOOK) {
            return as_pair(codebook.levels(word, pair % 4));
        } else if constexpr (Kind::LEVELS == LEVELS_LATTICE) {
            return as_pair(insert_bits(word << (15 - start), BOTH * 0x8000, magnitudes));
        } else if constexpr (Kind::LEVELS == LEVELS_FP8) {
            // Its fields move to their places, and a product mends the exponent's bias of 7. Like
            // every code of 8 bits, it is stored with the top one flipped.
            constexpr int SHIFT = MANTISSA - 3;
            uint32_t sizes = word >> start << SHIFT & BOTH * 0x7F << SHIFT;
            return __hmul2(as_pair(insert_bits(~word << (8 - start), BOTH * 0x8000, sizes)),
                           power_of_two(EXPONENT_BIAS - 7));
        } else if constexpr (IS_SUBNORMAL) {
            int place = Kind::code_place(pair % 2);
            return __hfma2(as_pair(code_bits(codes, pair, place, 0)),
                           power_of_two(EXPONENT_BIAS - place),
                           __hneg2(power_of_two(BITS - 1 - SUBNORMAL_SHIFT)));
        } else if constexpr (BITS > MANTISSA) {
            // The top bit lands in the exponent of what is subtracted, and doubles it if clear.
            return __hsub2(as_pair(insert_bits(word >> start, BOTH * 0x7F, exponents(0))),
                           as_pair(insert_bits(~(word >> start), BOTH * 0x80, exponents(0))));
        } else {
            // A code may stay anywhere in the mantissa, so that several share one shift.
            int place = start + BITS <= 16 ? start % (MANTISSA + 1 - BITS) : 0;
            return __hsub2(as_pair(code_bits(codes, pair, place, exponents(place))),
                           as_pair(exponents(place) | BOTH << (place + BITS - 1)));
        }
    }
};

// All of a thread's pairs of a panel of any kind. The whole warp calls this.
template <Format FORMAT>
__device__ void dequantize_panel(const Packing &packing, CodebookTable<1> codebook,
                                 const char *panel, int thread, uint32_t (&pairs)[2][4][4]) {
    auto dequantize = [&](auto kind) {
        Dequantizer<FORMAT, decltype(kind), 1> dequantizer(packing, codebook, thread);
        dequantizer.begin(panel);
        dequantizer.dequantize(0, pairs[0]);
        dequantizer.dequantize(1, pairs[1]);
    };
    packing_is_lone(&packing) ? with_code_kind<true>(packing, dequantize)
                              : with_code_kind<false>(packing, dequantize);
}
