// A warp's sixteen outputs of a quantised panel, times up to eight rows, by MMA. So few rows are
// bound by the count of instructions that a weight takes.
//
// One row leaves seven of the product's eight columns free. So each sixteen inputs go to a column
// of their own, and the scales are applied to the eight sums and not to the 128 weights. The tensor
// cores then take the bare codes, which are subnormal numbers as they lie.
//
// Shapes: a panel of 128 x 128 codes x input [8][128] -> sums [8][16] for each warp
#pragma once

#include "kernels/cuda/arch/mma.cuh"
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/quant/dequantize.cuh"

constexpr int FEW_ROWS = TILE_FEWEST_PACKED_ROWS;
using FewRows = SharedTile<FEW_ROWS, PANEL_INPUTS>;

// Each kind of product has `add`, for a panel and its input in shared memory, and then `finish`.
template <Format FORMAT, typename Kind, int CODEBOOK_COPIES>
struct FewRowsProduct {
    Dequantizer<FORMAT, Kind, CODEBOOK_COPIES> dequantizer;

    __device__ void add(const void *panel, FewRows input, Sums<FEW_ROWS> &sums) {
        int lane = threadIdx.x % WARP;
        dequantizer.begin(panel);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t operands[4][4];
            dequantizer.dequantize(half, operands);
#pragma unroll
            for (int depth = 0; depth < 4; depth += 2) {
                uint4 right = ldmatrix<false>(input.address(lane % 8, 2 * depth + lane / 8) +
                                              half * input.PANEL_BYTES);
                mma_m16n8k16<FORMAT>(sums, operands[depth], right.x, right.y);
                mma_m16n8k16<FORMAT>(sums, operands[depth + 1], right.z, right.w);
            }
        }
    }
    __device__ void finish(Sums<FEW_ROWS> &) const {
    }
};

template <Format FORMAT, typename Kind, int CODEBOOK_COPIES>
class OneRowProduct {
  public:
    __device__ explicit OneRowProduct(Dequantizer<FORMAT, Kind, CODEBOOK_COPIES> own)
        : dequantizer(own) {
#pragma unroll
        for (int column = 0; column < COLUMNS; column++) {
            float gain = threadIdx.x % WARP / 4 == column ? GAIN : 0;
            gains[column] = pack_pair(FORMAT, gain, gain);
            asm volatile("" : "+r"(gains[column])); // Kept, and not worked out for each panel.
        }
    }

    // A thread has the sums of the quad's two outputs over 32 of the inputs.
    __device__ void add(const void *panel, FewRows input, Sums<FEW_ROWS> &sums) {
        unsigned lane = threadIdx.x % WARP;
        auto pairs = static_cast<const uint32_t *>(
            __cvta_shared_to_generic(input.address(0, lane / 4 * 2) + lane % 4 * 4));
        uint32_t low = pairs[0];
        uint32_t high = pairs[4];
        dequantizer.begin(panel);
        float products[4] = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t codes[4][4];
            dequantizer.extract(half, codes);
#pragma unroll
            for (int depth = 0; depth < 4; depth++) {
                uint32_t gain = gains[4 * half + depth];
                mma_m16n8k16<FORMAT>(products, codes[depth], times(low, gain), times(high, gain));
            }
        }
        uint32_t ones = pack_pair(FORMAT, 1, 1);
        float totals[4] = {}; // Of the inputs.
        mma_m16n8k16<FORMAT>(totals, {ones, ones, ones, ones}, low, high);

        constexpr int GROUPS = 32 / Kind::GROUP;
        auto of_group = [](const float *two, int group) {
            return GROUPS == 1 ? two[0] + two[1] : two[group];
        };
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            GroupFactors factors = dequantizer.factors_of(lane % 4 * GROUPS + group);
            float2 steps = unpack_pair(FORMAT, factors.steps);
            float2 offsets = unpack_pair(FORMAT, factors.offsets);
            float total = of_group(totals, group);
#pragma unroll
            for (int side = 0; side < 2; side++) {
                float levels = of_group(&products[2 * side], group) * to_codes(side) -
                               total * (1 << (Kind::BITS - 1));
                sums[2 * side] += levels * (side == 0 ? steps.x : steps.y);
                if constexpr (Kind::MINS) {
                    sums[2 * side] += total * (side == 0 ? offsets.x : offsets.y);
                }
            }
        }
    }

    __device__ void finish(Sums<FEW_ROWS> &sums) const {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            float sum = warp_reduce(sums[2 * side], Add(), 4);
            sums[2 * side] = threadIdx.x % 4 == 0 ? sum : 0;
        }
    }

  private:
    static constexpr int COLUMNS = 8;
    // Of the input, so that its products with bfloat16's least number are not subnormal too.
    static constexpr float GAIN = FORMAT == FORMAT_BF16 ? 0x1p64f : 1;

    Dequantizer<FORMAT, Kind, CODEBOOK_COPIES> dequantizer;
    uint32_t gains[COLUMNS]; // 0 but for the column of the lane's inputs.

    __device__ static constexpr float to_codes(int side) {
        return (FORMAT == FORMAT_BF16 ? 0x1p69f : 0x1p24f) / (1 << Kind::code_place(side));
    }
    __device__ static uint32_t times(uint32_t pair, uint32_t factors) {
        using Pair = PairOf<FORMAT>;
        return bits_as<uint32_t>(__hmul2(bits_as<Pair>(pair), bits_as<Pair>(factors)));
    }
};

// Calls work(a product) with the faster kind that will do.
template <Format FORMAT, typename Kind, int CODEBOOK_COPIES, typename Work>
__device__ __forceinline__ void with_product(bool has_one_row,
                                             Dequantizer<FORMAT, Kind, CODEBOOK_COPIES> dequantizer,
                                             Sums<FEW_ROWS> &sums, Work work) {
    auto run = [&](auto product) __attribute__((always_inline)) {
        work(product);
        product.finish(sums);
    };
    if constexpr (Kind::LEVELS == LEVELS_UNIFORM && Kind::BITS < PANEL_UNQUANTIZED_BITS) {
        if (has_one_row) {
            return run(OneRowProduct<FORMAT, Kind, CODEBOOK_COPIES>(dequantizer));
        }
    }
    run(FewRowsProduct<FORMAT, Kind, CODEBOOK_COPIES>{dequantizer});
}
