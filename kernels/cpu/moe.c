// MoE: routes the rows, and lays a copy of each beside the others that chose the same expert. An
// expert's weights are then read once a step, in a grouped GEMM.
#include <float.h>
#include <math.h>
#include <string.h>

#include "config/base/memory.h"
#include "kernels/cpu/cpu.h"

typedef struct {
    const Cpu *cpu;
    const Moe *experts;
    const char *input;
    int32_t members; // That a row takes.
} Routing;

typedef struct {
    const Cpu *cpu;
    size_t width;
    char *output;
} Summing;

static float sigmoid(float logit) {
    return 1 / (1 + expf(-logit));
}

// Turns logits into scores, in place.
static void score(Scoring scoring, float *scores, int32_t count) {
    if (scoring == SCORING_SIGMOID) {
        for (int32_t i = 0; i < count; i++) {
            scores[i] = sigmoid(scores[i]);
        }
        return;
    }
    float best = scores[0];
    for (int32_t i = 1; i < count; i++) {
        best = MAX(best, scores[i]);
    }
    float total = 0;
    for (int32_t i = 0; i < count; i++) {
        scores[i] = expf(scores[i] - best);
        total += scores[i];
    }
    for (int32_t i = 0; i < count; i++) {
        scores[i] /= total;
    }
}

static float biased(const Moe *experts, const float *scores, int32_t expert) {
    const float *bias = view_address(experts->bias);
    return scores[expert] + (bias != NULL ? bias[expert] : 0);
}

// A bit for each group from which experts may come.
static uint32_t choose_groups(const Moe *experts, const float *scores, int32_t size) {
    float worths[LAYER_MAX_EXPERT_GROUPS];
    for (int32_t group = 0; group < experts->groups; group++) {
        float first = -FLT_MAX;
        float second = -FLT_MAX;
        for (int32_t expert = group * size; expert < (group + 1) * size; expert++) {
            float own = fmaxf(biased(experts, scores, expert), -FLT_MAX);
            second = MAX(second, MIN(first, own));
            first = MAX(first, own);
        }
        worths[group] = first + second;
    }
    uint32_t chosen = 0;
    for (int32_t group = 0; group < experts->groups; group++) {
        int32_t before = 0;
        for (int32_t other = 0; other < experts->groups; other++) {
            before +=
                worths[other] > worths[group] || (worths[other] == worths[group] && other < group);
        }
        chosen |= (uint32_t)(before < experts->chosen_groups) << group;
    }
    return chosen;
}

// Keeps the best so far in order. An expert passes only those that it beats, so a tie or a NaN
// leaves the lower index ahead.
static void choose(const Moe *experts, const float *scores, int32_t count, int32_t chosen,
                   CpuChoice *choices) {
    int32_t group_size = count / MAX(experts->groups, 1);
    uint32_t groups = experts->groups > 1 ? choose_groups(experts, scores, group_size) : 1;
    float ranked[LAYER_MAX_EXPERTS_PER_TOKEN];
    for (int32_t expert = 0, seen = 0; expert < count; expert++) {
        if (!(groups >> expert / group_size & 1)) {
            continue;
        }
        float own = biased(experts, scores, expert);
        int32_t rank = MIN(seen, chosen);
        seen++;
        for (; rank > 0 && own > ranked[rank - 1]; rank--) {
            if (rank < chosen) {
                ranked[rank] = ranked[rank - 1];
                choices[rank] = choices[rank - 1];
            }
        }
        if (rank < chosen) {
            ranked[rank] = own;
            choices[rank] = (CpuChoice){.expert = expert, .weight = scores[expert]};
        }
    }
}

static void route_task(void *context, int32_t item, int32_t thread) {
    const Routing *job = context;
    const Cpu *cpu = job->cpu;
    const Moe *experts = job->experts;
    const float *own_scales = view_address(experts->expert_scales);
    int32_t count = cpu->host.base.limits.experts;
    int32_t chosen = cpu->host.base.limits.experts_per_token;
    (void)thread;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(&cpu->host, item); row++) {
        float *scores = cpu->host.product + (size_t)row * experts->router->outputs;
        CpuChoice *choices = cpu->choices + (size_t)row * job->members;
        cpu->shared_weights[row] = experts->shared.is_gated ? sigmoid(scores[count]) : 1;
        if (experts->shared.is_member) {
            choices[chosen] = (CpuChoice){.expert = count, .weight = cpu->shared_weights[row]};
        }
        score(experts->scoring, scores, count);
        choose(experts, scores, count, chosen, choices);
        float total = experts->epsilon;
        for (int32_t i = 0; i < chosen; i++) {
            total += choices[i].weight;
        }
        for (int32_t i = 0; i < chosen; i++) {
            choices[i].weight *= experts->scale / (experts->renormalizes ? total : 1);
            choices[i].weight *= own_scales != NULL ? own_scales[choices[i].expert] : 1;
        }
    }
}

