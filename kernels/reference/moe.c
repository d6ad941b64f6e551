#include <float.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "kernels/reference/operations.h"

static int32_t routed_count(const Moe *experts) {
    return experts->down->count - experts->shared.is_member;
}

static void score(const Moe *experts, const float *logits, double *scores) {
    int32_t count = routed_count(experts);
    double best = -INFINITY;
    for (int32_t i = 0; i < count; i++) {
        scores[i] = logits[i];
        best = fmax(best, scores[i]);
    }
    double total = 0;
    for (int32_t i = 0; i < count; i++) {
        total += exp(scores[i] - best);
    }
    for (int32_t i = 0; i < count; i++) {
        bool is_softmax = experts->scoring == SCORING_SOFTMAX;
        scores[i] = is_softmax ? exp(scores[i] - best) / total : sigmoid(scores[i]);
    }
}

// Whether fewer than `chosen` of the `count` rank before it.
static bool is_chosen(const double *ranks, int32_t count, int32_t chosen, int32_t index) {
    int32_t before = 0;
    for (int32_t i = 0; i < count && before < chosen; i++) {
        before += ranks[i] > ranks[index] || (ranks[i] == ranks[index] && i < index);
    }
    return before < chosen;
}

// A NaN ranks last but for the experts of groups that are not chosen.
static void rank(const Moe *experts, const double *scores, double *ranks) {
    const float *bias = view_address(experts->bias);
    int32_t count = routed_count(experts);
    for (int32_t i = 0; i < count; i++) {
        ranks[i] = fmax(scores[i] + (bias != NULL ? bias[i] : 0), -FLT_MAX);
    }
    if (experts->groups <= 1) {
        return;
    }
    int32_t size = count / experts->groups;
    double worths[LAYER_MAX_EXPERT_GROUPS] = {0};
    for (int32_t i = 0; i < count; i++) {
        worths[i / size] += is_chosen(ranks + i - i % size, size, 2, i % size) ? ranks[i] : 0;
    }
    for (int32_t i = 0; i < count; i++) {
        ranks[i] = is_chosen(worths, experts->groups, experts->chosen_groups, i / size) ? ranks[i]
                                                                                        : -INFINITY;
    }
}

static void run_member(const Moe *experts, int32_t member, const float *input, float *output) {
    const Matrix *down = host_member(experts->down, member);
    float *gated = memory_allocate(experts->gate_up->member.outputs, sizeof *gated);
    row_project_all(host_member(experts->gate_up, member), input, gated);
    if (experts->activation == ACTIVATION_NONE) {
        row_glu(experts->glu, gated, down->inputs, gated);
    }
    for (int32_t i = 0; i < down->inputs; i++) {
        gated[i] = (float)row_activation(experts->activation, gated[i]);
    }
    row_project_all(down, gated, output);
    free(gated);
}

static void sum_experts(const StepLimits *limits, const Moe *experts, const float *logits,
                        const float *input, float *output) {
    const float *own_scales = view_address(experts->expert_scales);
    double scores[LAYER_MAX_EXPERTS];
    double ranks[LAYER_MAX_EXPERTS];
    score(experts, logits, scores);
    rank(experts, scores, ranks);
    int32_t width = experts->down->member.outputs;
    double *sums = memory_allocate(width, sizeof *sums);
    double total = experts->epsilon;
    for (int32_t expert = 0; expert < limits->experts; expert++) {
        if (!is_chosen(ranks, limits->experts, limits->experts_per_token, expert)) {
            continue;
        }
        total += scores[expert];
        double weight = scores[expert] * (own_scales != NULL ? own_scales[expert] : 1);
        run_member(experts, expert, input, output);
        for (int32_t i = 0; i < width; i++) {
            sums[i] += weight * output[i];
        }
    }
    for (int32_t i = 0; i < width; i++) {
        output[i] = (float)(experts->scale * sums[i] / (experts->renormalizes ? total : 1));
    }
    free(sums);
}

static void add_shared(const Host *host, const Moe *experts, int32_t row, const float *logits,
                       const float *input, float *output) {
    const SharedExpert *shared = &experts->shared;
    int32_t hidden = experts->router->inputs;
    int32_t last = routed_count(experts);
    float *own = memory_allocate(hidden, sizeof *own);
    if (shared->is_member) {
        run_member(experts, last, input, own);
    } else {
        row_project_adapted(host, row, shared->down,
                            row_of(shared->input, row, shared->down->inputs), own);
        row_normalize(&shared->norm, own, hidden, own);
    }
    double weight = shared->is_gated ? sigmoid(logits[last]) : 1;
    for (int32_t i = 0; i < hidden; i++) {
        output[i] += (float)(weight * own[i]);
    }
    free(own);
}

void reference_run_moe(Instance *instance, View input, const Moe *experts,
                       const ResidualUpdate *update) {
    const Host *host = (Host *)instance;
    int32_t hidden = instance->limits.hidden;
    float *output = memory_allocate(hidden, sizeof *output);
    for (int32_t row = 0; row < host->row_count; row++) {
        const float *router_input = row_of(moe_router_input(experts, input), row, hidden);
        float logits[LAYER_MAX_EXPERTS + 1] = {0};
        row_project_adapted(host, row, experts->router, router_input, logits);
        sum_experts(&instance->limits, experts, logits, row_of(input, row, hidden), output);
        row_normalize(&experts->norm, output, hidden, output);
        if (experts->shared.down != NULL || experts->shared.is_member) {
            add_shared(host, experts, row, logits, row_of(input, row, hidden), output);
        }
        row_update(update, row, output, hidden);
    }
    free(output);
}

void reference_sum_experts(Instance *instance, View input, const Moe *experts, View output) {
    const Host *host = (Host *)instance;
    int32_t width = experts->down->member.outputs;
    for (int32_t row = 0; row < host->row_count; row++) {
        float logits[LAYER_MAX_EXPERTS] = {0};
        row_project_adapted(host, row, experts->router,
                            row_of(experts->router_input, row, instance->limits.hidden), logits);
        sum_experts(&instance->limits, experts, logits, row_of(input, row, width),
                    row_of(output, row, width));
    }
}
