// Matrix products on Hopper, for one row or thousands.
//
// The weights are the tensor cores' left operand, whose height is fixed, and the batch is the right
// one, whose width is free: a small batch wastes no arithmetic. In each block one warp loads
// weights, one loads the input, and two warpgroups multiply half of a tile each. Weights depend on
// no earlier kernel, so they are already streaming in while those finish.
#include <cuda.h>

#include "kernels/cuda/hopper.cuh"

int tune_shared_bytes, tune_evict = 1, tune_group = 2048, tune_promotion = 3, tune_even = 1;

namespace {

constexpr int CONSUMERS = 2;
constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP / WARP;
constexpr int CONSUMER_OUTPUTS = TILE_OUTPUTS / CONSUMERS;
constexpr int THREADS = CONSUMERS * WARPGROUP + 2 * WARP;
constexpr int ROW_BYTES = TILE_INPUTS * sizeof(uint16_t);
constexpr int WEIGHT_BYTES = TILE_OUTPUTS * ROW_BYTES;
constexpr int FIRST_STORE_BARRIER = 1;

struct MatmulArguments {
    CUtensorMap weights;
    CUtensorMap input;
    CUtensorMap output; // Unless it is `logits`.
    float *logits;
    const float *bias;
    float scale;
    MatmulKind kind;
    int rows;
    int outputs;
    int steps; // Of TILE_INPUTS, in the whole sum.
    int splits;
    int row_tiles;
    int output_tiles; // Of a whole cluster.
    int band_tiles;
    int stages;
    int evict;
};

// Shared memory: the stages, each consumer's finished rows, and the barriers.
struct Layout {
    int rows;

    __host__ __device__ constexpr int cluster() const {
        return rows >= TILE_PAIRED_ROWS ? 2 : 1;
    }
    __host__ __device__ constexpr int stage_bytes() const {
        return WEIGHT_BYTES + rows * ROW_BYTES;
    }
    // Room for all the gated outputs, or half of the plain ones.
    __host__ __device__ constexpr int finished_bytes() const {
        return rows * CONSUMER_OUTPUTS;
    }
    __host__ __device__ constexpr int finished(int stages, int consumer) const {
        return stages * stage_bytes() + consumer * finished_bytes();
    }
    __host__ __device__ constexpr int barriers(int stages) const {
        return finished(stages, CONSUMERS);
    }
    __host__ __device__ constexpr int bytes(int stages) const {
        return SWIZZLE_BYTES + barriers(stages) + Ring::bytes(stages);
    }
};

struct Tile {
    int first_row;
    int first_output;
    int split;
    int first_step;
    int end_step;
};

// Calls work(tile) for this block's share. Tiles run down a band of rows before they move on to the
// next weights, so those that run at the same time find both operands in the cache.
template <int ROWS, typename Work>
__device__ void for_each_tile(const MatmulArguments &job, Work work) {
    constexpr int CLUSTER = Layout{ROWS}.cluster();
    int count = job.row_tiles * job.output_tiles * job.splits;
    for (int index = blockIdx.x / CLUSTER; index < count; index += gridDim.x / CLUSTER) {
        int split = index % job.splits;
        int place = index / job.splits;
        int band_start = place / (job.band_tiles * job.output_tiles) * job.band_tiles;
        int band_height = min(job.band_tiles, job.row_tiles - band_start);
        place -= band_start * job.output_tiles;
        work(Tile{
            (band_start + place % band_height) * ROWS,
            int(place / band_height * CLUSTER + blockIdx.x % CLUSTER) * TILE_OUTPUTS,
            split,
            job.steps * split / job.splits,
            job.steps * (split + 1) / job.splits,
        });
    }
}

#define LOAD_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

template <int ROWS>
__device__ void load_weights(const MatmulArguments &job, uint32_t memory, Ring ring) {
    // Weights that only one tile reads should not push the activations out of the cache.
    uint64_t policy;
    if (job.row_tiles == 1 && job.evict) {
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    } else {
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    }
    for_each_tile<ROWS>(job, [&](Tile tile) {
        for (int step = tile.first_step; step < tile.end_step; step++, ring.advance()) {
            ring.await_empty();
            ring.full().arrive_expecting(WEIGHT_BYTES);
            asm volatile(LOAD_BOX ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(
                             memory + ring.stage * Layout{ROWS}.stage_bytes()),
                         "l"(&job.weights), "r"(step * TILE_INPUTS), "r"(tile.first_output),
                         "r"(ring.full().address), "l"(policy)
                         : "memory");
        }
    });
}

// Each block of a pair loads half of the rows, into both.
template <int ROWS>
__device__ void load_input(const MatmulArguments &job, uint32_t memory, Ring ring) {
    constexpr Layout layout{ROWS};
    int skipped = blockIdx.x % layout.cluster() * ROWS / 2;
    asm volatile("prefetch.tensormap [%0];" ::"l"(&job.input));
    await_predecessors();
    for_each_tile<ROWS>(job, [&](Tile tile) {
        for (int step = tile.first_step; step < tile.end_step; step++, ring.advance()) {
            uint32_t target =
                memory + ring.stage * layout.stage_bytes() + WEIGHT_BYTES + skipped * ROW_BYTES;
            ring.await_empty();
            ring.full().arrive_expecting(ROWS * ROW_BYTES);
#define LOAD_INPUT(option, mask)                                                                   \
    asm volatile(LOAD_BOX option " [%0], [%1, {%2, %3}], [%4]" mask ";" ::"r"(target),             \
                 "l"(&job.input), "r"(step * TILE_INPUTS), "r"(tile.first_row + skipped),          \
                 "r"(ring.full().address)                                                          \
                 : "memory")
            if constexpr (ROWS < TILE_PAIRED_ROWS) {
                LOAD_INPUT("", "");
            } else {
                LOAD_INPUT(".multicast::cluster", ", 3");
            }
        }
    });
}

// One warpgroup's half of a tile. Entry i of `sums` is for the output 16 * warp + lane / 4, plus 8
// if i / 2 is odd, and for the row 8 * (i / 4) + 2 * (lane % 4) + i % 2.
template <Format FORMAT, int ROWS>
struct Consumer {
    const MatmulArguments &job;
    uint32_t memory;
    Ring ring;
    int index;
    float sums[ROWS / 2];

