// The second half of split-KV decoding: averages a sequence's partial outputs, each weighted by its
// softmax denominator.
//
// Shapes: [partials][heads][head_size], weights [partials][heads] -> [rows][heads][head_size]
// Source: Flash-Decoding (Dao et al., 2023).
#include <float.h>

#include "kernels/cuda/attention/flash_attention.cuh"

namespace {

constexpr int MERGE_WARPS = 4;
constexpr int AT_ONCE = ATTENTION_MERGED_AT_ONCE;

// Four columns of a softmax-weighted sum of partial outputs.
struct MergedColumns {
    float best = -FLT_MAX;
    float total = 0;
    float4 sum = {};

    __device__ void add(MergedColumns other) {
        float new_best = fmaxf(best, other.best);
        float shrink = fast_exp2(best - new_best);
        float share = fast_exp2(other.best - new_best);
        sum = sum * shrink + other.sum * share;
        total = total * shrink + other.total * share;
        best = new_best;
    }

    // Each partial counts as a total of 1 under its own weight, which may be minus infinity.
    template <int COUNT>
    __device__ void add(const float (&weights)[COUNT], const float4 (&outputs)[COUNT]) {
        MergedColumns all;
#pragma unroll
        for (float weight : weights) {
            all.best = fmaxf(all.best, weight);
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float share = fast_exp2(weights[i] - all.best);
            all.sum = all.sum + outputs[i] * share;
            all.total += share;
        }
        add(all);
    }

    __device__ MergedColumns from_lane_at(int distance) const {
        auto fetch = [&](float own) { return __shfl_xor_sync(ALL_LANES, own, distance); };
        return {
            fetch(best), fetch(total), {fetch(sum.x), fetch(sum.y), fetch(sum.z), fetch(sum.w)}};
    }
};

// A warp merges one slice of one head, always in the same order.
__global__ void merge_split_kv(const __grid_constant__ AttentionArguments job) {
    pdl_launch_dependents();
    DecodeMerge merge = job.plan.merges[blockIdx.y];
    int head = blockIdx.x * MERGE_WARPS + threadIdx.x / WARP;
    int head_size = job.kv.head_size;
    if (merge.partial_count == 0 || head >= job.query_heads()) {
        if (blockIdx.x + blockIdx.y == 0) {
            pdl_wait();
        }
        return;
    }
    int lane = threadIdx.x % WARP;
    int slice_lanes = WARP / merge.slices;
    for (int start = 4 * slice_lanes * merge.slice; start < head_size; start += 4 * WARP) {
        int column = min(start + 4 * (lane % slice_lanes), head_size - 4);
        MergedColumns merged;
        for (int first = lane / slice_lanes; first < merge.partial_count;
             first += merge.slices * AT_ONCE) {
            uint32_t places[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                int partial = min(first + i * merge.slices, merge.partial_count - 1);
                places[i] = (merge.first_partial + partial) * job.query_heads() + head;
            }
            pdl_wait();
            float weights[AT_ONCE];
            float4 outputs[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                bool is_live = first + i * merge.slices < merge.partial_count;
                weights[i] = is_live ? job.partial_weights[places[i]] : -INFINITY;
                outputs[i] =
                    load_four(FORMAT_F32, job.partial_outputs, places[i] * head_size + column);
            }
            merged.add(weights, outputs);
        }
        for (int distance = slice_lanes; distance < WARP; distance *= 2) {
            merged.add(merged.from_lane_at(distance));
        }
        if (lane < slice_lanes && start + 4 * lane < head_size) {
            size_t place = size_t(merge.row) * job.row_stride + size_t(head) * job.head_stride;
            size_t index = place * head_size + column;
            float4 mean = merged.sum * __frcp_rn(merged.total);
            store_four(job.format, job.output, index,
                       job.gates != nullptr ? mean * load_four(job.format, job.gates, index)
                                            : mean);
        }
    }
}

} // namespace

void launch_merge_split_kv(Gpu *gpu, const AttentionArguments &job) {
    if (job.shape.is_ordered) {
        return;
    }
    dim3 merges(DIVIDE_UP(job.kv.heads * job.shape.group_size, MERGE_WARPS),
                attention_merge_count(&job.shape, gpu->step.most_decodes,
                                      gpu_shares_prefixes(gpu, &job.shape)));
    launch(gpu, merge_split_kv, {merges, MERGE_WARPS * WARP}, job);
}
