// An instance on the CPU, and what its files ask of each other.
#pragma once

#include "kernels/cpu/kernels.h"

typedef struct {
    Host host;
    const CpuKernels *kernels;
    CpuQuantizedKernel *quantized_gemm;
    ThreadPool *threads; // The device's.
    CpuSlab slab;

    // Scratch memory. The jobs in kernels.h give the shapes.
    float *cos_sin;
    CpuRun *runs;
    float *encoder_heads;
    float *sampling;
    CpuQuantizedSlice *quantized;
    float *shrunk;
    char *sampled_rows; // [sequences][width] activations
    // For a grouped GEMM, which has a row for each expert or head of each of the batch's.
    void *grouped_rows[2]; // The products' inputs and outputs, by turns.
    int32_t *group_ends;   // [matrix] Where its rows end, and those of the next begin.
    CpuPiece *pieces;
    CpuChoice *choices;
    float *shared_weights;

    // Of the batch last planned.
    int32_t sample_count;
    bool drops_rows;
    const void *cos_sin_frequencies; // From which `cos_sin` was computed, or NULL.
} Cpu;

static inline int32_t cpu_padded_vocabulary(const StepLimits *limits) {
    return ROUND_UP(limits->vocabulary, CPU_SAMPLING_CHUNK);
}

static inline void cpu_run_by_rows(const Cpu *cpu, ThreadTask *task, void *job) {
    thread_pool_run(cpu->threads, DIVIDE_UP(cpu->host.row_count, CPU_ITEM_ROWS), task, job);
}

// projection.c. It fills in a job's fields from `pieces` on.
Status cpu_take_scratch(Cpu *cpu, Error *error);
void cpu_project(const Cpu *cpu, CpuProjection job);
// Does nothing unless the step adapts. It fills in the job's fields from `host` on.
void cpu_adapt(const Cpu *cpu, CpuAdapting job);
void cpu_gemm(Instance *instance, View input, const Matrix *matrix);
// Each matrix takes the rows that `group_ends` gives it. The job need only have its input, its
// epilogue and its output.
void cpu_grouped_gemm(const Cpu *cpu, const MatrixGroup *group, CpuProjection job);

// Operations of backend.h, in moe.c and mla.c.
void cpu_run_moe(Instance *instance, View input, const Moe *experts, const ResidualUpdate *update);
void cpu_sum_experts(Instance *instance, View input, const Moe *experts, View output);
void cpu_store_latents(Instance *instance, const Matrix *matrix, const Mla *attention);
void cpu_attend_mla(Instance *instance, const Matrix *matrix, const Mla *attention, View output);
