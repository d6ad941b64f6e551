// What comes before the grouped GEMMs of a mixture of experts (MoE): top-k routing, and the sort of
// rows by expert, which drops none. Rows take their places among an expert's in whatever order they
// come, since no product depends on a row's place.
//
// A few rows are bound by launches, so one kernel does all that and the router's product too.
//
// Shapes: logits [rows][experts], input [rows][hidden] -> [padded rows by expert][hidden]
// Source: Sparsely-gated MoE (Shazeer et al., 2017, arXiv:1701.06538).
#include <float.h>

#include "kernels/cuda/arch/mma.cuh"

namespace {

constexpr int ROUTE_WARPS = 4;
constexpr int SORT_WARPS = 8;
constexpr int FEW_ROWS = BACKEND_WIDTH_UNIT;
constexpr int BLOCK_OUTPUTS = 16; // Of the router, for a few rows.
constexpr int AT_ONCE = 8;        // Chunks of a row that a lane loads together.

struct RouteArguments {
    const int32_t *live_rows;
    float *logits;
    const float *bias;
    const float *expert_scales;
    ExpertChoice *choices;
    int32_t *loads;
    int experts;
    int outputs; // The router's, which may have one for a shared expert.
    int chosen;
    int shared; // 1 if every row takes a shared member too, whose number is `experts`.
    Scoring scoring;
    bool renormalizes;
    float epsilon;
    float scale;

    const uint4 *input;
    uint4 *sorted;
    const float *input_scales; // Null unless those two are in FP8.
    float *sorted_scales;
    GroupedTiles *tiles;
    int row_chunks;
    int tile_rows;
    int groups;
    int chosen_groups;

    // Only for a few rows.
    const uint4 *router;
    const float *router_bias;
    const uint4 *router_input;
    uint32_t *mailed; // [FEW_ROWS][outputs], as in Gpu.mailed_logits.
    Format format;
};

// Ranks as the numbers do, and always above 0.
__device__ uint32_t rank_of(float score) {
    uint32_t bits = __float_as_uint(fmaxf(score, -FLT_MAX) + 0.0f);
    return bits ^ (bits >> 31 ? 0xFFFFFFFFu : 0x80000000u);
}

// A row's logits for the experts `lane`, `lane` + 32 and so on, and for a shared expert's gate.
template <int LANE_EXPERTS>
struct LaneLogits {
    float of[LANE_EXPERTS];
    float gate;

    // Calls visit(the logit, its place) for each that the router has.
    template <typename Visit>
    __device__ void for_each(const RouteArguments &job, int row, Visit visit) {
        size_t first = size_t(row) * job.outputs;
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++) {
            if (i * WARP + threadIdx.x % WARP < job.experts) {
                visit(of[i], first + i * WARP + threadIdx.x % WARP);
            }
        }
        if (job.outputs > job.experts && threadIdx.x % WARP == job.chosen) {
            visit(gate, first + job.experts);
        }
    }

    __device__ LaneLogits() : gate(INFINITY) {
#pragma unroll
        for (float &logit : of) {
            logit = -INFINITY;
        }
    }
};

// Turns a lane's logits into scores.
template <int LANE_EXPERTS>
__device__ void find_scores(const RouteArguments &job, float (&scores)[LANE_EXPERTS]) {
    float best = -INFINITY;
#pragma unroll
    for (float score : scores) {
        best = fmaxf(best, score);
    }
    bool is_softmax = job.scoring == SCORING_SOFTMAX;
    best = is_softmax ? warp_reduce(best, Max()) : 0;
    float total = 0;
#pragma unroll
    for (float &score : scores) {
        score = is_softmax ? __expf(score - best) : sigmoid(score);
        total += score;
    }
    float factor = is_softmax ? 1 / warp_reduce(total, Add()) : 1;
#pragma unroll
    for (float &score : scores) {
        score *= factor;
    }
}

