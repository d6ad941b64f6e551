// LoRA's second product, B * (A * input), added to a GEMM's output. For gates and ups it also
// applies the GLU, which the GEMM then cannot.
//
// A warp takes 16 rows of a tile and a run of outputs. In each turn it has two strips of 32:
// neighbours in one part, or gates and their ups. Output 4 * n + j of a strip is column n of its
// MMA j. So a lane loads four neighbouring weights of each of four ranks, and ends up with eight
// neighbouring sums of a row. The weights travel to the L2 cache while the shrink still runs.
//
// Shapes: [splits][rows][rank] float32 x B [rank][outputs] -> added to [rows][outputs]
// Source: the segmented product of Punica (Chen et al., 2023, arXiv:2310.18547).
#include "kernels/cuda/lora/tile.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int RESIDENT_BLOCKS = 4;
constexpr int GROUPS = 2;
constexpr int STRIP = 32;
constexpr int LINE = 64; // Weights in a line of the cache.
constexpr int MOST_TURNS = 8;

__host__ __device__ constexpr int turn_outputs(GemmKind kind) {
    return kind == GEMM_GLU ? STRIP : 2 * STRIP;
}

struct ExpandArguments {
    LoraPass pass;
    void *product;
    void *gated;
    GluCurve glu;
    float scale; // Of a float32 product.
    int product_splits;
    int width; // Of the product.
    // Output i of a part, a multiple of 8, lies at its place + i * spread.
    int spread;
    int places[MATRIX_MAX_PARTS];
    int outputs[MATRIX_MAX_PARTS];
    int run; // Outputs of a part that a warp takes.
    int first_warps[MATRIX_MAX_PARTS + 1];
};

// A lane's share of 16 shrunk ranks of the warp's rows.
struct Shrunk {
    uint32_t pairs[4];
};

// One part of the tile's adapter.
struct AdaptedPart {
    const uint16_t *weights = nullptr;
    int stride;
    int first_rank = 0;
    int ranks = 0;

    __device__ AdaptedPart(const ExpandArguments &job, const ThreadTile<GROUPS> &tile, int part)
        : stride(ROUND_UP(job.outputs[part], BACKEND_WIDTH_UNIT)) {
        if (tile.adapter != nullptr) {
            const LoraPart &own = tile.entry(job.pass).parts[part];
            first_rank = __ldg(&own.first_rank);
            ranks = __ldg(&own.rank);
            weights = reinterpret_cast<const uint16_t *>(tile.adapter + __ldg(&own.b));
        }
    }

    __device__ void prefetch(int first, int end) const {
#pragma unroll 1
        for (int rank = threadIdx.x % WARP / 2; rank < ranks; rank += WARP / 2) {
#pragma unroll 1
            for (int i = first + threadIdx.x % 2 * LINE; i < end; i += 2 * LINE) {
                asm volatile("prefetch.global.L2 [%0];" ::"l"(weights + rank * stride + i));
            }
        }
    }

    // Four outputs of each of the lane's four ranks.
    __device__ void load_weights(int first, int strip, uint2 (&loaded)[4]) const {
        int rank = first + 4 * quad_lane();
        int output = strip + 4 * quad_index();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            loaded[i] = uint2{};
            if (rank < ranks && output < stride) {
                loaded[i] = __ldg(
                    reinterpret_cast<const uint2 *>(weights + ((rank + i) * stride + output)));
            }
        }
    }

    // The same four ranks of its rows, summed over the splits.
    template <Format FORMAT>
    __device__ Shrunk load_shrunk(const LoraPass &pass, int first,
                                  const int (&rows)[GROUPS]) const {
        int rank = first + 4 * quad_lane();
        uint2 packed[GROUPS];
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            size_t index = size_t(rows[group]) * pass.stacked_rank + first_rank + rank;
            float4 sum = {};
#pragma unroll
            for (int split = 0; split < LORA_MOST_SPLITS; split++) {
                float4 four = {};
                if (rows[group] >= 0 && rank < ranks && split < pass.splits) {
                    four = *reinterpret_cast<const float4 *>(
                        pass.shrunk + split * split_rows(pass) * pass.stacked_rank + index);
                }
                sum = split == 0 ? four : sum + four;
            }
            packed[group] = pack_four(FORMAT, sum);
        }
        return {packed[0].x, packed[1].x, packed[0].y, packed[1].y};
    }
};

struct StripSums {
    float sums[4][4] = {}; // [MMA]

