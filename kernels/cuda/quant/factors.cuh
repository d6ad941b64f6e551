// What a panel's levels are multiplied by, and what is added to them: a class for each FactorKind
// of packing.h. The whole warp calls each method, and `thread` is the caller's place in a panel.
//
// Shapes: a panel's planes of scales -> for each group of inputs, a pair of 16-bit numbers
#pragma once

#include "kernels/cuda/runtime/device.cuh"

constexpr uint32_t BOTH = 0x10001; // Times 16 bits, puts them in both halves of a word.

template <typename To, typename From>
__device__ To bits_as(From from) {
    To to;
    memcpy(static_cast<void *>(&to), &from, sizeof to);
    return to;
}

// (bits & mask) | rest, which the compiler would make two instructions of.
__device__ inline uint32_t insert_bits(uint32_t bits, uint32_t mask, uint32_t rest) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(rest));
    return bits;
}

template <typename Item>
__device__ Item read_plane(const char *panel, int plane, int index) {
    return reinterpret_cast<const Item *>(panel + plane)[index];
}

template <Format FORMAT>
__device__ uint32_t from_halves(__half2 sides) {
    return FORMAT == FORMAT_F16 ? bits_as<uint32_t>(sides) : pack_pair(FORMAT, sides.x, sides.y);
}

// The integers that `mask` leaves in each half of `bits`, less `zero`, exactly.
__device__ inline __half2 to_halves(uint32_t bits, uint32_t mask, uint32_t zero) {
    constexpr uint32_t EXPONENTS = BOTH * 0x6400; // Under which the lowest bit counts for 1.
    return bits_as<__half2>(insert_bits(bits, BOTH * mask, EXPONENTS)) -
           bits_as<__half2>(EXPONENTS + BOTH * zero);
}

// Where each thread of a quad works out the groups in 32 of the inputs.
template <int OWN_GROUPS>
__device__ uint32_t share(const uint32_t (&own)[OWN_GROUPS], unsigned group) {
    return __shfl_sync(ALL_LANES, own[group % OWN_GROUPS], group / OWN_GROUPS, 4);
}

// Of both sides. An offset is the weight of the middle code, so it is small, and rounding it loses
// little.
struct GroupFactors {
    uint32_t steps;
    uint32_t offsets;
};

// `begin` prepares for a panel, and `of` gives the factors of one of its groups.
template <Format FORMAT, typename Kind, FactorKind = Kind::FACTORS>
class PanelFactors;

template <Format FORMAT, typename Kind>
class PanelFactors<FORMAT, Kind, FACTORS_HALVES> {
  public:
    __device__ PanelFactors(const Packing &packing, int thread) : packing(packing), thread(thread) {
        // Small groups leave the planes no choice, and constant offsets cost no instructions.
        if constexpr (Kind::GROUP == 16) {
            Packing known = {};
            known.code_bits = BITS;
            known.scale_shift = 2;
            this->packing = packing_place(known, Kind::MINS, true);
        }
        middle =
            __float2half2_rn(packing.min_scales != 0 || Kind::GROUP == 16 ? 1 << (BITS - 1) : 0);
    }

    __device__ void begin(const char *panel) {
        auto read = [&](int plane, int index) { return read_plane<uint32_t>(panel, plane, index); };
        int owner = thread >> packing.scale_shift;
        uint32_t scale_bits = read(packing.scales, owner);
        uint32_t min_bits = (Kind::MINS || BITS == 8) && packing.min_scales != 0
                                ? read(packing.min_scales, owner)
                                : 0;
        uint32_t subs = packing.subs != 0 ? read(packing.subs, thread) : BOTH * PANEL_NO_SUBS;
        auto sub = [&](int index) {
            constexpr int WIDTH = Kind::MINS && OWN_GROUPS == 2 ? 4 : 8;
            return to_halves(subs >> WIDTH * index, (1 << WIDTH) - 1,
                             WIDTH == 8 ? PANEL_SUB_ZERO : 0);
        };
#pragma unroll
        for (int group = 0; group < OWN_GROUPS; group++) {
            __half2 steps = bits_as<__half2>(scale_bits) * sub(Kind::MINS ? 2 * group : group);
            own_steps[group] = from_halves<FORMAT>(steps);
            if constexpr (Kind::MINS) {
                __half2 mins = bits_as<__half2>(min_bits) * sub(2 * group + 1);
                own_offsets[group] = from_halves<FORMAT>(__hfma2(steps, middle, -mins));
            }
        }
        if (BITS == 8 && packing.has_wide_scale) {
            own_steps[0] =
                pack_pair(FORMAT, __uint_as_float(__byte_perm(scale_bits, min_bits, 0x5410)),
                          __uint_as_float(__byte_perm(scale_bits, min_bits, 0x7632)));
        }
    }

