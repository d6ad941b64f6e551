// Linear attention for prefills, in chunks of 32 tokens on the tensor cores.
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
// In KDA each key has a D of its own, which is folded into the queries and the keys instead.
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

using KeyTile = SharedTile<ROWS, LINEAR_SIZE>;
using TriangleTile = SharedTile<ROWS, 2 * ROWS>; // The scores, and beside them the inverse.
using ValueTile = SharedTile<ROWS, SLICE>;

// Offsets in a stage of the second kernel. What is prepared for a group, and for a head, lies in
// memory as it does there. The values wait in the output.
constexpr int SCORES = 0;
constexpr int FROM_START = SCORES + TriangleTile::BYTES;  // D, in float32.
constexpr int TO_END = FROM_START + ROWS * sizeof(float); // D[last] / D
constexpr int VALUES = TO_END + ROWS * sizeof(float);
constexpr int QUERIES = VALUES + ValueTile::BYTES; // In KDA, these two are multiplied by D.
constexpr int KEYS = QUERIES + KeyTile::BYTES;
constexpr int KEYS_TO_END = KEYS + KeyTile::BYTES;        // KDA's keys * D[last] / D
constexpr int LAST_DECAYS = KEYS_TO_END + KeyTile::BYTES; // KDA's D[last], in float32.
static_assert(VALUES == LINEAR_HEAD_BYTES && ROWS == WARP);
static_assert(KEYS_TO_END - QUERIES == LINEAR_GROUP_BYTES(LINEAR_GATED_DELTA));
static_assert(LAST_DECAYS + LINEAR_SIZE * sizeof(float) - QUERIES ==
              LINEAR_GROUP_BYTES(LINEAR_KDA));

template <LinearRule RULE>
struct Prepared {
    static constexpr int GROUP_BYTES = LINEAR_GROUP_BYTES(RULE);
    static constexpr int STAGE_BYTES = QUERIES + GROUP_BYTES;
    static constexpr int STAGES = RULE == LINEAR_KDA ? 3 : 4; // Every GPU has room for these.

