// Gated DeltaNet and Mamba-2 a token at a time, from the product to the output. A block reads one
// head's state into its registers while the product is still being made, and writes it back once:
// those bytes are all that a decode costs.
//
// Shapes: product [splits][rows][outputs], state [head][key][value] -> [rows][heads][value]
// Source: kernels/linear_attention.h.
#include "kernels/cuda/ssm/linear_attention.cuh"

namespace {

// A thread has four values of THREAD_KEYS keys. So a block has BANDS threads for each four, and
// half as many threads for values that fill half a warp.
constexpr int THREAD_KEYS = 16;
constexpr int BANDS = LINEAR_SIZE / THREAD_KEYS;
constexpr int CONVOLVED = LINEAR_VALUE + 1; // A warp reads each. The next one has the output.

struct RecurrentArguments : LinearArguments {
    bool takes_prefills;
    bool finishes; // With Gated DeltaNet's norm. Otherwise gated_norm.cu follows.
};

// Every head of a group reads the state of the convolution of its queries, and of its keys. The
// last to have done so replaces it. Gives lane 0 whether that is this one.
__device__ bool is_last_reader(const RecurrentArguments &job, LinearInput input, int head) {
    if (input == LINEAR_VALUE || threadIdx.x % WARP != 0) {
        return true;
    }
    const LinearShape &shape = job.layout.shape;
    unsigned others = linear_group_heads(&shape) - 1;
    int group = blockIdx.y * shape.groups + linear_group(&job.layout, head);
    return atomicInc(&job.readers[2 * group + input], others) == others;
}

__global__ void __launch_bounds__(BANDS *WARP, 2)
    linear_recurrent(const __grid_constant__ RecurrentArguments job) {
    __shared__ __align__(16) float inputs[CONVOLVED][LINEAR_SIZE];
    __shared__ float4 products[2][BANDS][WARP]; // Of the query and the key with each band.
    __shared__ LinearStep shared_step;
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
    int fours = blockDim.x / BANDS;
    int own = threadIdx.x % fours;
    int band = threadIdx.x / fours;
    int first_key = band * THREAD_KEYS;
    int stored_keys = 4 * own < size ? job.layout.shape.key_size - first_key : 0;
    float4 *stored =
        reinterpret_cast<float4 *>(job.head_state(sequence, head) + first_key * size) + own;
    float4 state[THREAD_KEYS];
#pragma unroll
    for (int i = 0; i < THREAD_KEYS; i++) {
        bool has_history = i < stored_keys && StateLayer::has_history(sequence);
        state[i] = has_history ? __ldcs(stored + i * (size / 4)) : float4{};
    }

#pragma unroll 1
    for (int done = 0; done < sequence.row_count; done++) {
        int row = sequence.first_row + done;
        float4 gate = {};
        if (warp < CONVOLVED) {
            LinearInput input = LinearInput(warp);
            LinearLane lane(job.layout, input, head, offset);
            Convolver convolver(job.convolution, sequence, lane.channel,
                                [&](int source) { return job.input(source, lane.column); });
            convolver.seek(done);
            pdl_wait();
            store_four(FORMAT_F32, inputs[warp], offset,
                       job.activate(input, lane, convolver.next()));
            if (done + 1 == sequence.row_count) {
                __syncwarp();
                if (__all_sync(ALL_LANES, is_last_reader(job, input, head)) && lane.is_live) {
                    convolver.save();
                }
            }
        } else {
            pdl_wait();
            if (warp == CONVOLVED && job.finishes) {
                gate = job.gates(row, head, offset);
            }
            if (warp + 1 == blockDim.x / WARP) {
                shared_step = job.step(row, head);
            }
        }
        __syncthreads();

        float4 read = {};
        float4 recalled = {};
#pragma unroll
        for (int i = 0; i < THREAD_KEYS; i++) {
            read = read + state[i] * inputs[LINEAR_QUERY][first_key + i];
            recalled = recalled + state[i] * inputs[LINEAR_KEY][first_key + i];
        }
        products[LINEAR_QUERY][band][own] = read;
        products[LINEAR_KEY][band][own] = recalled;
        __syncthreads();

        float decay = expf(shared_step.log_decay);
        auto total = [&](LinearInput input) {
            float4 sum = {};
#pragma unroll
            for (int other = 0; other < BANDS; other++) {
                sum = sum + products[input][other][own];
            }
            return sum * decay;
        };
        float4 value = load_four(FORMAT_F32, inputs[LINEAR_VALUE], 4 * own);
        float4 delta = (job.is_delta ? value - total(LINEAR_KEY) : value) * shared_step.strength;
        if (warp == CONVOLVED) {
            float4 both = load_four(FORMAT_F32, inputs[LINEAR_QUERY], offset) *
                          load_four(FORMAT_F32, inputs[LINEAR_KEY], offset);
            read = total(LINEAR_QUERY) + delta * warp_reduce(sum_of(both), Add());
            if (job.finishes) {
                job.finish_head(row, head, read, gate);
            } else if (offset < size) {
                store_four(job.format, job.output,
                           size_t(row) * job.output_width() + head * size + offset,
                           job.is_delta ? read : read + value * job.skips[head]);
            }
        }
#pragma unroll
        for (int i = 0; i < THREAD_KEYS; i++) {
            state[i] = state[i] * decay + delta * inputs[LINEAR_KEY][first_key + i];
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < THREAD_KEYS; i++) {
        if (i < stored_keys) {
            __stcs(stored + i * (size / 4), state[i]);
        }
    }
}

} // namespace

void launch_linear_recurrent(Gpu *gpu, const LinearPass *pass, bool finishes) {
    RecurrentArguments job = {{gpu, pass}, !gpu_chunks_deltas(gpu), finishes};
    int fours = job.layout.shape.value_size <= LINEAR_SIZE / 2 ? WARP / 2 : WARP;
    launch(gpu, linear_recurrent,
           {dim3(job.layout.shape.heads, gpu->step.sequence_count), BANDS * fours}, job);
}
