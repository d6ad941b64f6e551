// Pools a sequence's rows and runs its head, with a sequence to a block. Only the finished vectors
// cross the bus, straight to pinned host memory.
//
// Shapes: [rows][hidden] activations -> [pools][pooled_width] float32
#include "kernels/cuda/runtime/device.cuh"

namespace {

constexpr int THREADS = POOLING_MAX_WIDTH / 8;

struct DenseArguments {
    const float *weights;
    const float *bias;
    const float *norm_weight;
    const float *norm_bias;
    float epsilon;
    int outputs;
    DenseActivation activation;
};

struct PoolArguments {
    const StepPool *pools;
    const uint4 *input;
    float *earlier;
    float *results;
    Format format;
    int hidden;
    bool takes_max;
    int layer_count;
    DenseArguments layers[POOLING_MAX_LAYERS];

    __device__ float neutral() const {
        return takes_max ? -INFINITY : 0;
    }
    // A NaN stays one.
    __device__ float join(float pooled, float value) const {
        return !takes_max ? pooled + value : value > pooled || isnan(value) ? value : pooled;
    }
};

// Teams of threads take rows by turns. Returns how many teams have left a row in `partial`.
__device__ int pool_by_teams(const PoolArguments &job, const StepPool &pool, float *partial) {
    int eights = job.hidden / 8;
    int teams = min(THREADS / eights, pool.row_count);
    int team = threadIdx.x / eights;
    if (team >= teams) {
        return teams;
    }
    const uint4 *first = job.input + size_t(pool.first_row) * eights + threadIdx.x % eights;
    auto join = [&](float4 left, float4 right) {
        return float4{job.join(left.x, right.x), job.join(left.y, right.y),
                      job.join(left.z, right.z), job.join(left.w, right.w)};
    };
    Eight pooled = Eight::unpack(job.format, first[size_t(team) * eights]);
#pragma unroll 4
    for (int row = team + teams; row < pool.row_count; row += teams) {
        Eight next = Eight::unpack(job.format, first[size_t(row) * eights]);
        pooled = {join(pooled.low, next.low), join(pooled.high, next.high)};
    }
    pooled.store(partial + 8 * threadIdx.x);
    return teams;
}

__device__ float activate(DenseActivation activation, float value) {
    return activation == DENSE_TANH                ? tanhf(value)
           : activation == DENSE_GELU              ? value * normcdff(value)
           : activation == DENSE_SILU              ? value / (1 + expf(-value))
           : activation == DENSE_RELU && value < 0 ? 0
                                                   : value;
}

// A warp takes one output at a time.
__device__ void run_dense(const DenseArguments &layer, int inputs, const float *input,
                          float *output) {
    for (int row = threadIdx.x / WARP; row < layer.outputs; row += THREADS / WARP) {
        const float *weights = layer.weights + size_t(row) * inputs;
        float sum = 0;
#pragma unroll 8
        for (int i = threadIdx.x % WARP; i < inputs; i += WARP) {
            sum += weights[i] * input[i];
        }
        sum = warp_reduce(sum, Add()) + (layer.bias != nullptr ? layer.bias[row] : 0);
        if (threadIdx.x % WARP == 0) {
            output[row] = activate(layer.activation, sum);
        }
    }
}

__device__ void layer_norm(const DenseArguments &layer, float *vector) {
    float sum = 0;
    float squares = 0;
    for (int i = threadIdx.x; i < layer.outputs; i += THREADS) {
        sum += vector[i];
    }
    float mean = block_reduce(sum, Add()) / layer.outputs;
    for (int i = threadIdx.x; i < layer.outputs; i += THREADS) {
        squares += (vector[i] - mean) * (vector[i] - mean);
    }
    float factor = rsqrtf(block_reduce(squares, Add()) / layer.outputs + layer.epsilon);
    for (int i = threadIdx.x; i < layer.outputs; i += THREADS) {
        vector[i] = (vector[i] - mean) * factor * layer.norm_weight[i] + layer.norm_bias[i];
    }
}

__global__ void __launch_bounds__(THREADS) pool_rows(const __grid_constant__ PoolArguments job) {
    extern __shared__ float4 vectors[]; // [2][POOLING_MAX_WIDTH] numbers
    float *vector = reinterpret_cast<float *>(vectors);
    float *spare = vector + POOLING_MAX_WIDTH;
    StepPool pool = job.pools[blockIdx.x];
    pdl_wait();
    int teams = pool_by_teams(job, pool, spare);
    __syncthreads();
    float *earlier = job.earlier + size_t(pool.slot) * job.hidden;
    for (int i = threadIdx.x; i < job.hidden; i += THREADS) {
        float pooled = pool.earlier_rows > 0 ? earlier[i] : job.neutral();
        for (int team = 0; team < teams; team++) {
            pooled = job.join(pooled, spare[team * job.hidden + i]);
        }
        earlier[i] = pooled;
        vector[i] = job.takes_max ? pooled : pooled / (pool.earlier_rows + pool.row_count);
    }
    if (!pool.finishes) {
        return;
    }
    int width = job.hidden;
    for (int i = 0; i < job.layer_count; i++) {
        const DenseArguments &layer = job.layers[i];
        __syncthreads();
        run_dense(layer, width, vector, spare);
        __syncthreads();
        if (layer.norm_weight != nullptr) {
            layer_norm(layer, spare);
        }
        float *input = vector;
        vector = spare;
        spare = input;
        width = layer.outputs;
    }
    for (int i = threadIdx.x; i < width; i += THREADS) {
        job.results[size_t(blockIdx.x) * width + i] = vector[i];
    }
}

} // namespace

void launch_pool(Gpu *gpu, const void *input, const PoolingHead *head) {
    PoolArguments job = {
        gpu->step.pools,
        static_cast<const uint4 *>(input),
        static_cast<float *>(view_address(head->earlier)),
        gpu_staging(gpu)->pooled,
        gpu->base.activation_format,
        gpu->base.limits.hidden,
        head->takes_max,
        head->layer_count,
        {},
    };
    for (int i = 0; i < head->layer_count; i++) {
        const DenseLayer &layer = head->layers[i];
        job.layers[i] = {floats_of(layer.weights),
                         floats_of(layer.bias),
                         floats_of(layer.norm.weight),
                         floats_of(layer.norm.bias),
                         layer.norm.epsilon,
                         layer.outputs,
                         layer.activation};
    }
    launch(gpu, pool_rows,
           {dim3(gpu->step.pool_count), THREADS, 2 * POOLING_MAX_WIDTH * sizeof(float)}, job);
}