    __device__ int own_output(const Tile &tile) const {
        return tile.first_output + threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4;
    }

    __device__ void release(Barrier empty) const {
        int lane = threadIdx.x % WARP;
        if (lane < Layout{ROWS}.cluster()) {
            Layout{ROWS}.cluster() == 1 ? empty.arrive() : empty.arrive_in(lane);
        }
    }

    __device__ void accumulate(const Tile &tile) {
        Barrier in_use = {};
        for (int step = tile.first_step; step < tile.end_step; step++, ring.advance()) {
            uint32_t stage = memory + ring.stage * Layout{ROWS}.stage_bytes();
            uint64_t weights = describe_operand(stage + index * CONSUMER_OUTPUTS * ROW_BYTES);
            uint64_t input = describe_operand(stage + WEIGHT_BYTES);
            ring.await_full();
            begin_products();
#pragma unroll
            for (int depth = 0; depth < TILE_INPUTS / 16; depth++) {
                multiply<FORMAT>(sums, weights + 2 * depth, input + 2 * depth,
                                 depth > 0 || step > tile.first_step);
            }
            commit_products();
            await_products<1>();
            if (step > tile.first_step) {
                release(in_use);
            }
            in_use = ring.empty();
        }
        await_products<0>();
        pin(sums);
        release(in_use);
    }

    __device__ void add_bias(const Tile &tile) {
        int output = own_output(tile);
        float biases[2] = {job.bias[min(output, job.outputs - 1)],
                           job.bias[min(output + 8, job.outputs - 1)]};
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++) {
            sums[i] += biases[i / 2 % 2];
        }
    }

