// LoRA's second product, B * (A * input), added to a GEMM's output. For gates and ups it also
// applies the GLU, which the GEMM then cannot.
//
// A warp takes up to 16 rows of a tile and a run of outputs. In each turn it has two strips of 32,
// its sides: neighbours in one part, or gates and their ups. Output 4 * n + j of a strip is column
// n of its MMA j. So a lane reads four neighbouring weights of each of four ranks, and ends up with
// eight neighbouring sums of a row. The first weights are on their way while the shrink still runs.
//
// Shapes: [splits][rows][rank] float32 x B [rank][outputs] -> added to [rows][outputs]
// Source: the segmented product of Punica (Chen et al., 2023, arXiv:2310.18547).
#include "kernels/cuda/lora/tile.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int PREFILL_GROUPS = 2;
constexpr int STAGES = 3;
constexpr int STRIP = 32;
constexpr int MOST_TURNS = 16;

// The most whose registers are enough.
__host__ __device__ constexpr int resident_blocks(int groups, GemmKind kind) {
    return 6 - groups - (kind == GEMM_GLU);
}

__host__ __device__ constexpr int turn_outputs(GemmKind kind) {
    return kind == GEMM_GLU ? STRIP : 2 * STRIP;
}

struct ExpandArguments {
    LoraPass pass;
    void *product;
    uint4 *gated;
    GluCurve glu;
    bool is_swiglu;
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

// One part of the tile's adapter.
struct AdaptedPart {
    const uint16_t *weights; // Some address, if it has no ranks.
    int first_rank = 0;
    int ranks = 0;

    __device__ AdaptedPart(const BlockTile &tile, int part)
        : weights(reinterpret_cast<const uint16_t *>(tile.pass.pool)) {
        if (tile.adapter != nullptr) {
            const LoraPart &own = tile.entry().parts[part];
            first_rank = __ldg(&own.first_rank);
            ranks = __ldg(&own.rank);
            weights = reinterpret_cast<const uint16_t *>(tile.adapter + __ldg(&own.b));
        }
    }

    // The lane's four of the 16 ranks from `first`, of a row, summed over the splits.
    __device__ float4 load_shrunk(const BlockTile &tile, int first, int row) const {
        const LoraPass &pass = tile.pass;
        int rank = first + 4 * quad_lane();
        unsigned row_fours = pass.stacked_rank / 4u;
        auto four = reinterpret_cast<const float4 *>(pass.shrunk) +
                    (row * row_fours + (first_rank + rank) / 4u);
        int splits = row >= 0 && rank < ranks ? pass.splits : 0;
        float4 sum = {};
#pragma unroll
        for (int split = 0; split < LORA_MOST_SPLITS; split++) {
            float4 own = split < splits ? four[split * tile.split_rows() * row_fours] : float4{};
            sum = split == 0 ? own : sum + own;
        }
        return sum;
    }
};

struct StripSums {
    float sums[4][4] = {}; // [MMA]

    template <Format FORMAT>
    __device__ void add(const uint32_t (&shrunk)[4], const uint2 (&weights)[4]) {
#pragma unroll
        for (int j = 0; j < 4; j++) {
            auto pair = [&](uint2 one, uint2 next) {
                return __byte_perm(j < 2 ? one.x : one.y, j < 2 ? next.x : next.y,
                                   j % 2 == 0 ? 0x5410 : 0x7632);
            };
            mma_m16n8k16<FORMAT>(sums[j], shrunk, pair(weights[0], weights[1]),
                                 pair(weights[2], weights[3]));
        }
    }

