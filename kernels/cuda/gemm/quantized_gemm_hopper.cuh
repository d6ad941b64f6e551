// Hopper's GEMM for quantised weights. They go from shared memory through registers, where the next
// 64 inputs' are dequantized while WGMMA multiplies the last.
//
// Shapes: input [rows][inputs] x weights [outputs][inputs] -> [splits][rows][outputs]
#pragma once

#include "kernels/cuda/gemm/gemm_hopper.cuh"
#include "kernels/cuda/gemm/panel_product.cuh"

template <bool GROUPED, bool IS_LONE>
struct PackedWeights {
    static constexpr int STEP_INPUTS = PANEL_INPUTS;
    static constexpr bool IS_PACKED = true;
    static constexpr bool IS_GROUPED = GROUPED;

    template <int ROWS>
    __device__ static void load(const HopperGemmJob &job, const GemmTile &tile, int step,
                                const Stages<true, ROWS> &stages, uint64_t policy) {
        int bytes = job.gemm.segment(tile).packing.bytes;
        const char *panel = job.gemm.first_panel(tile) + size_t(step - tile.first_step) * bytes;
        stages.weights.full().arrive_expecting(bytes);
        load_bulk(stages.weight_address(), panel, bytes, stages.weights.full(), policy);
    }

    // Returns the barrier that frees the input once the products are done.
    template <Format FORMAT, int ROWS>
    __device__ static Mbarrier start_wgmma(int half, uint32_t (&operands)[4][4],
                                           Stages<true, ROWS> &stages, Sums<ROWS> &sums) {
        uint64_t input = wgmma_descriptor(stages.input_address());
        Mbarrier empty = stages.input.empty();
        if constexpr (Stages<true, ROWS>::HAS_ONE_RING) {
            input += half * ROWS * ROW_BYTES / 16;
        } else {
            stages.input.await_full();
            stages.input.advance();
        }
        pin(operands);
        wgmma_fence();
#pragma unroll
        for (int depth = 0; depth < 4; depth++) {
            wgmma<FORMAT, false>(sums, operands[depth], input + 2 * depth, true);
        }
        wgmma_commit();
        return empty;
    }

    // No product outlives its turn of the loop. If one did, the assembler would set its operands'
    // registers aside for the whole kernel, once for each kind of code.
    template <Format FORMAT, typename Kind, int ROWS>
    __device__ static void multiply_panels(const GemmJob &, const Packing packing, int steps,
                                           Stages<true, ROWS> &stages, Sums<ROWS> &sums) {
        constexpr bool HAS_ONE_RING = Stages<true, ROWS>::HAS_ONE_RING;
        uint32_t operands[2][4][4];
        Dequantizer<FORMAT, Kind, WARP> dequantizer(packing, stages.codebook(), tile_thread());
        auto begin_panel = [&] {
            stages.weights.await_full();
            dequantizer.begin(__cvta_shared_to_generic(stages.weight_address()));
            dequantizer.dequantize(0, operands[0]);
        };
        begin_panel();
#pragma unroll 1
        do {
            Mbarrier first_input = start_wgmma<FORMAT>(0, operands[0], stages, sums);
            dequantizer.dequantize(1, operands[1]);
            Mbarrier second_input = start_wgmma<FORMAT>(1, operands[1], stages, sums);
            Mbarrier panel = stages.weights.empty();
            stages.weights.advance();
            wgmma_wait<1>();
            if constexpr (!HAS_ONE_RING) {
                panel.arrive_for_warp();
                stages.release_input(first_input);
            }
            if (--steps > 0) {
                begin_panel();
            }
            wgmma_wait<0>();
            pin(sums);
            HAS_ONE_RING ? panel.arrive_for_warp() : stages.release_input(second_input);
        } while (steps > 0);
    }

    // For the fewest rows, a warp's own products take less of its time than a warpgroup's.
    template <Format FORMAT, typename Kind>
    __device__ static void multiply_panels(const GemmJob &job, const Packing packing, int steps,
                                           Stages<true, FEW_ROWS> &stages, Sums<FEW_ROWS> &sums) {
        Dequantizer<FORMAT, Kind, WARP> dequantizer(packing, stages.codebook(), tile_thread());
        with_product(job.has_one_row, dequantizer, sums, [&](auto &product) {
#pragma unroll 1
            do {
                stages.weights.await_full();
                product.add(__cvta_shared_to_generic(stages.weight_address()),
                            FewRows{stages.input_address()}, sums);
                stages.weights.empty().arrive_for_warp();
                stages.weights.advance();
            } while (--steps > 0);
        });
    }

    template <Format FORMAT, int ROWS>
    __device__ __forceinline__ static void accumulate(const GemmJob &job, const GemmTile &tile, int,
                                                      Stages<true, ROWS> &stages,
                                                      Sums<ROWS> &sums) {
        const Packing &packing = job.segment(tile).packing;
        with_code_kind<IS_LONE>(
            packing, [&](auto kind) __attribute__((always_inline)) {
                multiply_panels<FORMAT, decltype(kind)>(
                    job, packing, tile.end_step - tile.first_step, stages, sums);
            });
    }
};

template <bool IS_LONE>
HopperKernel choose_quantized_kernel(const Gemm *gemm, Format format, int rows) {
    if (gemm->tiles != nullptr) {
        return choose_among<PackedWeights<true, IS_LONE>,
                            TILE_FEWEST_PACKED_ROWS FOR_EACH_GROUPED_TILE_ROWS(AND_ROWS)>(format,
                                                                                          rows);
    }
    return choose_among<PackedWeights<false, IS_LONE> FOR_EACH_PACKED_TILE_ROWS(AND_ROWS)>(format,
                                                                                           rows);
}
