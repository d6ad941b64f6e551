// The end of a mixture of experts (MoE), with a row to a block: the weighted sum of its experts and
// the shared one, which updates the residual. The sum goes by the order of choice, so the result is
// the same each time.
//
// Shapes: [padded rows by expert][hidden], the shared expert's [splits][rows][hidden] -> residual
// Source: Sparsely-gated MoE (Shazeer et al., 2017, arXiv:1701.06538).
#include "kernels/cuda/rowwise/add_rmsnorm.cuh"

namespace {

// One that IS_PLAIN has no norm but the next sublayer's.
template <bool IS_PLAIN>
struct CombinedRows {
    const ExpertChoice *choices;
    const void *outputs;
    int32_t *loads;
    int experts;
    int chosen;
    RmsWeights norm;
    SplitKOutput shared; // In no splits if there is none.
    RmsWeights shared_norm;
    const float *gate_logits; // The router's, if it has one for the shared expert's gate.

    __device__ auto updated(const ResidualArguments &job) const {
        for (int expert = threadIdx.x; expert < experts && blockIdx.x == 0; expert += blockDim.x) {
            loads[expert] = 0;
        }
        auto routed_row = [&](int, int column) {
            const ExpertChoice *own = choices + blockIdx.x * chosen;
            float4 sum = {};
#pragma unroll 8
            for (int i = 0; i < chosen; i++) {
                size_t index = size_t(own[i].place) * job.width + column;
                uint2 four = static_cast<const uint2 *>(outputs)[index / 4];
                sum = sum + unpack_four(job.format, four) * own[i].weight;
            }
            return sum;
        };
        auto shared_row = [&](int, int column) {
            return shared.splits > 0 ? shared.load(job.row() + column) : float4{};
        };
        size_t place = size_t(blockIdx.x) * (experts + 1) + experts;
        float gate = gate_logits != nullptr ? sigmoid(gate_logits[place]) : 1;
        auto add = [&](auto first, auto second) {
            return updated_row<IS_PLAIN>(job, [=](int i, int column) {
                return first(i, column) + second(i, column) * gate;
            });
        };
        if constexpr (IS_PLAIN) {
            return add(routed_row, shared_row);
        } else {
            auto routed = normed_row(job, norm, routed_row);
            return add(routed, normed_row(job, shared_norm, shared_row));
        }
    }
};

template <bool IS_PLAIN>
void combine(Gpu *gpu, const Moe *experts, const void *outputs, int splits,
             const ResidualUpdate *update) {
    const StepLimits *limits = &gpu->base.limits;
    CombinedRows<IS_PLAIN> source = {
        gpu->choices,
        outputs,
        gpu->expert_loads,
        limits->experts,
        limits->experts_per_token,
        RmsWeights(experts->norm),
        SplitKOutput(gpu, limits->hidden, splits),
        RmsWeights(experts->shared.norm),
        experts->shared.is_gated ? gpu->router_logits : nullptr,
    };
    launch_residual(gpu, source, limits->hidden, update);
}

} // namespace

void launch_combine_experts(Gpu *gpu, const Moe *experts, const void *outputs, int32_t splits,
                            const ResidualUpdate *update) {
    bool has_norms =
        experts->norm.weight.buffer != nullptr || experts->shared.norm.weight.buffer != nullptr;
    (has_norms || !is_plain(update) ? combine<false> : combine<true>)(gpu, experts, outputs, splits,
                                                                      update);
}