// A counting sort.
static void place_choices(const Cpu *cpu, int32_t experts, int32_t members) {
    CpuChoice *end = cpu->choices + cpu->host.row_count * members;
    int32_t counts[LAYER_MAX_EXPERTS + 1] = {0};
    for (const CpuChoice *choice = cpu->choices; choice < end; choice++) {
        counts[choice->expert]++;
    }
    for (int32_t expert = 0, start = 0; expert < experts; start += counts[expert++]) {
        cpu->group_ends[expert] = start;
    }
    for (CpuChoice *choice = cpu->choices; choice < end; choice++) {
        choice->place = cpu->group_ends[choice->expert]++;
    }
}

static void copy_task(void *context, int32_t item, int32_t thread) {
    const Routing *job = context;
    const Host *host = &job->cpu->host;
    int32_t chosen = job->members;
    size_t bytes = format_bytes(host->base.activation_format, job->experts->gate_up->member.inputs);
    (void)thread;
    for (int32_t i = item * CPU_ITEM_ROWS * chosen; i < cpu_item_end(host, item) * chosen; i++) {
        memcpy((char *)job->cpu->grouped_rows[0] + job->cpu->choices[i].place * bytes,
               job->input + i / chosen * bytes, bytes);
    }
}

// Leaves each choice's output in the first of the grouped rows.
static void run_experts(Instance *instance, View input, const Moe *experts) {
    const Cpu *cpu = (Cpu *)instance;
    const StepLimits *limits = &cpu->host.base.limits;
    INVARIANT(experts->router->outputs == limits->experts + experts->shared.is_gated);
    INVARIANT(experts->router->inputs == limits->hidden);
    Routing routing = {cpu, experts, view_address(input),
                       moe_row_members(experts, limits->experts_per_token)};
    cpu_gemm(instance, moe_router_input(experts, input), experts->router);
    cpu_run_by_rows(cpu, route_task, &routing);
    place_choices(cpu, experts->down->count, routing.members);
    cpu_run_by_rows(cpu, copy_task, &routing);
    void *const *rows = cpu->grouped_rows;
    cpu_grouped_gemm(cpu, experts->gate_up,
                     (CpuProjection){.input = rows[0],
                                     .epilogue = experts->activation == ACTIVATION_NONE
                                                     ? CPU_EPILOGUE_GLU
                                                     : CPU_EPILOGUE_ACTIVATE,
                                     .activation = experts->activation,
                                     .glu = experts->glu,
                                     .output = rows[1]});
    cpu_grouped_gemm(
        cpu, experts->down,
        (CpuProjection){.input = rows[1], .epilogue = CPU_EPILOGUE_STORE, .output = rows[0]});
}

void cpu_run_moe(Instance *instance, View input, const Moe *experts, const ResidualUpdate *update) {
    const Cpu *cpu = (Cpu *)instance;
    run_experts(instance, input, experts);
    if (experts->shared.down != NULL) {
        cpu_gemm(instance, experts->shared.input, experts->shared.down);
    }
    CpuUpdating job = {&cpu->host, update,       instance->limits.hidden, NULL,
                       experts,    cpu->choices, cpu->shared_weights,     cpu->grouped_rows[0]};
    cpu_run_by_rows(cpu, cpu->kernels->combine, &job);
}

static void sum_task(void *context, int32_t item, int32_t thread) {
    const Summing *job = context;
    const Cpu *cpu = job->cpu;
    Format format = cpu->host.base.activation_format;
    int32_t chosen = cpu->host.base.limits.experts_per_token;
    AUTO_FREE float *sums = memory_allocate(job->width, sizeof *sums);
    (void)thread;
    for (int32_t row = item * CPU_ITEM_ROWS; row < cpu_item_end(&cpu->host, item); row++) {
        memset(sums, 0, job->width * sizeof *sums);
        for (int32_t i = row * chosen; i < (row + 1) * chosen; i++) {
            CpuChoice choice = cpu->choices[i];
            const float *own = (const float *)cpu->grouped_rows[0] + choice.place * job->width;
            for (size_t j = 0; j < job->width; j++) {
                sums[j] += choice.weight * own[j];
            }
        }
        format_pack(format, sums, job->width, job->output + format_bytes(format, row * job->width));
    }
}

void cpu_sum_experts(Instance *instance, View input, const Moe *experts, View output) {
    run_experts(instance, input, experts);
    Summing job = {(Cpu *)instance, experts->down->member.outputs, view_address(output)};
    cpu_run_by_rows(job.cpu, sum_task, &job);
}
