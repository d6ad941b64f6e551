// Linear attention a token at a time, from the product to the output. A block reads one
// head's state into shared memory while the product is still being made, and writes it back once:
// those bytes are all that a decode costs. So that no load waits for another, each warp fetches one
// of the token's inputs.
//
// Shapes: product [splits][rows][outputs], state [head][key][value] -> [rows][heads][value]
// Source: kernels/linear_attention.h.
#include "kernels/cuda/arch/mma.cuh"
#include "kernels/cuda/ssm/linear_attention.cuh"

namespace {

// A thread has four values of THREAD_KEYS keys. So a block has BANDS threads for each four, and
// half as many threads for values that fill half a warp.
constexpr int THREAD_KEYS = 16;
constexpr int BANDS = LINEAR_SIZE / THREAD_KEYS;

// The warps before this one each convolve the input of their number.
constexpr int OUTPUT_WARP = LINEAR_GATE;
constexpr int STEP_WARPS = BANDS - OUTPUT_WARP - 1; // In a whole block, those after it.
constexpr int STEP_THREADS = STEP_WARPS * WARP;
constexpr int STEP_EIGHTS = LINEAR_MOST_STEP_INPUTS / 8 / STEP_THREADS;

struct RecurrentArguments : LinearArguments {
    // If not NULL, the steps and betas are still to be made of these.
    const uint4 *step_inputs;
    const uint4 *step_weights;
    int step_eights; // In a row of either.
    bool takes_prefills;
    bool finishes; // With a delta rule's norm. Otherwise gated_norm.cu follows.
};

// One token of one head.
struct LinearToken {
    float vectors[OUTPUT_WARP][LINEAR_SIZE];
    float4 products[2][BANDS][WARP]; // Of the query and the key with each band of the state.
    float key_decays[LINEAR_SIZE];   // KDA's.
    float2 steps[STEP_WARPS];        // Parts of the step and the beta, as they are projected.

    template <bool VERIFIES>
    __device__ void convolve(const RecurrentArguments &job, const AttentionSequence &sequence,
                             int done) {
        LinearInput input = LinearInput(threadIdx.x / WARP);
        int offset = 4 * (threadIdx.x % WARP);
        LinearLane lane(job.layout, input, blockIdx.x, offset);
        Convolver convolver(job.convolution, sequence, lane.channel,
                            [&](int row) { return job.input(row, lane.column); });
        convolver.seek(done);
        // To store this, the warp must have finished reading the convolution's state.
        store_four(FORMAT_F32, vectors[input], offset, convolver.carried());
        __syncwarp();
        // Every head of a group reads that of its queries and keys. The last to do so replaces it.
        const LinearShape &shape = job.layout.shape;
        unsigned others = input == LINEAR_VALUE ? 0 : linear_group_heads(&shape) - 1;
        int group = blockIdx.y * shape.groups + linear_group(&job.layout, blockIdx.x);
        bool is_last = done + 1 == sequence.row_count;
        pdl_wait();
        unsigned before = is_last && others > 0 && offset == 0
                              ? atomicInc(&job.readers[2 * group + input], others)
                              : 0;
        store_four(FORMAT_F32, vectors[input], offset, job.activate(input, lane, convolver.next()));
        if (__shfl_sync(ALL_LANES, before, 0) == others && is_last && lane.is_live &&
            (job.saves_values || input != LINEAR_VALUE)) {
            convolver.save();
        }
        if (VERIFIES && lane.is_live) {
            convolver.checkpoint(blockIdx.y);
        }
    }

    // By one warp, of which two lanes count.
    __device__ void read_steps(const RecurrentArguments &job, int row) {
        int lane = threadIdx.x % WARP;
        LinearInput input = lane == 1 && job.is_delta ? LINEAR_BETA : LINEAR_STEP;
        pdl_wait();
        float number = job.step_number(row, input, blockIdx.x);
        if (lane < 2 * STEP_WARPS) {
            reinterpret_cast<float *>(steps)[lane] = lane < 2 ? number : 0;
        }
    }

    __device__ void read_key_decays(const RecurrentArguments &job, int row) {
        float4 logs[1];
        job.key_log_decays(
            blockIdx.x, [&](int) { return row; }, logs);
        store_four(FORMAT_F32, key_decays, 4 * (threadIdx.x % WARP),
                   each_of(logs[0], [](float log) { return expf(log); }));
    }

