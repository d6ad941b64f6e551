// The end of a mixture of experts (MoE), with a row to a block: the weighted sum of its experts and
// the shared one, which updates the residual. The sum goes by the order of choice, so the result is
// the same each time.
//
// Shapes: [padded rows by expert][hidden], the shared expert's [splits][rows][hidden] -> residual
// Source: Sparsely-gated MoE (Shazeer et al., 2017, arXiv:1701.06538).
#include "kernels/cuda/rowwise/add_rmsnorm.cuh"

namespace {

constexpr int AT_ONCE = 9; // Most models choose eight experts, and may share one more.

struct CombinedRows {
    static constexpr bool ADDS = true;
    const ExpertChoice *choices;
    const uint4 *outputs;
    int32_t *loads;
    int experts;
    int chosen;
    RmsWeights norm;
    SplitKOutput shared; // In no splits if there is none.
    RmsWeights shared_norm;
    const float *gate_logits; // The router's, if it has one for the shared expert's gate.

    __device__ static ExpertChoice *own_choices() {
        __shared__ ExpertChoice own[LAYER_MAX_EXPERTS_PER_TOKEN + 1];
        return own;
    }

    // The choices were complete before the first grouped GEMM let any later kernel start.
    __device__ void prefetch(const ResidualArguments &job) const {
        if (threadIdx.x < chosen) {
            const ExpertChoice &choice = choices[blockIdx.x * chosen + threadIdx.x];
            own_choices()[threadIdx.x] = {0, __ldcg(&choice.place), __ldcg(&choice.weight)};
        }
        norm.prefetch(job.kept_column());
        shared_norm.prefetch(job.kept_column());
        __syncthreads();
    }

    __device__ Eight sum_routed(const ResidualArguments &job, int column) const {
        const ExpertChoice *own = own_choices();
        Eight sum = {};
#pragma unroll 1
        for (int first = 0; first < chosen; first += AT_ONCE) {
            uint4 parts[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                size_t place = own[min(first + i, chosen - 1)].place;
                parts[i] = first + i < chosen ? outputs[(place * job.width + column) / 8] : uint4{};
            }
            sum = sum + sum_eights(job.format, parts,
                                   [&](int i) { return own[min(first + i, chosen - 1)].weight; });
        }
        return sum;
    }

    template <UpdateKind KIND>
    __device__ auto output(const ResidualArguments &job) const {
        for (int expert = threadIdx.x; expert < experts && blockIdx.x == 0; expert += blockDim.x) {
            loads[expert] = 0;
        }
        size_t place = size_t(blockIdx.x) * (experts + 1) + experts;
        float gate_logit = gate_logits != nullptr ? gate_logits[place] : INFINITY;
        auto make_routed = [&] {
            return thread_row(job, [&](int column) { return sum_routed(job, column); });
        };
        auto make_shared = [&] {
            return thread_row(job, [&](int column) {
                return shared.splits > 0 ? shared.load_eight(job.row() + column) : Eight{};
            });
        };
        auto add = [&](auto first, auto second) {
            float gate = sigmoid(gate_logit);
            return thread_row(first.kept + second.kept * gate, [=](int column) {
                return first.find(column) + second.find(column) * gate;
            });
        };
        if constexpr (KIND == UPDATE_PLAIN) {
            auto routed = make_routed();
            return add(routed, make_shared());
        } else {
            auto routed = normed_row<KIND>(job, norm, make_routed);
            return add(routed, normed_row<KIND>(job, shared_norm, make_shared));
        }
    }
};

} // namespace

void launch_combine_experts(Gpu *gpu, const Moe *experts, const void *outputs, int32_t splits,
                            const ResidualUpdate *update) {
    const StepLimits *limits = &gpu->base.limits;
    CombinedRows source = {
        gpu->choices,
        static_cast<const uint4 *>(outputs),
        gpu->expert_loads,
        limits->experts,
        moe_row_members(experts, limits->experts_per_token),
        RmsWeights(experts->norm),
        SplitKOutput(gpu, limits->hidden, splits),
        RmsWeights(experts->shared.norm),
        experts->shared.is_gated && splits > 0 ? gpu->router_logits : nullptr,
    };
    launch_residual(gpu, source, limits->hidden, update,
                    source.norm.weight == nullptr && source.shared_norm.weight == nullptr);
}
