// Gated DeltaNet and Mamba-2 for prefills, in chunks of 32 tokens on the tensor cores.
//
// Within a chunk, let D[t] be a head's decay from the chunk's start to token t, and S its state at
// the start. What the tokens write to the state are their values in Mamba-2. Under the delta rule
// each depends on those before it through a triangular system, whose inverse does not depend on S:
//
//   written = inverse (values - D * (keys S))
//   outputs = D * (queries S) + scores written
//   S       = D[last] S + keys^T (written * D[last] / D)
//
// Nothing but S depends on an earlier chunk. So one kernel prepares every chunk at once, and a
// second carries S through them, in float32, multiplying it in 16 bits. The delta rule's keys have
// a length of 1, which keeps its state within float16's range. Mamba-2's has no such bound, and is
// multiplied in the activations' format. Its steps and skips are folded into the factors above.
//
// Shapes: product [rows][outputs], state [head][key][value] -> [rows][heads][value]
// Source: the chunkwise delta rule (Yang et al., 2024, arXiv:2406.06484 and arXiv:2412.06464), and
// the state space dual (Dao and Gu, 2024, arXiv:2405.21060).
#include "kernels/cuda/arch/mma.cuh"
#include "kernels/cuda/ssm/linear_attention.cuh"

namespace {

constexpr int ROWS = LINEAR_CHUNK_ROWS;
constexpr int RUN_ROWS = 8;                          // Those that one warp convolves.
constexpr int PREPARING_WARPS = 2 * ROWS / RUN_ROWS; // For two vectors.
constexpr int SLICE = 64;                            // The values that one block scans.
constexpr int SCANNING_THREADS = SLICE / 16 * WARP;
constexpr int STAGES = 4;

using KeyTile = SharedTile<ROWS, LINEAR_SIZE>;
using TriangleTile = SharedTile<ROWS, 2 * ROWS>; // The scores, and beside them the inverse.
using ValueTile = SharedTile<ROWS, SLICE>;

// Offsets in a stage of the second kernel. What is prepared for a group, and for a head, lies in
// memory as it does there. The values wait in the output.
constexpr int QUERIES = 0;
constexpr int KEYS = QUERIES + KeyTile::BYTES;
constexpr int SCORES = KEYS + KeyTile::BYTES;
constexpr int FROM_START = SCORES + TriangleTile::BYTES;  // D, in float32.
constexpr int TO_END = FROM_START + ROWS * sizeof(float); // D[last] / D
constexpr int VALUES = TO_END + ROWS * sizeof(float);
constexpr int STAGE_BYTES = VALUES + ValueTile::BYTES;
static_assert(SCORES == LINEAR_GROUP_BYTES && VALUES - SCORES == LINEAR_HEAD_BYTES);
static_assert(ROWS == WARP);

__device__ char *prepared_group(const LinearArguments &job, int chunk, int group) {
    const LinearShape &shape = job.layout.shape;
    return job.chunks + chunk * LINEAR_CHUNK_BYTES(shape) + group * LINEAR_GROUP_BYTES;
}

__device__ char *prepared_head(const LinearArguments &job, int chunk, int head) {
    return prepared_group(job, chunk, job.layout.shape.groups) + head * LINEAR_HEAD_BYTES;
}

// Of the sums of a warp's tiles of 16 rows, side by side.
__device__ int row_of_sum(int i) {
    return threadIdx.x % WARP / 4 + i / 2 % 2 * 8;
}

__device__ int column_of_sum(int i) {
    return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
}

// Calls take(row in the chunk, four channels) for the warp's run of rows. Those past the sequence's
// last are zeros. The product has one split.
template <typename Take>
__device__ void convolve_run(const LinearArguments &job, const DeltaChunk &chunk, LinearInput input,
                             LinearLane lane, Take take) {
    const AttentionSequence &sequence = chunk.sequence;
    int first = threadIdx.x / WARP / 2 * RUN_ROWS;
    int offset = chunk.offset + first;
    auto fetch = [&](int row) {
        return job.product.fours[(size_t(row) * job.width + lane.column) / 4];
    };
    Convolver convolver(job.convolution, sequence, lane.channel,
                        [&](int row) { return unpack_four(job.format, fetch(row)); });
    pdl_wait();
    // All are asked for before any is used.
    uint2 rows[PAST_INPUTS + RUN_ROWS];
#pragma unroll
    for (int i = 0; i < PAST_INPUTS + RUN_ROWS; i++) {
        rows[i] = fetch(sequence.first_row +
                        min(max(offset - PAST_INPUTS + i, 0), sequence.row_count - 1));
    }
    convolver.seek(offset, [&](int i) { return unpack_four(job.format, rows[i]); });
#pragma unroll
    for (int i = 0; i < RUN_ROWS; i++) {
        float4 four = {};
        if (offset + i < sequence.row_count) {
            float4 newest = unpack_four(job.format, rows[PAST_INPUTS + i]);
            four = job.activate(input, lane, convolver.next(newest));
        }
        take(first + i, four);
    }
    if (offset == 0 && lane.is_live) {
        convolver.save();
    }
}

template <Format FORMAT>
__device__ void prepare_values(const LinearArguments &job, const DeltaChunk &chunk, int part) {
    int size = job.layout.shape.value_size;
    int column = part * 2 * LINEAR_SIZE + 4 * (threadIdx.x % (2 * WARP));
    int head = min(column / size, job.layout.shape.heads - 1);
    LinearLane lane(job.layout, LINEAR_VALUE, head, column - head * size);
    convolve_run(job, chunk, LINEAR_VALUE, lane, [&](int row, float4 four) {
        size_t own_row = chunk.sequence.first_row + chunk.offset + row;
        if (lane.is_live && chunk.offset + row < chunk.sequence.row_count) {
            store_four(FORMAT, job.output, own_row * job.output_width() + column, four);
        }
    });
}

// A group's queries and keys, and the products of each with the keys.
struct GroupChunk {
    char tiles[2][KeyTile::BYTES];
    float products[2][ROWS][ROWS + 4];