    __device__ void store_logits(const Tile &tile) const {
        int first_row = tile.first_row + 2 * (threadIdx.x % 4);
        int first_output = own_output(tile);
        float *logits = job.logits + size_t(first_row) * job.outputs + first_output;
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++) {
            int row = 8 * (i / 4) + i % 2;
            int output = i / 2 % 2 * 8;
            if (first_row + row < job.rows && first_output + output < job.outputs) {
                logits[row * job.outputs + output] = job.scale * sums[i];
            }
        }
    }

    // Transposes a pair from each lane into a 16-byte chunk of eight finished rows.
    __device__ void put(int first_row, int row_bytes, int chunk, float low, float high) const {
        int offset = (first_row + threadIdx.x % 8) * row_bytes + chunk * 16;
        offset ^= offset / 128 % (row_bytes / 16) * 16;
        asm volatile(
            "stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(finished() + offset),
            "r"(pack_pair(FORMAT, low, high))
            : "memory");
    }

    __device__ uint32_t finished() const {
        return memory + Layout{ROWS}.finished(job.stages, index);
    }

    // Has the copy engine store what `fill` puts, while the next tile is already being multiplied.
    template <typename Fill>
    __device__ void store(int column, int row, int split, Fill fill) const {
        bool is_leader = threadIdx.x % WARPGROUP == 0;
        if (is_leader) {
            asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
        }
        named_barrier_wait(FIRST_STORE_BARRIER + index, WARPGROUP);
        fill(int(threadIdx.x % WARPGROUP / WARP));
        fence_shared_memory();
        named_barrier_wait(FIRST_STORE_BARRIER + index, WARPGROUP);
        if (is_leader) {
            asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group "
                         "[%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;" ::"l"(&job.output),
                         "r"(column), "r"(row), "r"(split), "r"(finished())
                         : "memory");
        }
    }

    __device__ void store_plain(const Tile &tile) const {
#pragma unroll
        for (int first = 0; first < ROWS; first += ROWS / 2) {
            int column = tile.first_output + index * CONSUMER_OUTPUTS;
            store(column, tile.first_row + first, tile.split, [&](int warp) {
#pragma unroll
                for (int row = 0; row < ROWS / 2; row += 8) {
                    const float *four = &sums[(first + row) / 2];
                    put(row, 2 * CONSUMER_OUTPUTS, 2 * warp, four[0], four[1]);
                    put(row, 2 * CONSUMER_OUTPUTS, 2 * warp + 1, four[2], four[3]);
                }
            });
        }
    }

    __device__ void store_gated(const Tile &tile) const {
        store((tile.first_output + index * CONSUMER_OUTPUTS) / 2, tile.first_row, 0, [&](int warp) {
#pragma unroll
            for (int row = 0; row < ROWS; row += 8) {
                const float *four = &sums[row / 2];
                put(row, CONSUMER_OUTPUTS, warp, gate(four[0], four[2]), gate(four[1], four[3]));
            }
        });
    }

    __device__ void run() {
        for_each_tile<ROWS>(job, [&](Tile tile) {
            accumulate(tile);
            if (job.bias != nullptr && tile.split == 0) {
                add_bias(tile);
            }
            if (job.kind == MATMUL_PLAIN) {
                store_plain(tile);
            } else if (job.kind == MATMUL_GATED) {
                store_gated(tile);
            } else {
                store_logits(tile);
            }
        });
        asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    }
};

template <int CLUSTER>
__device__ void synchronize_cluster() {
    if constexpr (CLUSTER == 1) {
        __syncthreads();
    } else {
        asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    }
}

template <Format FORMAT, int ROWS>
__global__ void __launch_bounds__(THREADS, 1)
    multiply_tiles(const __grid_constant__ MatmulArguments job) {
    constexpr Layout layout{ROWS};
    release_successor();
    uint32_t memory = aligned_shared_memory();
    Ring ring = {memory + layout.barriers(job.stages), job.stages};
    if (threadIdx.x == 0) {
        asm volatile("prefetch.tensormap [%0];" ::"l"(&job.weights));
        asm volatile("prefetch.tensormap [%0];" ::"l"(&job.output));
        ring.initialize(2, CONSUMER_WARPS * layout.cluster());
    }
    __syncthreads();
    if constexpr (layout.cluster() > 1) {
        synchronize_cluster<layout.cluster()>();
    }
    int warp = uniform_warp_index();
    if (warp < CONSUMER_WARPS) {
        Consumer<FORMAT, ROWS>{job, memory, ring, warp / (WARPGROUP / WARP)}.run();
    } else if (threadIdx.x == CONSUMER_WARPS * WARP) {
        load_weights<ROWS>(job, memory, ring);
    } else if (threadIdx.x == (CONSUMER_WARPS + 1) * WARP) {
        load_input<ROWS>(job, memory, ring);
    }
    // A block must outlive its partner's last arrival at its barriers.
    __syncwarp();
    synchronize_cluster<layout.cluster()>();
}

struct Extent {
    int columns;
    int rows;
    int splits;
};