// Takes the ranks of the experts whose groups are not chosen to 0. Lane i finds what group i is
// worth.
template <int LANE_EXPERTS>
__device__ void keep_best_groups(const RouteArguments &job, const float (&scores)[LANE_EXPERTS],
                                 const float (&biases)[LANE_EXPERTS],
                                 uint32_t (&ranks)[LANE_EXPERTS]) {
    static_assert(LAYER_MAX_EXPERT_GROUPS <= WARP);
    int lane = threadIdx.x % WARP;
    unsigned size = job.experts / job.groups;
    float worth = 0;
    for (int group = 0; group < job.groups; group++) {
        float first = -FLT_MAX;
        float second = -FLT_MAX;
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++) {
            bool is_member = i * WARP + lane - group * size < size;
            float own = fmaxf(is_member ? scores[i] + biases[i] : -FLT_MAX, -FLT_MAX);
            second = fmaxf(second, fminf(first, own));
            first = fmaxf(first, own);
        }
        float best = warp_reduce(first, Max());
        bool has_best = lane == __ffs(__ballot_sync(ALL_LANES, first == best)) - 1;
        float sum = best + warp_reduce(has_best ? second : first, Max());
        worth = lane == group ? sum : worth;
    }
    int before = 0;
    for (int group = 0; group < job.groups; group++) {
        float other = __shfl_sync(ALL_LANES, worth, group);
        before += other > worth || (other == worth && group < lane);
    }
    uint32_t chosen = __ballot_sync(ALL_LANES, before < job.chosen_groups);
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) {
        ranks[i] = chosen >> min((i * WARP + lane) / size, WARP - 1u) & 1 ? ranks[i] : 0;
    }
}

template <int LANE_EXPERTS>
struct LaneBiases {
    float of[LANE_EXPERTS] = {};

    __device__ explicit LaneBiases(const RouteArguments &job) {
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS && job.bias != nullptr; i++) {
            of[i] = job.bias[min(i * WARP + threadIdx.x % WARP, job.experts - 1)];
        }
    }
};

// A warp has a row, and lane i ends with its i-th choice, which has no place yet. The next
// lane has any shared member, among whose rows each keeps its place.
template <int LANE_EXPERTS>
__device__ ExpertChoice choose(const RouteArguments &job, int row, LaneLogits<LANE_EXPERTS> logits,
                               const LaneBiases<LANE_EXPERTS> &biases) {
    int lane = threadIdx.x % WARP;
    auto &scores = logits.of;
    find_scores(job, scores);
    uint32_t ranks[LANE_EXPERTS];
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) {
        ranks[i] = i * WARP + lane < job.experts ? rank_of(scores[i] + biases.of[i]) : 0;
    }
    if (job.groups > 1) {
        keep_best_groups(job, scores, biases.of, ranks);
    }

    ExpertChoice own = {};
    for (int turn = 0; turn < job.chosen; turn++) {
        uint32_t rank = 0;
        int expert = 0;
        float score = 0;
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++) {
            if (ranks[i] > rank) {
                rank = ranks[i];
                expert = i * WARP + lane;
                score = scores[i];
            }
        }
        bool is_best = rank == __reduce_max_sync(ALL_LANES, rank);
        expert = __reduce_min_sync(ALL_LANES, is_best ? expert : INT32_MAX);
        score = __shfl_sync(ALL_LANES, score, expert % WARP);
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++) {
            ranks[i] = i * WARP + lane == expert ? 0 : ranks[i];
        }
        own = lane == turn ? ExpertChoice{expert, 0, score} : own;
    }
    float total = warp_reduce(own.weight, Add());
    own.weight *= job.renormalizes ? job.scale / (total + job.epsilon) : job.scale;
    own.weight *= job.expert_scales != nullptr ? job.expert_scales[own.expert] : 1;
    if (job.shared && lane == job.chosen) {
        own = {job.experts, row, sigmoid(logits.gate)};
    }
    return own;
}