    template <Format FORMAT>
    __device__ void read(const LinearArguments &job, const DeltaChunk &chunk, int group) {
        LinearInput input = LinearInput(threadIdx.x / WARP % 2);
        int offset = 4 * (threadIdx.x % WARP);
        LinearLane lane(job.layout, input, linear_head(&job.layout, group, 0), offset);
        convolve_run(job, chunk, input, lane, [&](int row, float4 four) {
            store_four(FORMAT, tiles[input] + KeyTile{0}.address(row, offset / 8), offset % 8,
                       four);
        });
        __syncthreads();
    }

    // A warp has a quarter of one product.
    template <Format FORMAT>
    __device__ void multiply() {
        int warp = threadIdx.x / WARP;
        int lane = threadIdx.x % WARP;
        int later = warp / 2 % 2 * 16;
        int earlier = warp % 2 * 16;
        KeyTile left = {shared_address(tiles[warp / 4])};
        float sums[8] = {};
#pragma unroll
        for (int key = 0; key < LINEAR_SIZE; key += 16) {
            uint4 rows = ldmatrix<false>(left.address(later + lane % 16, key / 8 + lane / 16));
            warp_mma<FORMAT, false>(sums, {rows.x, rows.y, rows.z, rows.w},
                                    KeyTile{shared_address(tiles[LINEAR_KEY])}, earlier, key);
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            products[warp / 4][later + row_of_sum(i)][earlier + column_of_sum(i)] = sums[i];
        }
        __syncthreads();
    }
};

// One head's triangles, each by one warp. A lane has one token's step, and its column of them.
// Decays are divided as logs, since D itself may underflow.
template <Format FORMAT>
class HeadChunk {
  public:
    __device__ HeadChunk(const LinearArguments &job, const DeltaChunk &chunk, int head)
        : prepared(prepared_head(job, blockIdx.x, head)), lane(threadIdx.x % WARP),
          skip(job.is_delta ? 0 : job.skips[head]) {
        int offset = chunk.offset + lane;
        int row = chunk.sequence.first_row + min(offset, chunk.sequence.row_count - 1);
        HeadDecay decay = job.head_decay(head);
        auto number = [&](LinearInput input) {
            return job.step_number(row, linear_column(&job.layout, input, head));
        };
        step = job.step_of(decay, number(LINEAR_STEP), job.is_delta ? number(LINEAR_BETA) : 0);
        step = offset < chunk.sequence.row_count ? step : LinearStep{};
        for (int distance = 1; distance < WARP; distance *= 2) {
            float before = __shfl_up_sync(ALL_LANES, step.log_decay, distance);
            step.log_decay += lane >= distance ? before : 0;
        }
    }