    __device__ static size_t chunk_bytes(const LinearArguments &job) {
        return LINEAR_CHUNK_BYTES(RULE, job.layout.shape);
    }
    __device__ static char *of_group(const LinearArguments &job, int chunk, int group) {
        return job.chunks + chunk * chunk_bytes(job) + group * GROUP_BYTES;
    }
    __device__ static char *of_head(const LinearArguments &job, int chunk, int head) {
        return of_group(job, chunk, job.layout.shape.groups) + head * LINEAR_HEAD_BYTES;
    }
};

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
    if (offset == 0 && lane.is_live && (job.saves_values || input != LINEAR_VALUE)) {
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

// A group's queries and keys, and the products of each with the keys: the queries' as
// [later][earlier], and the keys' as [earlier][later].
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

// KDA's products. Between two tokens each key decays by D[later] / D[earlier], which the tensor
// cores need as a factor for each token, and 1 / D may overflow. So the chunk is halved again and
// again, and a pair's decay is cut where they part, which leaves neither factor above 1.
struct KeyDecays {
    float logs[ROWS][LINEAR_SIZE + 8]; // Of D.

    __device__ void read(const LinearArguments &job, const DeltaChunk &chunk, int head) {
        constexpr int COUNT = ROWS / PREPARING_WARPS;
        int first = threadIdx.x / WARP * COUNT;
        int last = chunk.sequence.row_count - chunk.offset - 1;
        int start = chunk.sequence.first_row + chunk.offset;
        float4 own[COUNT];
        job.key_log_decays(
            head, [&](int i) { return start + min(first + i, last); }, own);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            store_four(FORMAT_F32, logs[first + i], 4 * (threadIdx.x % WARP),
                       first + i <= last ? own[i] : float4{});
        }
        __syncthreads();
        if (threadIdx.x < LINEAR_SIZE) {
#pragma unroll
            for (int row = 1; row < ROWS; row++) {
                logs[row][threadIdx.x] += logs[row - 1][threadIdx.x];
            }
        }
        __syncthreads();
    }

    // A warp has the pairs of one square of 16 tokens that part in halves of one size.
    __device__ void multiply(GroupChunk &group) const {
#pragma unroll 1
        for (int task = threadIdx.x / WARP; task < 11; task += PREPARING_WARPS) {
            int half = (1 << task / 2) / 2; // 0 stands for a token with itself.
            int earlier = task % 2 * 16;
            int later = half == 16 ? 16 : earlier;
            float sums[2][8] = {};
#pragma unroll 2
            for (int key = 0; key < LINEAR_SIZE; key += 16) {
                uint32_t operands[2][4];
                uint32_t keys[4];
                cut(group, half, earlier, key, operands);
                memcpy(keys, operands[LINEAR_KEY], sizeof keys);
                if (later != earlier) {
                    cut(group, half, later, key, operands);
                }
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    mma_m16n8k16<FORMAT_F16>(&sums[i / 2][i % 2 * 4], operands[i / 2], keys[i % 2],
                                             keys[i % 2 + 2]);
                }
            }
#pragma unroll
            for (int i = 0; i < 8; i++) {
                int row = later + row_of_sum(i);
                int column = earlier + column_of_sum(i);
                if (row >= column && (row ^ column) >= half && (row ^ column) < max(2 * half, 1)) {
                    group.products[LINEAR_QUERY][row][column] = sums[LINEAR_QUERY][i];
                    group.products[LINEAR_KEY][column][row] = sums[LINEAR_KEY][i];
                }
            }
        }
        __syncthreads();
    }

    // One row of what the second kernel multiplies the state by, by a warp.
    __device__ void prepare(const GroupChunk &group, int row, char *prepared) const {
        int key = 4 * (threadIdx.x % WARP);
        int place = KeyTile{0}.address(row, key / 8);
        auto write = [&](int tile, LinearInput input, float4 factors) {
            store_four(FORMAT_F16, prepared + tile - QUERIES + place, key % 8,
                       load_four(FORMAT_F16, group.tiles[input] + place, key % 8) * factors);
        };
        auto exponential = [](float log) { return __expf(log); };
        float4 own = load_four(FORMAT_F32, logs[row], key);
        float4 from_start = each_of(own, exponential);
        write(QUERIES, LINEAR_QUERY, from_start);
        write(KEYS, LINEAR_KEY, from_start);
        write(KEYS_TO_END, LINEAR_KEY,
              each_of(load_four(FORMAT_F32, logs[ROWS - 1], key) - own, exponential));
        if (row == ROWS - 1) {
            store_four(FORMAT_F32, prepared + LAST_DECAYS - QUERIES, key, from_start);
        }
    }

  private:
    // Sixteen tokens' queries and keys, each decayed between its token and the cut.
    __device__ void cut(const GroupChunk &group, int half, int first_row, int first_key,
                        uint32_t (&operands)[2][4]) const {
        int lane = threadIdx.x % WARP;
        int place = KeyTile{0}.address(first_row + lane % 16, first_key / 8 + lane / 16);
        uint4 inputs[] = {ldmatrix<false>(shared_address(group.tiles[LINEAR_QUERY]) + place),
                          ldmatrix<false>(shared_address(group.tiles[LINEAR_KEY]) + place)};
        memcpy(operands, inputs, sizeof inputs);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = first_row + row_of_sum(2 * i);
            int key = first_key + column_of_sum(2 * i);
            int before_cut = half == 0 ? row : (row | (half - 1)) & ~half;
            float2 own = *reinterpret_cast<const float2 *>(&logs[row][key]);
            float2 other = *reinterpret_cast<const float2 *>(&logs[before_cut][key]);
            uint32_t factors = pack_pair(FORMAT_F16, __expf(-fabsf(own.x - other.x)),
                                         __expf(-fabsf(own.y - other.y)));
#pragma unroll
            for (uint32_t(&operand)[4] : operands) {
                asm("mul.f16x2 %0, %0, %1;" : "+r"(operand[i]) : "r"(factors));
            }
        }
    }
};