template <int LANE_EXPERTS>
__global__ void choose_experts(const __grid_constant__ RouteArguments job) {
    pdl_launch_dependents();
    int lane = threadIdx.x % WARP;
    int row = blockIdx.x * ROUTE_WARPS + threadIdx.x / WARP;
    if (row >= *job.live_rows) {
        return;
    }
    LaneBiases<LANE_EXPERTS> biases(job);
    pdl_wait();
    LaneLogits<LANE_EXPERTS> logits;
    logits.for_each(job, row,
                    [&](float &logit, size_t place) { logit = __ldcg(job.logits + place); });
    ExpertChoice own = choose(job, row, logits, biases);
    if (lane < job.chosen) {
        own.place = atomicAdd(&job.loads[own.expert], 1);
    }
    if (lane < job.chosen + job.shared) {
        job.choices[row * (job.chosen + job.shared) + lane] = own;
    }
}

// One warp copies a row of the input to a place among the sorted rows.
__device__ void copy_row(const RouteArguments &job, int row, int place) {
    int count = job.input_scales != nullptr ? job.row_chunks / 2 : job.row_chunks;
    float scale = job.input_scales != nullptr ? job.input_scales[row] : 0;
    const uint4 *source = job.input + size_t(row) * count;
    uint4 *target = job.sorted + size_t(place) * count;
    for (int first = threadIdx.x % WARP; first < count; first += AT_ONCE * WARP) {
        uint4 chunks[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            chunks[i] = source[min(first + i * WARP, count - 1)];
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE && first + i * WARP < count; i++) {
            target[first + i * WARP] = chunks[i];
        }
    }
    if (job.input_scales != nullptr) {
        job.sorted_scales[place] = scale;
    }
}

// A warp has a choice. It finds where that expert's tiles begin, and copies the row there.
template <int LANE_EXPERTS>
__global__ void sort_rows(const __grid_constant__ RouteArguments job) {
    pdl_launch_dependents();
    int lane = threadIdx.x % WARP;
    int index = blockIdx.x * SORT_WARPS + threadIdx.x / WARP;
    int rows = *job.live_rows;
    if (index >= rows * (job.chosen + job.shared)) {
        return;
    }
    pdl_wait();
    ExpertChoice choice = job.choices[index];
    int before = 0;
    int all = 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) {
        int expert = i * WARP + lane;
        int load = expert < job.experts ? job.loads[expert] : 0;
        int tiles = (load + job.tile_rows - 1) >> (__ffs(job.tile_rows) - 1);
        before += expert < choice.expert ? tiles : 0;
        all += tiles;
    }
    int place = __reduce_add_sync(ALL_LANES, before) * job.tile_rows + choice.place;
    all = __reduce_add_sync(ALL_LANES, all);
    if (index == 0 && lane == 0) {
        job.tiles->count = all + job.shared * DIVIDE_UP(rows, job.tile_rows);
    }
    if (lane == 0) {
        job.choices[index].place = place;
        job.tiles->members[place / job.tile_rows] = choice.expert;
    }
    copy_row(job, index / (job.chosen + job.shared), place);
}

