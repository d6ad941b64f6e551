// A context shift: copies blocks of KV, and applies RoPE to their keys for the distance that they
// move back.
//
// Shapes: a block [keys, values][kv head][token][head_size] for each move and layer
// Source: RoFormer (Su et al., 2021, arXiv:2104.09864).
#include "kernels/cuda/attention/paged_kv.cuh"

namespace {

constexpr int THREADS = 256;

// The moves travel as the kernel's arguments, which needs no buffer.
struct MoveArguments {
    KvLayer kv; // The first.
    size_t layer_bytes;
    const float *frequencies;
    int pairs;
    int latent_size;
    BlockMove moves[256];
};

__global__ void __launch_bounds__(THREADS) move_blocks(const __grid_constant__ MoveArguments job) {
    __shared__ CosSin cos_sin;
    const KvLayer &kv = job.kv;
    BlockMove move = job.moves[blockIdx.x];
    cos_sin.fill(job.frequencies, job.pairs, -move.distance, 1);
    pdl_wait();
    char *layer = kv.base + blockIdx.y * job.layer_bytes;
    int half = (kv.head_size << kv.halving) / 2;
    int keys = kv.heads >> kv.halving << kv.block_shift; // The values come after them.
    for (int index = 4 * threadIdx.x; index < kv.parts * keys * half; index += 4 * THREADS) {
        int row = index / half;
        int head = row >> kv.block_shift << kv.halving;
        size_t from = kv.index(move.from, KEYS, head, row);
        size_t to = kv.index(move.to, KEYS, head, row);
        PairedColumns columns(index % half, half, job.pairs);
        float4 low = load_kv(kv.format, layer, from + kv.offset(columns.low));
        float4 high = load_kv(kv.format, layer, from + kv.offset(columns.high));
        if (columns.turn && row < keys) {
            cos_sin.apply(index % half, low, high);
        }
        store_kv(kv.format, layer, to + kv.offset(columns.low), low);
        store_kv(kv.format, layer, to + kv.offset(columns.high), high);
    }
}

__global__ void __launch_bounds__(THREADS) move_latents(const __grid_constant__ MoveArguments job) {
    const KvLayer &kv = job.kv;
    BlockMove move = job.moves[blockIdx.x];
    SharedKeyRope rope = {job.frequencies, 1};
    pdl_wait();
    char *layer = kv.base + blockIdx.y * job.layer_bytes;
    for (int index = 4 * threadIdx.x; index < kv.head_size << kv.block_shift;
         index += 4 * THREADS) {
        float4 four = load_kv(kv.format, layer, kv.index(move.from, KEYS, 0, 0) + index);
        four = rope.turn(four, index % kv.head_size - job.latent_size, -move.distance);
        store_kv(kv.format, layer, kv.index(move.to, KEYS, 0, 0) + index, four);
    }
}

} // namespace

void launch_move_blocks(Gpu *gpu, const AttentionSpec *spec, int32_t rows, const BlockMove *moves,
                        int32_t count) {
    MoveArguments job = {
        KvLayer(gpu, *spec),       KvLayer::row_bytes(gpu), floats_of(spec->rope.frequencies),
        turning_pairs(spec->rope), spec->latent_size,       {}};
    constexpr int AT_ONCE = sizeof job.moves / sizeof *job.moves;
    for (int first = 0; first < count && rows > 0; first += AT_ONCE) {
        int taken = MIN(count - first, AT_ONCE);
        memcpy(job.moves, moves + first, taken * sizeof *moves);
        launch(gpu, spec->latent_size > 0 ? move_latents : move_blocks,
               {dim3(taken, rows), THREADS}, job);
    }
}