// One head's triangles, each by one warp. A lane has one token's step, and its column of them.
// Decays are divided as logs, since D itself may underflow.
template <Format FORMAT>
class HeadChunk {
  public:
    __device__ HeadChunk(const LinearArguments &job, const DeltaChunk &chunk, int head,
                         char *prepared)
        : prepared(prepared), lane(threadIdx.x % WARP),
          skip(job.skips != nullptr ? job.skips[head] : 0) {
        int offset = chunk.offset + lane;
        int row = chunk.sequence.first_row + min(offset, chunk.sequence.row_count - 1);
        HeadDecay decay = job.head_decay(head);
        step = job.step_of(decay, job.step_number(row, LINEAR_STEP, head),
                           job.is_delta ? job.step_number(row, LINEAR_BETA, head) : 0);
        step = offset < chunk.sequence.row_count ? step : LinearStep{};
        for (int distance = 1; distance < WARP; distance *= 2) {
            float before = __shfl_up_sync(ALL_LANES, step.log_decay, distance);
            step.log_decay += lane >= distance ? before : 0;
        }
    }

    __device__ void score(const GroupChunk &group, bool is_delta) const {
        float weight = is_delta ? 1 : step.strength;
        reinterpret_cast<float *>(prepared + FROM_START)[lane] = expf(step.log_decay);
        reinterpret_cast<float *>(prepared + TO_END)[lane] = decay_to(ROWS - 1, weight);
#pragma unroll 8
        for (int row = 0; row < ROWS; row++) {
            float score = decay_to(row, group.products[LINEAR_QUERY][row][lane] * weight);
            store(row, lane, row == lane ? score + skip : score);
        }
    }

    // The decays factor out of the system, so it is solved without them.
    __device__ void invert(const GroupChunk &group) const {
        float missing[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            missing[row] = row == lane ? 1 : 0;
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            float solved = __shfl_sync(ALL_LANES, step.strength, row) * missing[row];
            store(row, ROWS + lane, decay_to(row, solved));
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

    __device__ float decay_to(int row, float value) const {
        float later = __shfl_sync(ALL_LANES, step.log_decay, row);
        return row >= lane ? value * __expf(later - step.log_decay) : 0;
    }

    __device__ void store(int row, int column, float value) const {
        char *eight = prepared + row / 8 * TriangleTile{0}.address(8, 0) +
                      TriangleTile{0}.address(row % 8, column / 8);
        reinterpret_cast<uint16_t *>(eight)[column % 8] = pack_pair(FORMAT, value, 0);
    }
};

// A block has one group's queries and keys, or as many channels of the values.
template <Format FORMAT, LinearRule RULE>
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
    char *prepared = Prepared<RULE>::of_group(job, blockIdx.x, group);
    int warp = threadIdx.x / WARP;
    if constexpr (RULE == LINEAR_KDA) {
        __shared__ __align__(16) KeyDecays decays;
        decays.read(job, chunk, group);
        decays.multiply(shared);
        // The first two warps have the triangles.
        for (int row = warp - 2; row >= 0 && row < ROWS; row += PREPARING_WARPS - 2) {
            decays.prepare(shared, row, prepared);
        }
    } else {
        for (int i = threadIdx.x; i < sizeof shared.tiles / sizeof(uint4);
             i += PREPARING_WARPS * WARP) {
            reinterpret_cast<uint4 *>(prepared)[i] =
                reinterpret_cast<const uint4 *>(shared.tiles)[i];
        }
        shared.multiply<FORMAT>();
    }
    int members = linear_group_heads(&shape);
#pragma unroll 1
    for (int task = warp; task < (job.is_delta ? 2 : 1) * members; task += PREPARING_WARPS) {
        int index = linear_head(&job.layout, group, task % members);
        HeadChunk<FORMAT> head(job, chunk, index, Prepared<RULE>::of_head(job, blockIdx.x, index));
        if (task < members) {
            head.score(shared, job.is_delta);
        } else {
            head.invert(shared);
        }
    }
}

// A warp has 16 of the state's values, as the rows of its tiles. Their columns are keys in the
// state, and tokens in all else.
template <Format FORMAT, LinearRule RULE>
struct StateSlice {
    static constexpr bool IS_DELTA = RULE != LINEAR_MAMBA2;
    static constexpr bool IS_KDA = RULE == LINEAR_KDA;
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
        auto floats = [&](int offset) { return reinterpret_cast<const float *>(stage + offset); };
        auto decay = [&](int offset, int i) {
            return IS_KDA ? 1 : floats(offset)[column_of_sum(i)];
        };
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
                missing[i] = written[i] - decay(FROM_START, i) * recalled[i];
                written[i] = 0;
            }
            add_triangle(written, missing, TriangleTile{start + SCORES}, ROWS);
        }
        Tokens kept;
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++) {
            outputs[i] *= decay(FROM_START, i);
            kept[i] = written[i] * decay(TO_END, i);
        }
        add_triangle(outputs, written, TriangleTile{start + SCORES}, 0);