    // By the STEP_WARPS. With few rows, this takes less time than a GEMM's launch.
    __device__ void project_steps(const RecurrentArguments &job, int row) {
        int thread = threadIdx.x - (OUTPUT_WARP + 1) * WARP;
        auto load = [&](const uint4 *rows, int own_row, uint4(&eights)[STEP_EIGHTS]) {
#pragma unroll
            for (int i = 0; i < STEP_EIGHTS; i++) {
                int index = i * STEP_THREADS + thread;
                eights[i] =
                    index < job.step_eights ? rows[own_row * job.step_eights + index] : uint4{};
            }
        };
        uint4 weights[2][STEP_EIGHTS];
        uint4 inputs[STEP_EIGHTS];
        load(job.step_weights, linear_column(&job.layout, LINEAR_STEP, blockIdx.x), weights[0]);
        load(job.step_weights, linear_column(&job.layout, LINEAR_BETA, blockIdx.x), weights[1]);
        pdl_wait();
        load(job.step_inputs, row, inputs);
        auto multiply = [&](Format format) {
            float4 sums[2] = {};
#pragma unroll
            for (int i = 0; i < 2 * STEP_EIGHTS; i++) {
                uint4 left = weights[i % 2][i / 2];
                uint4 right = inputs[i / 2];
                sums[i % 2] =
                    sums[i % 2] +
                    unpack_four(format, {left.x, left.y}) *
                        unpack_four(format, {right.x, right.y}) +
                    unpack_four(format, {left.z, left.w}) * unpack_four(format, {right.z, right.w});
            }
            return float2{sum_of(sums[0]), sum_of(sums[1])};
        };
        float2 sums = job.format == FORMAT_BF16 ? multiply(FORMAT_BF16) : multiply(FORMAT_F16);
        steps[thread / WARP] = {warp_reduce(sums.x, Add()), warp_reduce(sums.y, Add())};
    }

    __device__ LinearStep step(const RecurrentArguments &job, HeadDecay decay) const {
        float2 sums = {};
#pragma unroll
        for (float2 part : steps) {
            sums = {sums.x + part.x, sums.y + part.y};
        }
        return job.step_of(decay, sums.x, sums.y);
    }

    __device__ float4 total(LinearInput input, int four) const {
        float4 sum = {};
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            sum = sum + products[input][band][four];
        }
        return sum;
    }
};

