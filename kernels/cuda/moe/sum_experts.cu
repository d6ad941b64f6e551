// The weighted sum of a row's experts, in the order of choice, for a mixture whose result is mapped
// before it joins the residual.
//
// Shapes: [padded rows by expert][width] -> [rows][width]
#include "kernels/cuda/runtime/device.cuh"

namespace {

constexpr int THREADS = 256;

struct SumArguments {
    const int32_t *live_rows;
    const ExpertChoice *choices;
    const void *outputs;
    void *sums;
    int32_t *loads;
    int experts;
    int chosen;
    int width;
    Format format;
};

__global__ void sum_experts(const __grid_constant__ SumArguments job) {
    pdl_launch_dependents();
    pdl_wait();
    for (int expert = threadIdx.x; expert < job.experts && blockIdx.x == 0; expert += THREADS) {
        job.loads[expert] = 0;
    }
    const ExpertChoice *own = job.choices + blockIdx.x * job.chosen;
    int chosen = blockIdx.x < *job.live_rows ? job.chosen : 0;
    for (int column = 4 * threadIdx.x; column < job.width; column += 4 * THREADS) {
        float4 sum = {};
#pragma unroll 8
        for (int i = 0; i < chosen; i++) {
            size_t index = size_t(own[i].place) * job.width + column;
            sum = sum + load_four(job.format, job.outputs, index) * own[i].weight;
        }
        store_four(job.format, job.sums, size_t(blockIdx.x) * job.width + column, sum);
    }
}

} // namespace

void launch_sum_experts(Gpu *gpu, int32_t width, const void *outputs, void *sums) {
    const StepLimits *limits = &gpu->base.limits;
    if (gpu->step.quantized_input == sums) {
        gpu->step.quantized_input = nullptr;
    }
    launch(gpu, sum_experts, {dim3(gpu->step.row_count), THREADS},
           {gpu->step.live_rows, gpu->choices, outputs, sums, gpu->expert_loads, limits->experts,
            limits->experts_per_token, width, gpu->base.activation_format});
}
