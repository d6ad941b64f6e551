// A text encoder's attention by WGMMA, which reads its operands where they lie in shared memory.
//
// Shapes: [rows][queries, keys, values][heads][64 at most] -> [rows][heads][64 at most]
// Source: FlashAttention-2 (Dao, 2023, arXiv:2307.08691).
#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/attention/encoder_attention.cuh"

namespace {

struct WarpgroupProducts {
    using Tile = EncoderTile<ENCODER_HOPPER_HEAD_SIZE>;

    __device__ static void publish() {
        fence_shared_memory();
    }

    // Were the queries in registers, CUDA 13.0 would give those to other numbers within the loop.
    template <Format FORMAT, int HEAD>
    __device__ __forceinline__ static void score(Tile queries, Tile keys, float (&scores)[32],
                                                 bool adds) {
        uint64_t left = wgmma_descriptor(queries.start);
        uint64_t right = wgmma_descriptor(keys.start);
        pin(scores);
        wgmma_fence();
#pragma unroll
        for (int depth = 0; depth < HEAD / 16; depth++) {
            wgmma<FORMAT>(scores, left + 2 * depth, right + 2 * depth, adds || depth > 0);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(scores);
    }

    template <Format FORMAT>
    __device__ __forceinline__ static void gather(uint32_t (&weights)[4][4], Tile values,
                                                  float (&outputs)[32]) {
        uint64_t operand = wgmma_descriptor(values.start, Tile::PANEL_BYTES);
        pin(weights);
        pin(outputs);
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < ENCODER_KEYS; key += 16) {
            wgmma<FORMAT, true>(outputs, weights[key / 16], operand + key * 128 / 16, true);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(outputs);
    }
};

} // namespace

void launch_encoder_attention_hopper(Gpu *gpu, const EncoderAttention *attention, void *output) {
    launch_encoder_attention_as<WarpgroupProducts, ENCODER_HOPPER_HEAD_SIZE>(gpu, attention,
                                                                             output);
}