// With three whole blocks to a multiprocessor, some are always loading while another computes.
template <bool IS_KDA, bool VERIFIES>
__global__ void __launch_bounds__(BANDS *WARP, 3)
    linear_recurrent(const __grid_constant__ RecurrentArguments job) {
    extern __shared__ float4 states[]; // [THREAD_KEYS][thread]
    __shared__ __align__(16) LinearToken token;
    pdl_launch_dependents();
    AttentionSequence sequence = job.sequences[blockIdx.y];
    if (sequence.row_count == 0 || (sequence.row_count > 1 && !job.takes_prefills)) {
        if (blockIdx.y == 0) {
            pdl_wait();
        }
        return;
    }
    int head = blockIdx.x;
    int size = job.layout.shape.value_size;
    int warp = threadIdx.x / WARP;
    int offset = 4 * (threadIdx.x % WARP);
    bool is_whole = blockDim.x == BANDS * WARP;
    int four = threadIdx.x % (is_whole ? WARP : WARP / 2);
    int band = is_whole ? warp : threadIdx.x / (WARP / 2);
    int first_key = band * THREAD_KEYS;
    int stored_keys = 4 * four < size ? job.layout.shape.key_size - first_key : 0;
    auto state = [&](int i) -> float4 & { return states[i * blockDim.x + threadIdx.x]; };
    auto stored = [&, start = job.head_state(sequence, head)](int i) {
        return reinterpret_cast<float4 *>(start + (first_key + i) * size) + four;
    };
#pragma unroll
    for (int i = 0; i < THREAD_KEYS; i++) {
        cp_async(shared_address(&state(i)), stored(i),
                 i < stored_keys && StateLayer::has_history(sequence));
    }
    cp_async_commit();
    HeadDecay head_decay = job.head_decay(head);
    float skip = job.skips != nullptr ? job.skips[head] : 0;

#pragma unroll 1
    for (int done = 0; done < sequence.row_count; done++) {
        int row = sequence.first_row + done;
        float4 weight = {};
        if (warp < OUTPUT_WARP) {
            token.convolve<VERIFIES>(job, sequence, done);
        } else if (IS_KDA && warp == OUTPUT_WARP + 1) {
            token.read_key_decays(job, row);
        } else if (!IS_KDA && warp > OUTPUT_WARP && job.step_inputs != nullptr) {
            token.project_steps(job, row);
        } else if (warp + 1 == blockDim.x / WARP) {
            token.read_steps(job, row);
        }
        if (warp == OUTPUT_WARP && job.finishes) {
            weight = job.output_weight(row, head);
        }
        cp_async_wait<0>();
        __syncthreads();

        auto decayed = [&](int i) {
            return IS_KDA ? state(i) * token.key_decays[first_key + i] : state(i);
        };
        float4 read = {};
        float4 recalled = {};
#pragma unroll
        for (int i = 0; i < THREAD_KEYS; i++) {
            read = read + decayed(i) * token.vectors[LINEAR_QUERY][first_key + i];
            recalled = recalled + decayed(i) * token.vectors[LINEAR_KEY][first_key + i];
        }
        token.products[LINEAR_QUERY][band][four] = read;
        token.products[LINEAR_KEY][band][four] = recalled;
        LinearStep step = token.step(job, head_decay);
        float decay = expf(step.log_decay);
        __syncthreads();

        float4 value = load_four(FORMAT_F32, token.vectors[LINEAR_VALUE], 4 * four);
        float4 written =
            (job.is_delta ? value - token.total(LINEAR_KEY, four) * decay : value) * step.strength;
        bool is_last = done + 1 == sequence.row_count;
#pragma unroll
        for (int i = 0; i < THREAD_KEYS; i++) {
            float4 updated =
                decayed(i) * decay + written * token.vectors[LINEAR_KEY][first_key + i];
            if (!is_last) {
                state(i) = updated;
            } else if (i < stored_keys) {
                __stcs(stored(i), updated);
            }
        }
        if (ptrdiff_t distance =
                VERIFIES ? job.state.to_checkpoint(sequence, blockIdx.y, done) : 0) {
#pragma unroll 4
            for (int i = 0; i < min(THREAD_KEYS, stored_keys); i++) {
                __stcs(stored(i) + distance / 4, state(i));
            }
        }
        if (warp == OUTPUT_WARP) {
            float4 both = load_four(FORMAT_F32, token.vectors[LINEAR_QUERY], offset) *
                          load_four(FORMAT_F32, token.vectors[LINEAR_KEY], offset);
            read = token.total(LINEAR_QUERY, four) * decay +
                   written * warp_reduce(sum_of(both), Add()) + value * skip;
            if (job.finishes) {
                job.finish_head(row, head, read, weight);
            } else if (offset < size) {
                store_four(job.format, job.output,
                           size_t(row) * job.output_width() + head * size + offset, read);
            }
        }
        if (!is_last) {
            __syncthreads();
        }
    }
}

} // namespace

void launch_linear_recurrent(Gpu *gpu, const LinearPass *pass, bool finishes) {
    const GpuMatrix *steps =
        gpu->step_input != nullptr ? gpu_matrix(pass->attention->steps) : nullptr;
    RecurrentArguments job = {
        {gpu, pass},
        static_cast<const uint4 *>(gpu->step_input),
        steps != nullptr ? static_cast<const uint4 *>(steps->segments[0].weights) : nullptr,
        steps != nullptr ? steps->inputs / 8 : 0,
        !gpu_chunks_deltas(gpu) || gpu->step.verifies,
        finishes,
    };
    bool is_whole = job.is_delta || job.layout.shape.value_size > LINEAR_SIZE / 2;
    int threads = BANDS * (is_whole ? WARP : WARP / 2);
    auto plain = job.is_kda ? linear_recurrent<true, false> : linear_recurrent<false, false>;
    auto verifying = job.is_kda ? linear_recurrent<true, true> : linear_recurrent<false, true>;
    launch(gpu, gpu->step.verifies ? verifying : plain,
           {dim3(job.layout.shape.heads, gpu->step.sequence_count), threads,
            int(threads * THREAD_KEYS * sizeof(float4))},
           job);
}
