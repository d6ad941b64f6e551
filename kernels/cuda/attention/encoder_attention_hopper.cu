// A text encoder's attention by WGMMA, which reads keys and values where they lie in shared memory.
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

    template <Format FORMAT>
    __device__ __forceinline__ static void score(uint32_t (&queries)[4][4], Tile keys,
                                                 float (&scores)[32]) {
        uint64_t operand = wgmma_descriptor(keys.start);
        wgmma_fence();
#pragma unroll
        for (int depth = 0; depth < 4; depth++) {
            wgmma<FORMAT, false>(scores, queries[depth], operand + 2 * depth, depth > 0);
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