    __device__ void score(const GroupChunk &group, bool is_delta) const {
        float weight = is_delta ? 1 : step.strength;
        reinterpret_cast<float *>(prepared + FROM_START - SCORES)[lane] = expf(step.log_decay);
        reinterpret_cast<float *>(prepared + TO_END - SCORES)[lane] = decay_to(ROWS - 1) * weight;
#pragma unroll 8
        for (int row = 0; row < ROWS; row++) {
            float score = group.products[LINEAR_QUERY][row][lane] * decay_to(row) * weight;
            store(row, lane, row == lane ? score + skip : score);
        }
    }

    // The decays factor out of the system, so it is solved without them. The keys' products are
    // symmetric.
    __device__ void invert(const GroupChunk &group) const {
        float missing[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            missing[row] = row == lane ? 1 : 0;
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            float solved = __shfl_sync(ALL_LANES, step.strength, row) * missing[row];
            store(row, ROWS + lane, solved * decay_to(row));
#pragma unroll
            for (int later = row + 1; later < ROWS; later++) {
                missing[later] -= group.products[LINEAR_KEY][row][later] * solved;
            }
        }
    }

  private:
    char *prepared;
    int lane;
    float skip;
    LinearStep step; // Its log_decay is D's.

    __device__ float decay_to(int row) const {
        float later = __shfl_sync(ALL_LANES, step.log_decay, row);
        return row >= lane ? __expf(later - step.log_decay) : 0;
    }

    __device__ void store(int row, int column, float value) const {
        char *eight = prepared + row / 8 * TriangleTile{0}.address(8, 0) +
                      TriangleTile{0}.address(row % 8, column / 8);
        reinterpret_cast<uint16_t *>(eight)[column % 8] = pack_pair(FORMAT, value, 0);
    }
};

// A block has one group's queries and keys, or as many channels of the values.
template <Format FORMAT>
__global__ void __launch_bounds__(PREPARING_WARPS *WARP, 3)
    prepare_chunks(const __grid_constant__ LinearArguments job) {
    __shared__ __align__(128) GroupChunk shared;
    pdl_launch_dependents();
    DeltaChunk chunk = job.plan.chunks[blockIdx.x];
    const LinearShape &shape = job.layout.shape;
    int group = blockIdx.y;
    if (group >= shape.groups) {
        prepare_values<FORMAT>(job, chunk, group - shape.groups);
        return;
    }
    shared.read<FORMAT>(job, chunk, group);
    uint4 *prepared = reinterpret_cast<uint4 *>(prepared_group(job, blockIdx.x, group));
    for (int i = threadIdx.x; i < LINEAR_GROUP_BYTES / sizeof(uint4); i += PREPARING_WARPS * WARP) {
        prepared[i] = reinterpret_cast<const uint4 *>(shared.tiles)[i];
    }
    shared.multiply<FORMAT>();
    int members = linear_group_heads(&shape);
#pragma unroll 1
    for (int task = threadIdx.x / WARP; task < (job.is_delta ? 2 : 1) * members;
         task += PREPARING_WARPS) {
        HeadChunk<FORMAT> head(job, chunk, linear_head(&job.layout, group, task % members));
        if (task < members) {
            head.score(shared, job.is_delta);
        } else {
            head.invert(shared);
        }
    }
}

// A warp has 16 of the state's values, as the rows of its tiles. Their columns are keys in the
// state, and tokens in all else.
template <Format FORMAT, bool IS_DELTA>
struct StateSlice {
    using Tokens = float[ROWS / 2];
    float sums[LINEAR_SIZE / 2];

    // Calls visit(sum, index) for each number that the head has.
    template <typename Visit>
    __device__ void for_each(const LinearShape &shape, int first_value, Visit visit) {
#pragma unroll
        for (int i = 0; i < LINEAR_SIZE / 2; i++) {
            int value = first_value + row_of_sum(i);
            if (value < shape.value_size && column_of_sum(i) < shape.key_size) {
                visit(sums[i], column_of_sum(i) * shape.value_size + value);
            }
        }
    }

