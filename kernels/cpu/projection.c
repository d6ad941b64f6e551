// The loops of a GEMM and of a grouped GEMM, and the backend's scratch memory, most of which is
// theirs.
#include "config/base/memory.h"
#include "kernels/cpu/cpu.h"
#include "kernels/lora.h"

// Odd, so that a few rows' slices do not all fall in the same sets of the cache.
static int32_t quantized_stride(int32_t rows) {
    return rows | 1;
}

static size_t quantized_count(int32_t rows, int32_t inputs) {
    return (size_t)quantized_stride(rows) * (inputs / CPU_SLICE);
}

static int32_t projected_width(const StepLimits *limits) {
    return MAX(limits->width, limits->experts + 1);
}

Status cpu_take_scratch(Cpu *cpu, Error *error) {
    Host *host = &cpu->host;
    const StepLimits *limits = &host->base.limits;
    AttentionSpec mla = step_largest_mla(limits);
    int32_t heads = mla.query_heads;
    int32_t matrices = MAX(limits->experts + limits->shared_members, heads);
    int32_t choices = limits->rows * (limits->experts_per_token + limits->shared_members);
    int32_t expert_width = MAX(limits->hidden, limits->expert_width);
    size_t grouped_numbers =
        MAX((size_t)choices * expert_width, (size_t)limits->rows * heads * mla.latent_size);
    size_t pieces = matrices + MAX(choices, limits->rows * heads) / CPU_PROJECTION_ROWS;
    size_t quantized = MAX(quantized_count(choices, expert_width),
                           quantized_count(limits->rows * heads, mla.latent_size));
    quantized =
        MAX(quantized, quantized_count(MAX(limits->rows, limits->sequences), limits->width));
    size_t rows = limits->rows;
    size_t threads = host->base.device->options.threads;
    const ScratchPart parts[] = {
        {&host->product, rows * projected_width(limits) * sizeof(float)},
        {&cpu->quantized, quantized * sizeof(CpuQuantizedSlice)},
        {&cpu->grouped_rows[0], grouped_numbers * sizeof(float)},
        {&cpu->grouped_rows[1], grouped_numbers * sizeof(float)},
        {&cpu->group_ends, matrices * sizeof(int32_t)},
        {&cpu->pieces, pieces * sizeof(CpuPiece)},
        {&cpu->choices, choices * sizeof(CpuChoice)},
        {&cpu->shared_weights, rows * sizeof(float)},
        {&cpu->cos_sin, rows * BACKEND_MAX_HEAD_SIZE * sizeof(float)},
        {&cpu->runs, rows * sizeof(CpuRun)},
        {&cpu->encoder_heads, threads * cpu_encoder_floats(limits) * sizeof(float)},
        {&cpu->sampling, threads * 2 * cpu_padded_vocabulary(limits) * sizeof(float)},
        {&cpu->shrunk, rows * lora_stacked_rank(limits) * sizeof(float)},
        {&cpu->sampled_rows, (size_t)limits->sequences * limits->width * sizeof(float)},
    };
    return instance_take_scratch(&host->base, parts, COUNT_OF(parts), error);
}

static void project_pieces(const Cpu *cpu, CpuProjection *job, int32_t pieces) {
    job->quantized = cpu->quantized;
    job->quantized_stride = quantized_stride(job->rows);
    job->quantized_gemm = cpu->quantized_gemm;
    if (cpu_matrix(job->matrix)->is_quantized) {
        int32_t items = DIVIDE_UP(job->rows, CPU_ITEM_ROWS);
        thread_pool_run(cpu->threads, items, cpu->kernels->quantize, job);
    }
    thread_pool_run(cpu->threads, pieces * cpu_item_panels(job), cpu->kernels->project, job);
}

void cpu_project(const Cpu *cpu, CpuProjection job) {
    INVARIANT(job.matrix->inputs <= cpu->host.base.limits.width);
    project_pieces(cpu, &job, DIVIDE_UP(job.rows, CPU_PROJECTION_ROWS));
}

void cpu_adapt(const Cpu *cpu, CpuAdapting job) {
    if (cpu->host.base.adapts) {
        int32_t items = DIVIDE_UP(job.rows, CPU_ITEM_ROWS);
        job.host = &cpu->host;
        job.shares = DIVIDE_UP(cpu->host.base.device->options.threads, MAX(items, 1));
        job.shrunk = cpu->shrunk;
        thread_pool_run(cpu->threads, items * job.shares, cpu->kernels->shrink, &job);
        thread_pool_run(cpu->threads, items * job.shares, cpu->kernels->expand, &job);
    }
}

void cpu_gemm(Instance *instance, View input, const Matrix *matrix) {
    const Cpu *cpu = (Cpu *)instance;
    INVARIANT(matrix->outputs <= projected_width(&cpu->host.base.limits));
    cpu_project(cpu, (CpuProjection){matrix, view_address(input), cpu->host.row_count,
                                     CPU_EPILOGUE_STORE, .scale = 1, .output = cpu->host.product});
    cpu_adapt(cpu, (CpuAdapting){matrix, view_address(input), cpu->host.row_count,
                                 cpu->host.product, .scale = 1});
}

void cpu_grouped_gemm(const Cpu *cpu, const MatrixGroup *group, CpuProjection job) {
    int32_t pieces = 0;
    int32_t row = 0;
    for (int32_t i = 0; i < group->count; i++) {
        while (row < cpu->group_ends[i]) {
            int32_t rows = MIN(CPU_PROJECTION_ROWS, cpu->group_ends[i] - row);
            cpu->pieces[pieces++] = (CpuPiece){host_member(group, i), row, rows};
            row += rows;
        }
    }
    job.matrix = host_member(group, 0);
    job.rows = row;
    job.scale = 1;
    job.pieces = cpu->pieces;
    project_pieces(cpu, &job, pieces);
}