    template <Format FORMAT>
    __device__ void add(const Shrunk &shrunk, const uint2 (&weights)[4]) {
#pragma unroll
        for (int j = 0; j < 4; j++) {
            auto pair = [&](uint2 one, uint2 next) {
                return __byte_perm(j < 2 ? one.x : one.y, j < 2 ? next.x : next.y,
                                   j % 2 == 0 ? 0x5410 : 0x7632);
            };
            mma_m16n8k16<FORMAT>(sums[j], shrunk.pairs, pair(weights[0], weights[1]),
                                 pair(weights[2], weights[3]));
        }
    }

    __device__ Eight of_group(int group) const {
        auto four = [&](int i) { return float4{sums[0][i], sums[1][i], sums[2][i], sums[3][i]}; };
        return {four(2 * group), four(2 * group + 1)};
    }
};

// Adds the first `count` of them.
__device__ void add_floats(Eight eight, int count, float *target) {
    float values[] = {eight.low.x,  eight.low.y,  eight.low.z,  eight.low.w,
                      eight.high.x, eight.high.y, eight.high.z, eight.high.w};
#pragma unroll
    for (int i = 0; i < 8; i++) {
        values[i] += i < count ? target[i] : 0;
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
        if (i < count) {
            target[i] = values[i];
        }
    }
}

// What a warp keeps from turn to turn. A turn's two strips are its sides.
template <Format FORMAT, GemmKind KIND>
struct ExpandingWarp {
    static constexpr bool IS_GATED = KIND == GEMM_GLU;
    const ExpandArguments &job;
    const int (&rows)[GROUPS];
    int part;
    AdaptedPart sides[2];
    Shrunk first_ranks[2];

    __device__ void load_shrunk(int rank, Shrunk (&shrunk)[2]) const {
        shrunk[0] = sides[0].template load_shrunk<FORMAT>(job.pass, rank, rows);
        shrunk[1] =
            IS_GATED ? sides[1].template load_shrunk<FORMAT>(job.pass, rank, rows) : shrunk[0];
    }

    __device__ static int strip(int first, int side) {
        return first + (IS_GATED ? 0 : side * STRIP);
    }

    // Of the lane's eight outputs.
    __device__ int outputs_left(int first, int group, int side) const {
        return rows[group] >= 0 ? job.outputs[part] - strip(first, side) - 8 * quad_lane() : 0;
    }

    // Of the same, in the product.
    __device__ size_t index(int first, int group, int side) const {
        int column = job.places[IS_GATED ? side : part] +
                     (strip(first, side) + 8 * quad_lane()) * job.spread;
        return size_t(rows[group]) * job.width + column;
    }

    __device__ uint4 *product(int first, int group, int side) const {
        return reinterpret_cast<uint4 *>(static_cast<uint16_t *>(job.product) +
                                         index(first, group, side));
    }

    __device__ void multiply(int first, StripSums (&sums)[2]) const {
        Shrunk shrunk[] = {first_ranks[0], first_ranks[1]};
#pragma unroll 1
        for (int rank = 0;; load_shrunk(rank, shrunk)) {
            uint2 weights[2][4];
            sides[0].load_weights(rank, strip(first, 0), weights[0]);
            sides[1].load_weights(rank, strip(first, 1), weights[1]);
            sums[0].add<FORMAT>(shrunk[0], weights[0]);
            sums[1].add<FORMAT>(shrunk[1], weights[1]);
            rank += BLOCK_RANKS;
            if (rank >= max(sides[0].ranks, sides[1].ranks)) {
                break;
            }
        }
    }

    __device__ void store_gated(int first, int group, Eight gates, Eight ups) const {
#pragma unroll 1
        for (int split = 1; split < job.product_splits; split++) {
            size_t skipped = split * split_rows(job.pass) * job.width / 8;
            gates = gates + Eight::unpack(FORMAT, product(first, group, 0)[skipped]);
            ups = ups + Eight::unpack(FORMAT, product(first, group, 1)[skipped]);
        }
        size_t own = size_t(rows[group]) * job.outputs[0] + first + 8 * quad_lane();
        static_cast<uint4 *>(job.gated)[own / 8] =
            Eight{job.glu(gates.low, ups.low), job.glu(gates.high, ups.high)}.pack(FORMAT);
    }