// Loads past the edge of `whole` give zeros, and stores there are dropped.
CUtensorMap map_boxes(Gpu *gpu, const void *numbers, Extent whole, Extent box) {
    cuuint64_t sizes[] = {cuuint64_t(whole.columns), cuuint64_t(whole.rows),
                          cuuint64_t(whole.splits)};
    cuuint64_t strides[] = {sizes[0] * sizeof(uint16_t), sizes[0] * sizes[1] * sizeof(uint16_t)};
    cuuint32_t box_sizes[] = {cuuint32_t(box.columns), cuuint32_t(box.rows), 1};
    cuuint32_t steps[] = {1, 1, 1};
    CUtensorMap map;
    CUresult result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(gpu->encode_tensor_map)(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, whole.splits > 0 ? 3 : 2, const_cast<void *>(numbers),
        sizes, strides, box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
        box.columns == TILE_INPUTS ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
        CUtensorMapL2promotion(tune_promotion), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS) {
        gpu_fail(gpu, "multiply", "the driver refused a matrix's shape");
    }
    return map;
}

CUtensorMap map_output(Gpu *gpu, const Matmul *matmul, Tiling tiling) {
    int outputs = matmul->matrix->outputs;
    if (matmul->kind == MATMUL_GATED) {
        return map_boxes(gpu, matmul->output, {outputs / 2, matmul->rows, 1},
                         {CONSUMER_OUTPUTS / 2, tiling.rows, 1});
    }
    if (matmul->kind == MATMUL_PLAIN) {
        return map_boxes(gpu, matmul->output, {outputs, matmul->rows, tiling.splits},
                         {CONSUMER_OUTPUTS, tiling.rows / 2, 1});
    }
    return map_boxes(gpu, matmul->input, {matmul->matrix->inputs, matmul->rows, 1},
                     {TILE_INPUTS, 8, 1});
}

template <Format FORMAT>
auto choose_kernel(int rows) {
#define CHOOSE(ROWS) rows == ROWS ? multiply_tiles<FORMAT, ROWS>:
    return FOR_EACH_TILE_ROWS(CHOOSE) nullptr;
}

} // namespace

void launch_matmul_hopper(Gpu *gpu, const Matmul *matmul, Tiling tiling) {
    const Matrix *matrix = matmul->matrix;
    Layout layout{tiling.rows};
    int shared_bytes = tune_shared_bytes   ? tune_shared_bytes
                       : tiling.rows <= 32 ? 112 << 10
                                           : 227 << 10;
    int stages = 2;
    while (layout.bytes(stages + 1) <= shared_bytes) {
        stages++;
    }
    MatmulArguments job = {
        map_boxes(gpu, matrix->weights, {matrix->inputs, matrix->outputs, 0},
                  {TILE_INPUTS, TILE_OUTPUTS, 0}),
        map_boxes(gpu, matmul->input, {matrix->inputs, matmul->rows, 0},
                  {TILE_INPUTS, tiling.rows / layout.cluster(), 0}),
        map_output(gpu, matmul, tiling),
        static_cast<float *>(matmul->output),
        matrix->bias,
        matmul->scale,
        matmul->kind,
        matmul->rows,
        matrix->outputs,
        DIVIDE_UP(matrix->inputs, TILE_INPUTS),
        tiling.splits,
        DIVIDE_UP(matmul->rows, tiling.rows),
        DIVIDE_UP(matrix->outputs, TILE_OUTPUTS * layout.cluster()),
        DIVIDE_UP(tune_group, tiling.rows),
        stages,
        tune_evict,
    };
    // Every cluster gets the same number of tiles, or one fewer.
    int tiles = job.row_tiles * job.output_tiles * job.splits;
    int rounds = DIVIDE_UP(tiles, gpu->multiprocessors / layout.cluster());
    int blocks = DIVIDE_UP(tiles, rounds) * layout.cluster();
    if (!tune_even)
        blocks = MIN(tiles * layout.cluster(), gpu->multiprocessors);
    auto kernel = gpu->backend.activation_format == FORMAT_BF16
                      ? choose_kernel<FORMAT_BF16>(tiling.rows)
                      : choose_kernel<FORMAT_F16>(tiling.rows);
    launch(gpu, kernel, {dim3(blocks), THREADS, layout.bytes(stages), layout.cluster()}, job);
}