// A block has sixteen of the router's outputs, and each warp a part of their inputs, whose first
// weights arrive while the kernel before still runs. A lane's 16 bytes of weights and of input go
// to the tensor cores as they lie, which only reorders the sum.
template <Format FORMAT>
__device__ void project_logits(const RouteArguments &job, int rows) {
    constexpr int CHUNKS = 12;
    constexpr int STRIDE = 4 * FEW_ROWS; // In chunks, from one of a lane's to the next.
    __shared__ float4 parts[FEW_ROWS][WARP];
    int lane = threadIdx.x % WARP;
    int output = blockIdx.x * BLOCK_OUTPUTS + lane / 4; // And eight past it.
    float sums[4] = {};
#pragma unroll 1
    for (int start = 0; start < job.row_chunks; start += CHUNKS * STRIDE) {
        auto load = [&](const uint4 *numbers, int row, int row_count, uint4(&chunks)[CHUNKS]) {
#pragma unroll
            for (int i = 0; i < CHUNKS; i++) {
                int chunk = start + i * STRIDE + threadIdx.x / WARP * 4 + lane % 4;
                bool is_live = chunk < job.row_chunks && row < row_count;
                chunks[i] = is_live ? numbers[row * job.row_chunks + chunk] : uint4{};
            }
        };
        uint4 upper[CHUNKS], lower[CHUNKS], input[CHUNKS];
        load(job.router, output, job.outputs, upper);
        load(job.router, output + 8, job.outputs, lower);
        pdl_wait();
        load(job.router_input, lane / 4, rows, input);
#pragma unroll
        for (int i = 0; i < CHUNKS; i++) {
            mma_m16n8k16<FORMAT>(sums, {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, input[i].x,
                                 input[i].y);
            mma_m16n8k16<FORMAT>(sums, {upper[i].z, lower[i].z, upper[i].w, lower[i].w}, input[i].z,
                                 input[i].w);
        }
    }
    parts[threadIdx.x / WARP][lane] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    int entry = threadIdx.x / WARP; // Of a lane's four sums.
    int row = 2 * (lane % 4) + entry % 2;
    output += entry / 2 * 8;
    if (entry < 4 && row < rows && output < job.outputs) {
        float logit = job.router_bias != nullptr ? job.router_bias[output] : 0;
#pragma unroll
        for (int warp = 0; warp < FEW_ROWS; warp++) {
            logit += (&parts[warp][lane].x)[entry];
        }
        job.logits[row * job.outputs + output] = logit;
        static_cast<volatile uint32_t *>(job.mailed)[row * job.outputs + output] =
            logit == 0 ? __float_as_uint(-0.0f) : __float_as_uint(logit);
    }
}

// Waits for the row's logits, and leaves their places empty.
template <int LANE_EXPERTS>
__device__ LaneLogits<LANE_EXPERTS> collect_logits(const RouteArguments &job, int row) {
    volatile uint32_t *mailed = job.mailed;
    LaneLogits<LANE_EXPERTS> logits;
    for (bool is_whole = false; !is_whole;) {
        logits.for_each(
            job, row, [&](float &logit, size_t place) { logit = __uint_as_float(mailed[place]); });
        is_whole = true;
        logits.for_each(job, row,
                        [&](float &logit, size_t) { is_whole &= __float_as_uint(logit) != 0; });
    }
    logits.for_each(job, row, [&](float &, size_t place) { mailed[place] = 0; });
    __syncwarp();
    return logits;
}

// Every chosen expert gets a tile with all the rows in it, so some blocks can fill the tiles before
// any expert is known. One block chooses, with a warp for each row. It watches the logits
// themselves arrive, which takes half as long as a counter and its fences. A shared member has the
// first tile.
template <int LANE_EXPERTS>
__global__ void __launch_bounds__(FEW_ROWS *WARP)
    route_few_rows(const __grid_constant__ RouteArguments job) {
    __shared__ int tile_of[LANE_EXPERTS * WARP]; // By expert.
    __shared__ int tile_count;
    pdl_launch_dependents();
    int lane = threadIdx.x % WARP;
    int warp = threadIdx.x / WARP;
    int rows = *job.live_rows;
    int logit_blocks = DIVIDE_UP(job.outputs, BLOCK_OUTPUTS);
    if (blockIdx.x < logit_blocks) {
        return job.format == FORMAT_BF16 ? project_logits<FORMAT_BF16>(job, rows)
                                         : project_logits<FORMAT_F16>(job, rows);
    }
    if (blockIdx.x > logit_blocks) {
        int tile = blockIdx.x - logit_blocks - 1;
        if (warp < rows && tile < rows * job.chosen + job.shared) {
            pdl_wait();
            copy_row(job, warp, tile * job.tile_rows + warp);
        }
        return;
    }
    LaneBiases<LANE_EXPERTS> biases(job);
    for (int expert = threadIdx.x; expert < job.experts; expert += blockDim.x) {
        tile_of[expert] = -1;
    }
    tile_count = job.shared;
    __syncthreads();
    pdl_wait();

    bool has_choice = warp < rows && lane < job.chosen;
    ExpertChoice own = warp < rows
                           ? choose(job, warp, collect_logits<LANE_EXPERTS>(job, warp), biases)
                           : ExpertChoice{};
    if (has_choice && atomicCAS(&tile_of[own.expert], -1, 0) < 0) {
        int tile = atomicAdd(&tile_count, 1);
        atomicExch(&tile_of[own.expert], tile);
        job.tiles->members[tile] = own.expert;
    }
    __syncthreads();
    if (warp < rows && lane < job.chosen + job.shared) {
        own.place = (has_choice ? tile_of[own.expert] : 0) * job.tile_rows + warp;
        job.choices[warp * (job.chosen + job.shared) + lane] = own;
    }
    if (threadIdx.x == 0) {
        job.tiles->count = tile_count;
        if (job.shared) {
            job.tiles->members[0] = job.experts;
        }
    }
}

// With the kernels for the fewest experts that will do.
template <int LANE_EXPERTS = LAYER_MAX_EXPERTS / WARP>
void route(Gpu *gpu, const RouteArguments &job) {
    if constexpr (LANE_EXPERTS > 1) {
        if (job.experts <= LANE_EXPERTS / 2 * WARP) {
            return route<LANE_EXPERTS / 2>(gpu, job);
        }
    }
    int rows = gpu->step.row_count;
    if (job.router != nullptr) {
        int blocks = DIVIDE_UP(job.outputs, BLOCK_OUTPUTS) + 1 +
                     MIN(rows * job.chosen, job.experts) + job.shared;
        return launch(gpu, route_few_rows<LANE_EXPERTS>, {dim3(blocks), FEW_ROWS * WARP}, job);
    }
    launch(gpu, choose_experts<LANE_EXPERTS>, {dim3(rows / ROUTE_WARPS), ROUTE_WARPS * WARP}, job);
    int choices = rows * (job.chosen + job.shared);
    launch(gpu, sort_rows<LANE_EXPERTS>, {dim3(choices / SORT_WARPS), SORT_WARPS * WARP}, job);
}

RouteArguments describe(const Gpu *gpu, const Moe *experts, const void *input, int tile_rows) {
    bool is_fp8 = gpu_group(experts->gate_up)->fp8_scales != nullptr;
    return {
        gpu->step.live_rows,
        gpu->router_logits,
        floats_of(experts->bias),
        floats_of(experts->expert_scales),
        gpu->choices,
        gpu->expert_loads,
        gpu->base.limits.experts,
        experts->router->outputs,
        gpu->base.limits.experts_per_token,
        experts->shared.is_member,
        experts->scoring,
        experts->renormalizes,
        experts->epsilon,
        experts->scale,
        static_cast<const uint4 *>(is_fp8 ? gpu->fp8_rows : input),
        static_cast<uint4 *>(gpu->grouped_rows[0]),
        is_fp8 ? gpu->fp8_scales : nullptr,
        gpu->sorted_scales,
        gpu->grouped_tiles,
        experts->gate_up->member.inputs / 8,
        tile_rows,
        experts->groups,
        experts->chosen_groups,
        nullptr,
        nullptr,
        nullptr,
        gpu->mailed_logits,
        gpu->base.activation_format,
    };
}

} // namespace

void launch_route(Gpu *gpu, const Moe *experts, const void *input, int32_t tile_rows) {
    static_assert(BACKEND_WIDTH_UNIT % ROUTE_WARPS == 0 && BACKEND_WIDTH_UNIT % SORT_WARPS == 0);
    route(gpu, describe(gpu, experts, input, tile_rows));
}

void launch_route_few_rows(Gpu *gpu, const Moe *experts, View input, int32_t tile_rows) {
    const GpuMatrix *router = gpu_matrix(experts->router);
    RouteArguments job = describe(gpu, experts, view_address(input), tile_rows);
    job.router = static_cast<const uint4 *>(router->segments[0].weights);
    job.router_bias = router->bias;
    job.router_input = static_cast<const uint4 *>(view_address(moe_router_input(experts, input)));
    route(gpu, job);
}