    __device__ Eight of_group(int group) const {
        auto four = [&](int i) { return float4{sums[0][i], sums[1][i], sums[2][i], sums[3][i]}; };
        return {four(2 * group), four(2 * group + 1)};
    }
};

// In a third of a GluCurve's instructions.
__device__ float4 swiglu_four(float4 gates, float4 ups) {
    return {swiglu(gates.x, ups.x), swiglu(gates.y, ups.y), swiglu(gates.z, ups.z),
            swiglu(gates.w, ups.w)};
}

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

// An item of the pipeline is 16 ranks of one turn.
struct ExpandItem {
    int output; // The turn's first, in its part.
    int rank;
};

// The two sides are the halves of each line of a stage. Only a turn's last item has the product.
template <Format FORMAT, int GROUPS, GemmKind KIND>
struct ExpandingWarp {
    using Stage = WarpStage<WARPS, GROUPS>;
    static constexpr bool IS_GATED = KIND == GEMM_GLU;
    static constexpr int FETCHES = GROUPS * GROUP_ROWS / FETCHED_LINES;
    const ExpandArguments &job;
    const BlockTile &tile;
    AdaptedPart sides[2];
    int outputs; // Of the part.
    int place;   // Of the part.
    ExpandItem next_weights;
    ExpandItem next_rows;
    ExpandItem next_sums;
    int rows[GROUPS];
    int fetched_rows[FETCHES];
    uint32_t shrunk[2][4];
    StripSums sums[2];

    __device__ int ranks() const {
        return max(sides[0].ranks, sides[1].ranks);
    }

    // Returns whether that ended a turn.
    __device__ bool advance(ExpandItem &item) const {
        bool ends = item.rank + BLOCK_RANKS >= ranks();
        item = {item.output + (ends ? turn_outputs(KIND) : 0), ends ? 0 : item.rank + BLOCK_RANKS};
        return ends;
    }

    // The first of the eight outputs in that chunk of a turn's line.
    __device__ static int output_of(int turn, unsigned chunk) {
        return turn + 8 * (IS_GATED ? chunk % 4 : chunk);
    }

    // Where they lie in a row of the product.
    __device__ unsigned column_of(int turn, unsigned chunk) const {
        return (IS_GATED && chunk >= 4 ? job.places[1] : place) +
               output_of(turn, chunk) * job.spread;
    }

    __device__ uint4 *product(int row, unsigned column) const {
        return static_cast<uint4 *>(job.product) + (row * (job.width / 8u) + column / 8);
    }

    // Swizzled, so that half a warp, which reads 32 bytes of four lines, uses every bank once.
    __device__ static char *weights_at(int stage, int four, int line, int chunk) {
        return Stage(stage).start + (4 * four + line) * LINE_BYTES + (chunk ^ 2 * four) * 16;
    }

    __device__ void fetch_weights(int stage) {
        bool is_up = IS_GATED && fetched_chunk() >= 4;
        unsigned stride = ROUND_UP(unsigned(outputs), BACKEND_WIDTH_UNIT);
        int output = output_of(next_weights.output, fetched_chunk());
        int own_ranks = output >= outputs ? 0 : is_up ? sides[1].ranks : sides[0].ranks;
#pragma unroll
        for (int four = 0; four < BLOCK_RANKS / FETCHED_LINES; four++) {
            int rank = next_weights.rank + 4 * four + fetched_line();
            bool is_live = rank < own_ranks;
            cp_async(shared_address(weights_at(stage, four, fetched_line(), fetched_chunk())),
                     (is_up ? sides[1].weights : sides[0].weights) +
                         (is_live ? rank * stride + output : 0),
                     is_live);
        }
        advance(next_weights);
    }

    __device__ void fetch_rows(int stage) {
        int turn = next_rows.output;
        bool is_wanted = advance(next_rows) && KIND != GEMM_LOGITS;
#pragma unroll
        for (int i = 0; is_wanted && i < FETCHES; i++) {
            bool is_live = fetched_rows[i] >= 0 && output_of(turn, fetched_chunk()) < outputs;
            uint4 *target =
                Stage(stage).row_chunk(i * FETCHED_LINES + fetched_line(), fetched_chunk());
            cp_async(shared_address(target),
                     is_live ? product(fetched_rows[i], column_of(turn, fetched_chunk()))
                             : job.product,
                     is_live);
        }
    }

