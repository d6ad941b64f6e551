// A text encoder's attention by warp-wide MMA, and the RoPE that may come before it.
//
// Shapes: [rows][queries, keys, values][heads][head_size] -> [rows][heads][head_size]
// Source: FlashAttention-2 (Dao, 2023, arXiv:2307.08691), RoFormer (Su et al., 2021,
// arXiv:2104.09864).
#include "kernels/cuda/attention/encoder_attention.cuh"
#include "kernels/cuda/attention/paged_kv.cuh"

namespace {

constexpr int ROPE_THREADS = 128;

struct WarpProducts {
    __device__ static void publish() {
    }

    template <Format FORMAT, int HEAD, typename Tile>
    __device__ static void score(Tile queries, Tile keys, float (&scores)[32], bool adds) {
#pragma unroll
        for (int i = 0; i < 32; i++) {
            scores[i] = adds ? scores[i] : 0;
        }
        int row = threadIdx.x / WARP % 4 * 16 + threadIdx.x % 16;
#pragma unroll
        for (int column = 0; column < HEAD; column += 16) {
            uint4 own = ldmatrix<false>(queries.address(row, column / 8 + threadIdx.x % WARP / 16));
#pragma unroll
            for (int key = 0; key < ENCODER_KEYS; key += 16) {
                warp_mma<FORMAT, false>(scores + key / 2, {own.x, own.y, own.z, own.w}, keys, key,
                                        column);
            }
        }
    }

    template <Format FORMAT, int COUNT, typename Tile>
    __device__ static void gather(uint32_t (&weights)[4][4], Tile values, float (&outputs)[COUNT]) {
#pragma unroll
        for (int key = 0; key < ENCODER_KEYS; key += 16) {
#pragma unroll
            for (int i = 0; i < COUNT; i += 8) {
                warp_mma<FORMAT, true>(outputs + i, weights[key / 16], values, key, 2 * i);
            }
        }
    }
};

struct TurnArguments {
    const GpuRow *rows;
    const float *frequencies;
    void *product;
    Format format;
    int heads;
    int head_size;
    int pairs;
    float scale;
};

// A row to a block.
__global__ void turn_queries_and_keys(TurnArguments job) {
    __shared__ CosSin cos_sin;
    pdl_launch_dependents();
    cos_sin.fill(job.frequencies, job.pairs, job.rows[blockIdx.x].place.time, job.scale);
    pdl_wait();
    int fours = job.pairs / 4;
    for (int i = threadIdx.x; i < 2 * job.heads * fours; i += ROPE_THREADS) {
        int column = 4 * (i % fours);
        size_t index = (size_t(blockIdx.x) * 3 * job.heads + i / fours) * job.head_size + column;
        float4 low = load_four(job.format, job.product, index);
        float4 high = load_four(job.format, job.product, index + job.pairs);
        cos_sin.apply(column, low, high);
        store_four(job.format, job.product, index, low);
        store_four(job.format, job.product, index + job.pairs, high);
    }
}

} // namespace

void launch_encoder_rope(Gpu *gpu, const EncoderAttention *attention) {
    const RotaryEmbedding &rope = attention->rope;
    launch(gpu, turn_queries_and_keys, {dim3(gpu->step.row_count), ROPE_THREADS},
           {gpu->step.rows, floats_of(rope.frequencies), gpu->products, gpu->base.activation_format,
            attention->heads, attention->head_size, rope.pairs, rope.scale});
}

void launch_encoder_attention(Gpu *gpu, const EncoderAttention *attention, void *output) {
    auto launch_as = attention->head_size <= 32   ? launch_encoder_attention_as<WarpProducts, 32>
                     : attention->head_size <= 64 ? launch_encoder_attention_as<WarpProducts, 64>
                                                  : launch_encoder_attention_as<WarpProducts, 128>;
    launch_as(gpu, attention, output);
}