    __device__ void take_turn(int first) const {
        uint4 products[GROUPS][2] = {};
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++) {
            if (KIND != GEMM_LOGITS && outputs_left(first, i / 2, i % 2) > 0) {
                products[i / 2][i % 2] = __ldcg(product(first, i / 2, i % 2));
            }
        }
        StripSums sums[2];
        multiply(first, sums);
        auto total = [&](int group, int side) {
            return Eight::unpack(FORMAT, products[group][side]) + sums[side].of_group(group);
        };
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i += IS_GATED ? 2 : 1) {
            int group = i / 2;
            int side = i % 2;
            int left = outputs_left(first, group, side);
            if (left > 0 && IS_GATED) {
                store_gated(first, group, total(group, 0), total(group, 1));
            } else if (left > 0 && KIND == GEMM_LOGITS) {
                add_floats(sums[side].of_group(group) * job.scale, left,
                           static_cast<float *>(job.product) + index(first, group, side));
            } else if (left > 0) {
                *product(first, group, side) = total(group, side).pack(FORMAT);
            }
        }
    }
};

template <Format FORMAT, GemmKind KIND>
__global__ void __launch_bounds__(WARPS *WARP, RESIDENT_BLOCKS)
    lora_expand(const __grid_constant__ ExpandArguments job) {
    constexpr bool IS_GATED = KIND == GEMM_GLU;
    pdl_launch_dependents();
    int warp = blockIdx.x * WARPS + threadIdx.x / WARP;
    int part = IS_GATED ? 0 : (warp >= job.first_warps[1]) + (warp >= job.first_warps[2]);
    int first = (warp - job.first_warps[part]) * job.run;
    int end = min(first + job.run, job.outputs[part]);
    ThreadTile<GROUPS> tile(job.pass, block_share(job.pass) * GROUPS);
    ExpandingWarp<FORMAT, KIND> own = {
        job, tile.rows, part, {{job, tile, part}, {job, tile, IS_GATED ? 1 : part}}, {}};
    if (first >= end || (IS_GATED ? tile.is_empty : own.sides[0].ranks == 0)) {
        leave_idle();
        return;
    }
    own.sides[0].prefetch(first, end);
    if (IS_GATED) {
        own.sides[1].prefetch(first, end);
    }
    pdl_wait();
    own.load_shrunk(0, own.first_ranks);
#pragma unroll 1
    for (; first < end; first += turn_outputs(KIND)) {
        own.take_turn(first);
    }
}

template <Format FORMAT>
auto choose_kernel(GemmKind kind) {
    return kind == GEMM_GLU      ? lora_expand<FORMAT, GEMM_GLU>
           : kind == GEMM_LOGITS ? lora_expand<FORMAT, GEMM_LOGITS>
                                 : lora_expand<FORMAT, GEMM_PLAIN>;
}

} // namespace

void launch_lora_expand(Gpu *gpu, const LoraPass *pass, const LoraProduct *product) {
    const Gemm &gemm = product->gemm;
    const Matrix *matrix = product->matrix;
    GemmKind kind = product->gated != nullptr ? GEMM_GLU : gemm.kind;
    int shares = pass->members * DIVIDE_UP(pass->height, GROUPS * GROUP_ROWS);
    // The fewest turns with which all the warps are on the card at once.
    int64_t all_turns = int64_t(DIVIDE_UP(matrix->outputs, 2 * STRIP)) * shares * pass->tile_count;
    int turns = DIVIDE_UP(all_turns, gpu->device->multiprocessors * RESIDENT_BLOCKS * WARPS);
    ExpandArguments job = {
        *pass,
        gemm.output,
        product->gated,
        GluCurve(gemm.glu),
        gemm.scale,
        product->product_splits,
        matrix->outputs,
        gemm.matrix->is_interleaved ? 2 : 1,
        {},
        {},
        MIN(turns, MOST_TURNS) * turn_outputs(kind),
        {},
    };
    for (int i = 0, place = 0; i < MATRIX_MAX_PARTS; place += job.outputs[i++]) {
        job.outputs[i] = matrix->part_outputs[i];
        job.places[i] = gemm.matrix->is_interleaved ? i * GATE_INTERLEAVE : place;
        job.first_warps[i + 1] = job.first_warps[i] + DIVIDE_UP(job.outputs[i], job.run);
    }
    int warps = job.first_warps[kind == GEMM_GLU ? 1 : MATRIX_MAX_PARTS];
    launch(gpu,
           gpu->base.activation_format == FORMAT_BF16 ? choose_kernel<FORMAT_BF16>(kind)
                                                      : choose_kernel<FORMAT_F16>(kind),
           {dim3(DIVIDE_UP(warps, WARPS), shares, pass->tile_count), WARPS * WARP}, job);
}
