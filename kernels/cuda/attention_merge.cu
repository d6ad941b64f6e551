// Joins the partial results of the decodes whose keys were shared out among several teams.
#include <float.h>

#include "kernels/cuda/attention.cuh"

namespace {

constexpr int MERGE_WARPS = 4;

// Four columns of a softmax-weighted sum of partial outputs.
struct MergedColumns {
    float best = -FLT_MAX;
    float total = 0;
    float4 sum = {};

    __device__ void add(MergedColumns other) {
        float new_best = fmaxf(best, other.best);
        float shrink = power_of_two(best - new_best);
        float share = power_of_two(other.best - new_best);
        sum = sum * shrink + other.sum * share;
        total = total * shrink + other.total * share;
        best = new_best;
    }

    __device__ MergedColumns from_lane_at(int distance) const {
        auto fetch = [&](float own) { return __shfl_xor_sync(ALL_LANES, own, distance); };
        return {
            fetch(best), fetch(total), {fetch(sum.x), fetch(sum.y), fetch(sum.z), fetch(sum.w)}};
    }
};

// A warp merges one slice of one head, always in the same order.
__global__ void merge_partials(const __grid_constant__ AttentionArguments job) {
    release_successor();
    DecodeMerge merge = job.plan.merges[blockIdx.y];
    int head = blockIdx.x * MERGE_WARPS + threadIdx.x / WARP;
    int head_size = job.kv.head_size;
    bool has_work = merge.partial_count > 0 && head < job.query_heads();
    if (has_work || blockIdx.x + blockIdx.y == 0) {
        await_predecessors();
    }
    if (!has_work) {
        return;
    }
    int lane = threadIdx.x % WARP;
    int slice_lanes = WARP / merge.slices;
    for (int start = 4 * slice_lanes * merge.slice; start < head_size; start += 4 * WARP) {
        int column = min(start + 4 * (lane % slice_lanes), head_size - 4);
        MergedColumns merged;
        for (int first = lane / slice_lanes; first < merge.partial_count;
             first += merge.slices * ATTENTION_MERGED_AT_ONCE) {
            MergedColumns partials[ATTENTION_MERGED_AT_ONCE];
#pragma unroll
            for (int i = 0; i < ATTENTION_MERGED_AT_ONCE; i++) {
                int partial = min(first + i * merge.slices, merge.partial_count - 1);
                size_t place = size_t(merge.first_partial + partial) * job.query_heads() + head;
                partials[i] = {
                    job.partial_weights[place], 1,
                    load_four(FORMAT_F32, job.partial_outputs, place * head_size + column)};
            }
#pragma unroll
            for (int i = 0; i < ATTENTION_MERGED_AT_ONCE; i++) {
                bool is_live = first + i * merge.slices < merge.partial_count;
                merged.add({is_live ? partials[i].best : -INFINITY, 1, partials[i].sum});
            }
        }
        for (int distance = slice_lanes; distance < WARP; distance *= 2) {
            merged.add(merged.from_lane_at(distance));
        }
        if (lane < slice_lanes && start + 4 * lane < head_size) {
            size_t place = size_t(merge.row) * job.row_stride + size_t(head) * job.head_stride;
            store_four(job.format, job.output, place * head_size + column,
                       merged.sum * (1 / merged.total));
        }
    }
}

} // namespace

void launch_merge_partials(Gpu *gpu, const AttentionArguments &job) {
    if (job.shape.is_ordered) {
        return;
    }
    dim3 merges(DIVIDE_UP(gpu->limits.query_heads, MERGE_WARPS),
                attention_merge_count(&job.shape, gpu->step.row_count));
    launch(gpu, merge_partials, {merges, MERGE_WARPS * WARP}, job);
}