#pragma unroll
        for (int i = 0; i < LINEAR_SIZE / 2; i++) {
            sums[i] *=
                IS_KDA ? floats(LAST_DECAYS)[column_of_sum(i)] : floats(FROM_START)[ROWS - 1];
        }
#pragma unroll
        for (int token = 0; token < ROWS; token += 16) {
            pack_operand<FORMAT>(&kept[token / 2], operand);
#pragma unroll
            for (int key = 0; key < LINEAR_SIZE; key += 16) {
                warp_mma<FORMAT, true>(&sums[key / 2], operand,
                                       KeyTile{start + (IS_KDA ? KEYS_TO_END : KEYS)}, token, key);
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
template <Format FORMAT, LinearRule RULE>
__global__ void __launch_bounds__(SCANNING_THREADS, 2)
    scan_chunks(const __grid_constant__ LinearArguments job) {
    using Own = Prepared<RULE>;
    constexpr int STAGES = Own::STAGES;
    extern __shared__ __align__(128) char stages[];
    pdl_launch_dependents();
    const LinearShape &shape = job.layout.shape;
    int head = blockIdx.y;
    int first_chunk = job.plan.prefills[blockIdx.z];
    AttentionSequence sequence = job.plan.chunks[first_chunk].sequence;
    int count = DIVIDE_UP(sequence.row_count, ROWS);
    int first_value = blockIdx.x * SLICE + threadIdx.x / WARP * 16;
    float *stored = job.head_state(sequence, head);
    StateSlice<FORMAT, RULE> state = {};
    if (StateLayer::has_history(sequence)) {
        state.for_each(shape, first_value, [&](float &sum, int index) { sum = stored[index]; });
    }
    uint16_t *output = static_cast<uint16_t *>(job.output) +
                       size_t(sequence.first_row) * job.output_width() + head * shape.value_size;
    auto has = [&](int row, int value) {
        return row < sequence.row_count && value < shape.value_size;
    };
    const char *group_source = Own::of_group(job, first_chunk, linear_group(&job.layout, head));
    const char *head_source = Own::of_head(job, first_chunk, head);
    auto load = [&](int chunk) {
        uint32_t stage = shared_address(stages) + chunk % STAGES * Own::STAGE_BYTES;
        if (chunk < count) {
            size_t skipped = chunk * Own::chunk_bytes(job);
            load_prepared<Own::GROUP_BYTES>(stage + QUERIES, group_source + skipped);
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
        state.absorb(stages + chunk % STAGES * Own::STAGE_BYTES, outputs);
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

template <Format FORMAT, LinearRule RULE>
void launch_in(Gpu *gpu, const LinearArguments &job) {
    const LinearShape &shape = job.layout.shape;
    int parts = shape.groups + DIVIDE_UP(shape.heads * shape.value_size, 2 * LINEAR_SIZE);
    launch(gpu, prepare_chunks<FORMAT, RULE>,
           {dim3(job.plan.chunk_count, parts), PREPARING_WARPS * WARP}, job);
    dim3 slices(DIVIDE_UP(shape.value_size, SLICE), shape.heads, job.plan.prefill_count);
    launch(gpu, scan_chunks<FORMAT, RULE>,
           {slices, SCANNING_THREADS, Prepared<RULE>::STAGES * Prepared<RULE>::STAGE_BYTES}, job);
}

} // namespace

void launch_linear_chunked(Gpu *gpu, const LinearPass *pass) {
    LinearArguments job(gpu, pass);
    if (job.is_kda) {
        launch_in<FORMAT_F16, LINEAR_KDA>(gpu, job);
    } else if (job.is_delta) {
        launch_in<FORMAT_F16, LINEAR_GATED_DELTA>(gpu, job);
    } else if (job.format == FORMAT_F16) {
        launch_in<FORMAT_F16, LINEAR_MAMBA2>(gpu, job);
    } else {
        launch_in<FORMAT_BF16, LINEAR_MAMBA2>(gpu, job);
    }
}
