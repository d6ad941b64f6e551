// Delta attention a token at a time, from the convolution to the gated norm. A head's state is read
// into registers once, and written back once: its bytes are all that a decode costs.
#include "kernels/cuda/delta.cuh"

namespace {

constexpr int WARP_KEYS = DELTA_SIZE / DELTA_WARPS;

// A warp holds some of the state's keys, and a lane four of their values.
__global__ void __launch_bounds__(DELTA_THREADS, 2)
    step_deltas(const __grid_constant__ DeltaArguments job) {
    __shared__ __align__(16) float inputs[DELTA_INPUTS][DELTA_SIZE]; // The decay, not its log.
    __shared__ float4 products[2][DELTA_WARPS][WARP];                // Of the query and the key.
    release_successor();
    AttentionSequence sequence = job.sequences[blockIdx.x];
    int warp = threadIdx.x / WARP;
    int lane = threadIdx.x % WARP;
    if (sequence.row_count == 0 || (sequence.row_count > 1 && job.is_chunked)) {
        if (blockIdx.x == 0) {
            await_predecessors();
        }
        return;
    }
    int first_key = warp * WARP_KEYS;
    int own_keys = job.has_channel() ? job.size - first_key : 0;
    auto stored =
        reinterpret_cast<float4 *>(job.head_state(sequence) + first_key * job.size) + lane;
    float4 state[WARP_KEYS];
#pragma unroll
    for (int i = 0; i < WARP_KEYS; i++) {
        bool is_loaded = i < own_keys && StateLayer::has_history(sequence);
        state[i] = is_loaded ? __ldcs(stored + i * job.size / 4) : float4{};
    }
    await_predecessors();

#pragma unroll 1
    for (int offset = 0; offset < sequence.row_count; offset++) {
        int row = sequence.first_row + offset;
        float beta = job.beta(row);
        float4 weight = {};
        // A reader that lasted would take the state's registers.
        if (warp < DELTA_INPUTS) {
            DeltaReader reader(job, sequence, DeltaInput(warp));
            reader.seek(offset);
            float4 four = reader.next();
            if (warp == LOG_DECAY) {
                four = each_of(four, [](float value) { return expf(value); });
            }
            store_four(FORMAT_F32, inputs[warp], job.channel(), four);
            if (offset + 1 == sequence.row_count) {
                reader.save();
            }
        } else if (warp == DELTA_INPUTS) {
            weight = job.output_weight(row);
        }
        __syncthreads();

        float4 read = {};
        float4 recalled = {};
#pragma unroll
        for (int i = 0; i < WARP_KEYS; i++) {
            state[i] = state[i] * inputs[LOG_DECAY][first_key + i];
            read = read + state[i] * inputs[QUERY][first_key + i];
            recalled = recalled + state[i] * inputs[KEY][first_key + i];
        }
        products[QUERY][warp][lane] = read;
        products[KEY][warp][lane] = recalled;
        __syncthreads();

        auto total = [&](DeltaInput input) {
            float4 sum = {};
#pragma unroll
            for (int other = 0; other < DELTA_WARPS; other++) {
                sum = sum + products[input][other][lane];
            }
            return sum;
        };
        auto own = [&](DeltaInput input) {
            return load_four(FORMAT_F32, inputs[input], job.channel());
        };
        float4 delta = (own(VALUE) - total(KEY)) * beta;
#pragma unroll
        for (int i = 0; i < WARP_KEYS; i++) {
            state[i] = state[i] + delta * inputs[KEY][first_key + i];
        }
        if (warp == DELTA_INPUTS) {
            float overlap = warp_reduce(sum_of(own(QUERY) * own(KEY)), Add());
            job.finish(row, total(QUERY) + delta * overlap, weight);
        }
        if (offset + 1 < sequence.row_count) {
            __syncthreads();
        }
    }
#pragma unroll
    for (int i = 0; i < WARP_KEYS; i++) {
        if (i < own_keys) {
            __stcs(stored + i * job.size / 4, state[i]);
        }
    }
}

} // namespace

void launch_delta_steps(Gpu *gpu, const DeltaAttention *attention, void *output) {
    DeltaArguments job(gpu, attention, output);
    launch(gpu, step_deltas, {dim3(gpu->step.sequence_count, job.heads), DELTA_THREADS}, job);
}