    // With no more than 16 ranks, the first item's serve all.
    __device__ void prepare(int item) {
        if (item > 0 && ranks() <= BLOCK_RANKS) {
            return;
        }
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++) {
            int group = i / 2;
            int side = i % 2;
            uint2 pairs =
                side == 1 && !IS_GATED
                    ? uint2{shrunk[0][group], shrunk[0][2 + group]}
                    : pack_four(FORMAT, sides[side].load_shrunk(tile, next_sums.rank, rows[group]));
            shrunk[side][group] = pairs.x;
            shrunk[side][2 + group] = pairs.y;
        }
    }

    // The product's first split and the adapter's sums, for the lane's eight outputs.
    __device__ Eight total(int stage, int group, int side) const {
        uint4 own =
            *Stage(stage).row_chunk(group * GROUP_ROWS + quad_index(), 4 * side + quad_lane());
        return Eight::unpack(FORMAT, own) + sums[side].of_group(group);
    }

    __device__ void store_gated(int turn, int stage, int group) const {
        Eight gates = total(stage, group, 0);
        Eight ups = total(stage, group, 1);
#pragma unroll 1
        for (int split = 1; split < job.product_splits; split++) {
            int row = split * tile.split_rows() + rows[group];
            gates = gates + Eight::unpack(FORMAT, *product(row, column_of(turn, quad_lane())));
            ups = ups + Eight::unpack(FORMAT, *product(row, column_of(turn, 4 + quad_lane())));
        }
        Eight gated =
            job.is_swiglu
                ? Eight{swiglu_four(gates.low, ups.low), swiglu_four(gates.high, ups.high)}
                : Eight{job.glu(gates.low, ups.low), job.glu(gates.high, ups.high)};
        job.gated[rows[group] * (outputs / 8u) + output_of(turn, quad_lane()) / 8u] =
            gated.pack(FORMAT);
    }

    __device__ void store(int turn, int stage, int group, int side) const {
        int chunk = 4 * side + quad_lane();
        int left = outputs - output_of(turn, chunk);
        if (rows[group] < 0 || left <= 0) {
            return;
        }
        if constexpr (IS_GATED) {
            store_gated(turn, stage, group);
        } else if constexpr (KIND == GEMM_LOGITS) {
            size_t index = size_t(rows[group]) * job.width + column_of(turn, chunk);
            add_floats(sums[side].of_group(group) * job.scale, left,
                       static_cast<float *>(job.product) + index);
        } else {
            *product(rows[group], column_of(turn, chunk)) = total(stage, group, side).pack(FORMAT);
        }
    }

    __device__ void consume(int stage) {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            uint2 weights[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                char *chunk = weights_at(stage, quad_lane(), i, 4 * side + quad_index() / 2);
                weights[i] = reinterpret_cast<uint2 *>(chunk)[quad_index() % 2];
            }
            sums[side].template add<FORMAT>(shrunk[side], weights);
        }
        int turn = next_sums.output;
        if (advance(next_sums)) {
#pragma unroll
            for (int i = 0; i < 2 * GROUPS; i += IS_GATED ? 2 : 1) {
                store(turn, stage, i / 2, i % 2);
            }
            sums[0] = sums[1] = {};
        }
    }
};

template <Format FORMAT, int GROUPS, GemmKind KIND>
__global__ void __launch_bounds__(WARPS *WARP, resident_blocks(GROUPS, KIND))
    lora_expand(const __grid_constant__ ExpandArguments job) {
    constexpr bool IS_GATED = KIND == GEMM_GLU;
    pdl_launch_dependents();
    BlockTile tile(job.pass);
    int warp = blockIdx.x * WARPS + threadIdx.x / WARP;
    int part = IS_GATED ? 0 : (warp >= job.first_warps[1]) + (warp >= job.first_warps[2]);
    ExpandItem first = {(warp - job.first_warps[part]) * job.run, 0};
    int first_row = tile.share * GROUPS * GROUP_ROWS;
    bool has_rows = tile.has_rows(first_row, GROUPS * GROUP_ROWS);
    ExpandingWarp<FORMAT, GROUPS, KIND> own = {job,
                                               tile,
                                               {{tile, part}, {tile, IS_GATED ? 1 : part}},
                                               job.outputs[part],
                                               job.places[part],
                                               first,
                                               first,
                                               first,
                                               {},
                                               {},
                                               {},
                                               {}};
#pragma unroll
    for (int i = 0; i < own.FETCHES; i++) {
        own.fetched_rows[i] = tile.row(first_row + i * FETCHED_LINES + fetched_line());
        own.rows[i / 2] = tile.row(first_row + i / 2 * GROUP_ROWS + quad_index());
    }
    int turns = DIVIDE_UP(min(job.run, own.outputs - first.output), turn_outputs(KIND));
    if (!has_rows || turns <= 0 || (!IS_GATED && own.ranks() == 0)) {
        leave_idle();
        return;
    }
    run_pipeline<STAGES>(turns * max(DIVIDE_UP(own.ranks(), BLOCK_RANKS), 1), own);
}