    __device__ void absorb(const char *stage, Tokens &outputs) {
        uint32_t start = shared_address(stage);
        const float *from_start = reinterpret_cast<const float *>(stage + FROM_START);
        const float *to_end = reinterpret_cast<const float *>(stage + TO_END);
        Tokens recalled = {};
        uint32_t operand[4];
#pragma unroll
        for (int key = 0; key < LINEAR_SIZE; key += 16) {
            pack_operand<FORMAT>(&sums[key / 2], operand);
#pragma unroll
            for (int token = 0; token < ROWS; token += 16) {
                if constexpr (IS_DELTA) {
                    warp_mma<FORMAT, false>(&recalled[token / 2], operand, KeyTile{start + KEYS},
                                            token, key);
                }
                warp_mma<FORMAT, false>(&outputs[token / 2], operand, KeyTile{start + QUERIES},
                                        token, key);
            }
        }
        Tokens written;
        read_values(ValueTile{start + VALUES}, written);
        if constexpr (IS_DELTA) {
            Tokens missing;
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++) {
                missing[i] = written[i] - from_start[column_of_sum(i)] * recalled[i];
                written[i] = 0;
            }
            add_triangle(written, missing, TriangleTile{start + SCORES}, ROWS);
        }
        Tokens kept;
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++) {
            outputs[i] *= from_start[column_of_sum(i)];
            kept[i] = written[i] * to_end[column_of_sum(i)];
        }
        add_triangle(outputs, written, TriangleTile{start + SCORES}, 0);
#pragma unroll
        for (int i = 0; i < LINEAR_SIZE / 2; i++) {
            sums[i] *= from_start[ROWS - 1];
        }
#pragma unroll
        for (int token = 0; token < ROWS; token += 16) {
            pack_operand<FORMAT>(&kept[token / 2], operand);
#pragma unroll
            for (int key = 0; key < LINEAR_SIZE; key += 16) {
                warp_mma<FORMAT, true>(&sums[key / 2], operand, KeyTile{start + KEYS}, token, key);
            }
        }
    }

    __device__ static void read_values(ValueTile tile, Tokens &values) {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int token = 0; token < ROWS; token += 16) {
            uint4 blocks = ldmatrix<true>(tile.address(token + lane / 16 * 8 + lane % 8,
                                                       threadIdx.x / WARP * 2 + lane / 8 % 2));
            uint32_t pairs[] = {blocks.x, blocks.y, blocks.z, blocks.w};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float2 pair = unpack_pair(FORMAT, pairs[i]);
                values[token / 2 + 2 * i] = pair.x;
                values[token / 2 + 2 * i + 1] = pair.y;
            }
        }
    }

    // Adds to each token of `to` its mixture of those of `from`, by a lower triangle of the tile.
    __device__ static void add_triangle(Tokens &to, const Tokens &from, TriangleTile tile,
                                        int first_column) {
#pragma unroll
        for (int earlier = 0; earlier < ROWS; earlier += 16) {
            uint32_t operand[4];
            pack_operand<FORMAT>(&from[earlier / 2], operand);
#pragma unroll
            for (int later = earlier; later < ROWS; later += 16) {
                warp_mma<FORMAT, false>(&to[later / 2], operand, tile, later,
                                        first_column + earlier);
            }
        }
    }
};

// Turns sixteen tokens of a warp's values into eight values of one token in each lane.
__device__ uint4 gather_values(Format format, const float *sums) {
    uint32_t blocks[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
            : "=r"(blocks[i])
            : "r"(pack_pair(format, sums[2 * i], sums[2 * i + 1])));
    }
    return transpose({blocks[0], blocks[1], blocks[2], blocks[3]});
}

template <int BYTES>
__device__ void load_prepared(uint32_t target, const char *source) {
#pragma unroll
    for (int done = 0; done < BYTES; done += 16 * SCANNING_THREADS) {
        int offset = done + 16 * threadIdx.x;
        if (done + 16 * SCANNING_THREADS <= BYTES || offset < BYTES) {
            cp_async(target + offset, source + offset);
        }
    }
}