    __device__ GroupFactors of(const char *, int group) const {
        return {share(own_steps, group), Kind::MINS ? share(own_offsets, group) : 0};
    }

  private:
    static constexpr int BITS = Kind::BITS;
    static constexpr int OWN_GROUPS = 32 / Kind::GROUP;

    Packing packing;
    int thread;
    __half2 middle; // The level of the middle code.
    uint32_t own_steps[OWN_GROUPS];
    uint32_t own_offsets[OWN_GROUPS];
};

template <Format FORMAT, typename Kind>
class PanelFactors<FORMAT, Kind, FACTORS_READY> {
  public:
    __device__ PanelFactors(const Packing &packing, int thread)
        : quad(thread / 4), stride(packing.group_size == Kind::GROUP ? PANEL_QUADS : 0) {
    }
    __device__ void begin(const char *) {
    }
    __device__ GroupFactors of(const char *panel, int group) const {
        int plane = packing_code_bytes(Kind::BITS);
        uint2 words = read_plane<uint2>(panel, plane, group * stride + quad);
        return {words.x, words.y};
    }

  private:
    int quad;
    int stride;
};

template <Format FORMAT, typename Kind>
class PanelFactors<FORMAT, Kind, FACTORS_POWERS> {
  public:
    __device__ PanelFactors(const Packing &, int thread) : quad(thread / 4) {
    }
    __device__ void begin(const char *) {
    }
    __device__ GroupFactors of(const char *panel, int group) const {
        int plane = packing_code_bytes(Kind::BITS);
        uint32_t exponents = read_plane<uint32_t>(panel, plane, group / 2 * PANEL_QUADS + quad);
        uint32_t steps = (group % 2 == 0 ? exponents << 7 : exponents >> 1) & BOTH * 0x7F80;
        float2 wide = unpack_pair(FORMAT_BF16, steps);
        return {FORMAT == FORMAT_BF16 ? steps : pack_pair(FORMAT, wide.x, wide.y), 0};
    }

  private:
    int quad;
};

// For FACTORS_FP8 and FACTORS_ODD.
template <Format FORMAT, typename Kind, FactorKind FACTORS>
class PanelFactors {
  public:
    __device__ PanelFactors(const Packing &packing, int thread)
        : subs_plane(packing.subs), thread(thread) {
    }

    __device__ void begin(const char *panel) {
#pragma unroll
        for (int group = 0; group < 2; group++) {
            own_steps[group] =
                FACTORS == FACTORS_FP8 ? fp8_steps(panel, group) : odd_steps(panel, group);
        }
    }

    __device__ GroupFactors of(const char *, int group) const {
        return {share(own_steps, group), 0};
    }

  private:
    int subs_plane;
    int thread;
    uint32_t own_steps[2];

    // In a float16's places, a code's fields stand for a 256th of its number.
    __device__ uint32_t fp8_steps(const char *panel, int group) const {
        float2 scales = read_plane<float2>(panel, packing_code_bytes(Kind::BITS), thread / 4);
        uint32_t codes = read_plane<uint32_t>(panel, subs_plane, thread);
        uint32_t bits = (group == 0 ? codes << 7 : codes >> 1) & BOTH * 0x3F80;
        float2 subs = unpack_pair(FORMAT_F16, bits);
        return pack_pair(FORMAT, 256 * scales.x * subs.x, 256 * scales.y * subs.y);
    }

    __device__ uint32_t odd_steps(const char *panel, int group) const {
        auto scales = read_plane<uint32_t>(panel, packing_code_bytes(Kind::BITS), thread / 4);
        uint32_t subs = __byte_perm(read_plane<uint16_t>(panel, subs_plane, thread), 0, 0x4140);
        __half2 odd = to_halves(subs >> 4 * group << 1 | BOTH, 0x1F, 0);
        return from_halves<FORMAT>(bits_as<__half2>(scales) * odd);
    }
};