template <Format FORMAT, int GROUPS>
auto choose_kernel(GemmKind kind) {
    return kind == GEMM_GLU      ? lora_expand<FORMAT, GROUPS, GEMM_GLU>
           : kind == GEMM_LOGITS ? lora_expand<FORMAT, GROUPS, GEMM_LOGITS>
                                 : lora_expand<FORMAT, GROUPS, GEMM_PLAIN>;
}

// Gives each warp the fewest turns with which all are on the card at once.
template <int GROUPS>
void launch_expand(Gpu *gpu, ExpandArguments job, GemmKind kind) {
    const LoraPass &pass = job.pass;
    int shares = pass.members * pass.height / (GROUPS * GROUP_ROWS);
    int64_t all_turns = int64_t(DIVIDE_UP(job.width, 2 * STRIP)) * shares * pass.tile_count;
    int resident = gpu->device->multiprocessors * resident_blocks(GROUPS, kind) * WARPS;
    int turns = MIN(DIVIDE_UP(all_turns, resident), MOST_TURNS);
    job.run = turns * turn_outputs(kind);
    for (int i = 0; i < MATRIX_MAX_PARTS; i++) {
        job.first_warps[i + 1] = job.first_warps[i] + DIVIDE_UP(job.outputs[i], job.run);
    }
    int warps = job.first_warps[kind == GEMM_GLU ? 1 : MATRIX_MAX_PARTS];
    int items = turns * DIVIDE_UP(pass.stacked_rank / MATRIX_MAX_PARTS, BLOCK_RANKS);
    int bytes = MIN(items, STAGES) * WARPS * WarpStage<WARPS, GROUPS>::BYTES;
    launch(gpu,
           gpu->base.activation_format == FORMAT_BF16 ? choose_kernel<FORMAT_BF16, GROUPS>(kind)
                                                      : choose_kernel<FORMAT_F16, GROUPS>(kind),
           {dim3(DIVIDE_UP(warps, WARPS), shares, pass.tile_count), WARPS * WARP, bytes}, job);
}

} // namespace

void launch_lora_expand(Gpu *gpu, const LoraPass *pass, const LoraProduct *product) {
    const Gemm &gemm = product->gemm;
    bool is_interleaved = gemm.matrix->is_interleaved;
    ExpandArguments job = {*pass,
                           gemm.output,
                           static_cast<uint4 *>(product->gated),
                           GluCurve(gemm.glu),
                           gemm.glu == GLU_SWIGLU,
                           gemm.scale,
                           product->product_splits,
                           product->matrix->outputs,
                           is_interleaved ? 2 : 1,
                           {},
                           {},
                           0,
                           {}};
    for (int i = 0, place = 0; i < MATRIX_MAX_PARTS; place += job.outputs[i++]) {
        job.outputs[i] = product->matrix->part_outputs[i];
        job.places[i] = is_interleaved ? i * GATE_INTERLEAVE : place;
    }
    (pass->height == LORA_DECODE_ROWS
         ? launch_expand<DECODE_GROUPS>
         : launch_expand<PREFILL_GROUPS>)(gpu, job,
                                          product->gated != nullptr ? GEMM_GLU : gemm.kind);
}
