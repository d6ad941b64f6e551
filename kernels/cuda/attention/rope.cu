// Finishes the QKV GEMM in one pass: each head's RMSNorm, RoPE, the output gates' sigmoids, and the
// write to the KV cache.
//
// Shapes: [rows][the product's heads][head_size] -> queries, gates, and blocks of paged KV
// Source: RoFormer (Su et al., 2021, arXiv:2104.09864).
#include "kernels/cuda/attention/paged_kv.cuh"

namespace {

constexpr int THREADS = 256;

// A row's heads come in this order, but that a gate follows its query.
enum HeadRole {
    ROLE_QUERY,
    ROLE_KEY,
    ROLE_VALUE,
    ROLE_GATE,
    ROLE_COUNT,
};

struct RopeArguments {
    SplitKOutput product;
    KvLayer kv;
    const GpuRow *rows;
    const float *frequencies;
    const float *norm_weights[ROLE_COUNT];
    float epsilons[ROLE_COUNT];
    void *queries;
    void *gates;
    int head_size;
    int pairs;
    int query_heads;
    int gating; // 1 if there are gates, or else 0.
    int first_key;
    int first_value;
    int heads;         // That are written.
    int product_heads; // Fewer, if the keys serve as values.
    int head_lanes;    // A power of two. A lane has two fours of a head.
    RotaryEmbedding rope;
    float query_growth;
    int growth_period;

    __device__ HeadRole role(int head) const {
        if (head < first_key) {
            return head & gating ? ROLE_GATE : ROLE_QUERY;
        }
        return head < first_value ? ROLE_KEY : ROLE_VALUE;
    }
};

// The whole block calls this. The largest heads take two warps.
__device__ float sum_over_head(float value, int lanes) {
    __shared__ float warp_sums[THREADS / WARP];
    value = warp_reduce(value, Add(), min(lanes, WARP));
    if (lanes > WARP) {
        __syncthreads();
        if (threadIdx.x % WARP == 0) {
            warp_sums[threadIdx.x / WARP] = value;
        }
        __syncthreads();
        value += warp_sums[threadIdx.x / WARP ^ 1];
    }
    return value;
}

template <bool IS_SPLIT>
__global__ void __maxnreg__(row_registers(IS_SPLIT))
    rope_and_store_kv(const __grid_constant__ RopeArguments job) {
    __shared__ CosSin cos_sin;
    pdl_launch_dependents();
    GpuRow row = job.rows[blockIdx.x];
    if (row.sequence == GPU_PADDING) {
        return;
    }
    cos_sin.fill(job.frequencies, job.pairs, ROPE_POSITION(job.rope, row.place, threadIdx.x),
                 job.rope.scale);

    int block_heads = THREADS / job.head_lanes;
    int column = 4 * (threadIdx.x % job.head_lanes);
    PairedColumns columns(column, job.head_size / 2, job.pairs);
    for (int first = blockIdx.y * block_heads; first < job.heads;
         first += gridDim.y * block_heads) {
        int head = first + threadIdx.x / job.head_lanes;
        bool is_live = head < job.heads && 2 * column < job.head_size;
        HeadRole role = job.role(head);
        const float *weight = is_live ? job.norm_weights[role] : nullptr;
        float4 weights[2] = {};
        if (weight != nullptr) {
            weights[0] = load_four(FORMAT_F32, weight, columns.low);
            weights[1] = load_four(FORMAT_F32, weight, columns.high);
        }
        int source = role == ROLE_VALUE ? head - job.heads + job.product_heads : head;
        size_t start = (size_t(blockIdx.x) * job.product_heads + source) * job.head_size;
        pdl_wait();

        float4 fours[2] = {};
        auto &[low, high] = fours;
        if (is_live) {
            (IS_SPLIT ? job.product : job.product.unsplit())
                .load(start + columns.low, columns.high - columns.low, fours);
        }
        if (job.norm_weights[ROLE_QUERY] != nullptr) {
            float squares =
                sum_over_head(sum_of_squares(low) + sum_of_squares(high), job.head_lanes);
            if (weight != nullptr) {
                float factor = rsqrtf(squares / job.head_size + job.epsilons[role]);
                low = low * factor * weights[0];
                high = high * factor * weights[1];
            }
        }
        if (!is_live) {
            continue;
        }
        if (role == ROLE_GATE) {
            low = each_of(low, sigmoid);
            high = each_of(high, sigmoid);
        } else if (role != ROLE_VALUE && columns.turn) {
            cos_sin.apply(column, low, high);
        }
        if (role == ROLE_QUERY && job.query_growth != 0) {
            float gain = 1 + job.query_growth * __logf(1 + row.position / job.growth_period);
            low = low * gain;
            high = high * gain;
        }
        if (head < job.first_key) {
            size_t target =
                (size_t(blockIdx.x) * job.query_heads + (head >> job.gating)) * job.head_size;
            void *numbers = role == ROLE_GATE ? job.gates : job.queries;
            store_four(job.product.format, numbers, target + columns.low, low);
            store_four(job.product.format, numbers, target + columns.high, high);
        } else { // The values' heads follow the keys' in a block too.
            const KvLayer &kv = job.kv;
            size_t target =
                kv.index(row.block, KEYS, (head - job.first_key) << kv.halving, row.position);
            store_kv(kv.format, kv.base, target + kv.offset(columns.low), low);
            store_kv(kv.format, kv.base, target + kv.offset(columns.high), high);
        }
    }
}

} // namespace

void launch_rope_and_store_kv(Gpu *gpu, int32_t splits, const Attention *attention) {
    const AttentionSpec &spec = gpu->base.limits.attention[attention->layer];
    int product_heads = attention_product_heads(attention, &spec);
    int first_key = attention_query_stride(attention) * spec.query_heads;
    RopeArguments job = {
        SplitKOutput(gpu, product_heads * spec.head_size, splits),
        KvLayer(gpu, spec),
        gpu_layer_rows(gpu, attention->layer),
        floats_of(spec.rope.frequencies),
        {floats_of(attention->query_norm.weight), floats_of(attention->key_norm.weight),
         floats_of(attention->value_norm.weight)},
        {attention->query_norm.epsilon, attention->key_norm.epsilon, attention->value_norm.epsilon},
        view_address(attention->queries),
        view_address(attention->gates),
        spec.head_size,
        turning_pairs(spec.rope),
        spec.query_heads,
        attention_query_stride(attention) - 1,
        first_key,
        first_key + spec.kv_heads,
        first_key + (attention->kv_source != KV_SHARED ? 2 * spec.kv_heads : 0),
        product_heads,
        gpu_attention_shape(gpu, attention->layer)->padded_head_size / 8,
        spec.rope,
        attention->query_growth,
        attention->growth_period,
    };
    // Few rows spread their heads over several blocks, and finish in one trip to memory.
    int rows = gpu->step.row_count;
    int blocks = rows <= 2 * gpu->device->multiprocessors
                     ? DIVIDE_UP(job.heads * job.head_lanes, THREADS)
                     : 1;
    launch(gpu, splits > 1 ? rope_and_store_kv<true> : rope_and_store_kv<false>,
           {dim3(rows, blocks), THREADS}, job);
}