// A block has a slice of the values of one head of one prefill. It reads them from the output, and
// leaves q S in their place.
template <Format FORMAT, bool IS_DELTA>
__global__ void __launch_bounds__(SCANNING_THREADS, 2)
    scan_chunks(const __grid_constant__ LinearArguments job) {
    extern __shared__ __align__(128) char stages[];
    pdl_launch_dependents();
    const LinearShape &shape = job.layout.shape;
    int head = blockIdx.y;
    int first_chunk = job.plan.prefills[blockIdx.z];
    AttentionSequence sequence = job.plan.chunks[first_chunk].sequence;
    int count = DIVIDE_UP(sequence.row_count, ROWS);
    int first_value = blockIdx.x * SLICE + threadIdx.x / WARP * 16;
    float *stored = job.head_state(sequence, head);
    StateSlice<FORMAT, IS_DELTA> state = {};
    if (StateLayer::has_history(sequence)) {
        state.for_each(shape, first_value, [&](float &sum, int index) { sum = stored[index]; });
    }
    uint16_t *output = static_cast<uint16_t *>(job.output) +
                       size_t(sequence.first_row) * job.output_width() + head * shape.value_size;
    auto has = [&](int row, int value) {
        return row < sequence.row_count && value < shape.value_size;
    };
    const char *group_source = prepared_group(job, first_chunk, linear_group(&job.layout, head));
    const char *head_source = prepared_head(job, first_chunk, head);
    auto load = [&](int chunk) {
        uint32_t stage = shared_address(stages) + chunk % STAGES * STAGE_BYTES;
        if (chunk < count) {
            size_t skipped = chunk * LINEAR_CHUNK_BYTES(shape);
            load_prepared<LINEAR_GROUP_BYTES>(stage + QUERIES, group_source + skipped);
            load_prepared<LINEAR_HEAD_BYTES>(stage + SCORES, head_source + skipped);
#pragma unroll
            for (int done = 0; done < ROWS; done += SCANNING_THREADS / 8) {
                int token = done + threadIdx.x / 8;
                int row = chunk * ROWS + token;
                int value = blockIdx.x * SLICE + threadIdx.x % 8 * 8;
                cp_async(ValueTile{stage + VALUES}.address(token, threadIdx.x % 8),
                         has(row, value) ? output + size_t(row) * job.output_width() + value
                                         : output,
                         has(row, value));
            }
        }
        cp_async_commit();
    };
    pdl_wait();
#pragma unroll 1
    for (int chunk = 0; chunk < STAGES - 1; chunk++) {
        load(chunk);
    }
#pragma unroll 1
    for (int chunk = 0; chunk < count; chunk++) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        load(chunk + STAGES - 1);
        float outputs[ROWS / 2] = {};
        state.absorb(stages + chunk % STAGES * STAGE_BYTES, outputs);
#pragma unroll
        for (int token = 0; token < ROWS; token += 16) {
            uint4 eight = gather_values(job.format, &outputs[token / 2]);
            int row = chunk * ROWS + token + threadIdx.x % 4 / 2 * 8 + threadIdx.x % WARP / 4;
            int value = first_value + threadIdx.x % 2 * 8;
            if (has(row, value)) {
                *reinterpret_cast<uint4 *>(output + size_t(row) * job.output_width() + value) =
                    eight;
            }
        }
    }
    state.for_each(shape, first_value, [&](float &sum, int index) { stored[index] = sum; });
}

template <Format FORMAT, bool IS_DELTA>
void launch_in(Gpu *gpu, const LinearArguments &job) {
    const LinearShape &shape = job.layout.shape;
    int parts = shape.groups + DIVIDE_UP(shape.heads * shape.value_size, 2 * LINEAR_SIZE);
    launch(gpu, prepare_chunks<FORMAT>, {dim3(job.plan.chunk_count, parts), PREPARING_WARPS * WARP},
           job);
    dim3 slices(DIVIDE_UP(shape.value_size, SLICE), shape.heads, job.plan.prefill_count);
    launch(gpu, scan_chunks<FORMAT, IS_DELTA>, {slices, SCANNING_THREADS, STAGES * STAGE_BYTES},
           job);
}

} // namespace

void launch_linear_chunked(Gpu *gpu, const LinearPass *pass) {
    LinearArguments job(gpu, pass);
    if (job.is_delta) {
        launch_in<FORMAT_F16, true>(gpu, job);
    } else if (job.format == FORMAT_F16) {
        launch_in<FORMAT_F16, false>(gpu, job);
    } else {
        launch_in<FORMAT_BF16, false>(gpu, job);
    }
}
