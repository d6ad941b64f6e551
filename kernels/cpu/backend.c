// The CPU backend: turns each operation into a few loops on the thread pool.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/cpu/cpu.h"

typedef struct {
    Device base;
    ThreadPool *threads;
} CpuDevice;

static Status load_matrix(Instance *instance, MatrixKind kind, const MatrixPart *parts,
                          int32_t part_count, Matrix **matrix, Error *error) {
    Cpu *cpu = (Cpu *)instance;
    return cpu_matrix_load(&cpu->host, &cpu->slab, cpu->threads, kind, parts, part_count, matrix,
                           error);
}

static Status prepare(Instance *instance, Error *error) {
    TRY(host_prepare(instance, error));
    return cpu_take_scratch((Cpu *)instance, error);
}

static void plan(Instance *instance, const StepBatch *batch) {
    Cpu *cpu = (Cpu *)instance;
    host_plan(instance, batch);
    cpu->sample_count = batch->sample_count;
    cpu->drops_rows = step_drops_rows(batch);
    cpu->cos_sin_frequencies = NULL;
}

static void advance(Instance *instance) {
    host_advance(instance);
    ((Cpu *)instance)->cos_sin_frequencies = NULL;
}

static void move_blocks(Instance *instance, const BlockMove *moves, int32_t count) {
    const Cpu *cpu = (Cpu *)instance;
    CpuMoving job = {&cpu->host, moves};
    thread_pool_run(cpu->threads, count * cpu->host.base.kv_rows, cpu->kernels->move, &job);
}

static void embed(Instance *instance, const Matrix *table, const ResidualUpdate *update) {
    const Cpu *cpu = (Cpu *)instance;
    int32_t hidden = table != NULL ? table->inputs : cpu->host.base.limits.hidden;
    CpuUpdating job = {&cpu->host, update, hidden, .table = table};
    cpu_run_by_rows(cpu, cpu->kernels->embed, &job);
}

static void rope_and_store(Instance *instance, const Attention *attention) {
    Cpu *cpu = (Cpu *)instance;
    const AttentionSpec *spec = host_spec(&cpu->host, attention->layer);
    const void *frequencies = view_address(spec->rope.frequencies);
    bool cos_sin_known = cpu->cos_sin_frequencies == frequencies;
    CpuRope job = {&cpu->host, attention, cpu->cos_sin, cos_sin_known};
    cpu_run_by_rows(cpu, cpu->kernels->rope_and_store, &job);
    cpu->cos_sin_frequencies = frequencies != NULL ? frequencies : cpu->cos_sin_frequencies;
}

static void attend(Instance *instance, const Attention *attention, View output) {
    const Cpu *cpu = (Cpu *)instance;
    const AttentionSpec *spec = host_spec(&cpu->host, attention->layer);
    CpuAttending job = {&cpu->host, attention, cpu->runs, .output = view_address(output)};
    int32_t run_rows = MAX(CPU_ATTENTION_QUERIES / (spec->query_heads / spec->kv_heads), 1);
    for (int32_t i = 0; i < cpu->host.sequence_count; i++) {
        const StepSequence *sequence = &cpu->host.sequences[i];
        for (int32_t row = 0; row < sequence->row_count; row += run_rows) {
            cpu->runs[job.run_count++] =
                (CpuRun){sequence->first_row + row, MIN(run_rows, sequence->row_count - row)};
        }
    }
    thread_pool_run(cpu->threads, job.run_count * spec->kv_heads, cpu->kernels->attend, &job);
}

static void attend_encoder(Instance *instance, const EncoderAttention *attention, View output) {
    const Cpu *cpu = (Cpu *)instance;
    CpuEncoding job = {&cpu->host, attention, cpu->encoder_heads, view_address(output)};
    if (attention->rope.pairs > 0) {
        cpu_run_by_rows(cpu, cpu->kernels->rope_encoder, &job);
    }
    thread_pool_run(cpu->threads, cpu->host.sequence_count * attention->heads,
                    cpu->kernels->attend_encoder, &job);
}

static void attend_linear(Instance *instance, const Matrix *matrix,
                          const LinearAttention *attention, View output) {
    const Cpu *cpu = (Cpu *)instance;
    const LinearShape *shape = &attention->layout.shape;
    CpuLinear job = {&cpu->host, attention, matrix->outputs, view_address(output)};
    thread_pool_run(cpu->threads, 2 * shape->groups + shape->heads, cpu->kernels->convolve_linear,
                    &job);
    thread_pool_run(cpu->threads, shape->heads, cpu->kernels->attend_linear, &job);
    cpu_run_by_rows(cpu, cpu->kernels->finish_linear, &job);
}

static void convolve(Instance *instance, const Convolution *convolution, View output) {
    const Cpu *cpu = (Cpu *)instance;
    CpuConvolving job = {&cpu->host, convolution, cpu->host.product, view_address(output)};
    int32_t items = DIVIDE_UP(convolution->width, CPU_ITEM_CHANNELS);
    thread_pool_run(cpu->threads, items, cpu->kernels->convolve, &job);
}

static void finish(Instance *instance, CpuFinishing job) {
    const Cpu *cpu = (Cpu *)instance;
    job.host = &cpu->host;
    cpu_run_by_rows(cpu, cpu->kernels->finish, &job);
}

static void activate(Instance *instance, const Matrix *matrix, Activation activation, View output) {
    finish(instance, (CpuFinishing){.epilogue = CPU_EPILOGUE_ACTIVATE,
                                    matrix->outputs,
                                    view_address(output),
                                    activation});
}

static void apply_glu(Instance *instance, const Matrix *matrix, Glu glu, View output) {
    finish(instance, (CpuFinishing){.epilogue = CPU_EPILOGUE_GLU,
                                    matrix->outputs / 2,
                                    view_address(output),
                                    .glu = glu});
}

static void modulate(Instance *instance, const Matrix *matrix, const LayerEmbedding *embedding,
                     View output) {
    const Cpu *cpu = (Cpu *)instance;
    CpuFinishing job = {&cpu->host, .width = matrix->outputs, view_address(output),
                        .embedding = embedding};
    cpu_run_by_rows(cpu, cpu->kernels->modulate, &job);
}

static void add_product(Instance *instance, const Matrix *matrix, const ResidualUpdate *update) {
    const Cpu *cpu = (Cpu *)instance;
    CpuUpdating job = {&cpu->host, update, .hidden = matrix->outputs};
    cpu_run_by_rows(cpu, cpu->kernels->add, &job);
}

static void project(Instance *instance, View input, const Matrix *matrix, Activation activation,
                    View output) {
    const Cpu *cpu = (Cpu *)instance;
    if (instance->adapts) {
        cpu_gemm(instance, input, matrix);
        activate(instance, matrix, activation, output);
        return;
    }
    cpu_project(cpu, (CpuProjection){matrix, view_address(input), cpu->host.row_count,
                                     CPU_EPILOGUE_ACTIVATE, .activation = activation,
                                     .output = view_address(output)});
}

static void normalize(Instance *instance, View input, Format format, int32_t width,
                      const Norm *norm, View output) {
    const Cpu *cpu = (Cpu *)instance;
    CpuNorming job = {&cpu->host, norm, width, format, view_address(input), view_address(output)};
    cpu_run_by_rows(cpu, cpu->kernels->norm, &job);
}

static void project_glu(Instance *instance, View input, const Matrix *matrix, Glu glu,
                        View output) {
    const Cpu *cpu = (Cpu *)instance;
    if (instance->adapts) {
        cpu_gemm(instance, input, matrix);
        apply_glu(instance, matrix, glu, output);
        return;
    }
    cpu_project(cpu, (CpuProjection){matrix, view_address(input), cpu->host.row_count,
                                     CPU_EPILOGUE_GLU, .glu = glu, .output = view_address(output)});
}

static void norm_residual(Instance *instance, int32_t width, const ResidualUpdate *update) {
    const Cpu *cpu = (Cpu *)instance;
    CpuUpdating job = {&cpu->host, update, .hidden = width};
    cpu_run_by_rows(cpu, cpu->kernels->norm_residual, &job);
}

static void project_residual(Instance *instance, View input, const Matrix *matrix,
                             const ResidualUpdate *update) {
    const Cpu *cpu = (Cpu *)instance;
    if (instance->adapts || update->output_norm.weight.buffer != NULL ||
        update->gain.buffer != NULL) {
        cpu_gemm(instance, input, matrix);
        add_product(instance, matrix, update);
        return;
    }
    cpu_project(cpu,
                (CpuProjection){matrix, view_address(input), cpu->host.row_count, CPU_EPILOGUE_ADD,
                                update->scale, .output = view_address(update->residual)});
    norm_residual(instance, matrix->outputs, update);
}

static void keep_sampled_rows(Instance *instance, const ViewRows *views, int32_t count) {
    Cpu *cpu = (Cpu *)instance;
    if (!cpu->drops_rows) {
        return;
    }
    for (int32_t row = 0; row < cpu->sample_count; row++) {
        StepSample *sample = &cpu->host.samples[row];
        INVARIANT(sample->row >= row);
        for (const ViewRows *rows = views; rows < views + count; rows++) {
            char *first = view_address(rows->view);
            memmove(first + row * rows->row_bytes, first + sample->row * rows->row_bytes,
                    rows->row_bytes);
        }
        cpu->host.rows[row] = cpu->host.rows[sample->row];
        sample->row = row;
    }
    cpu->host.row_count = cpu->sample_count;
}

static void project_logits(Instance *instance, View input, const Matrix *matrix, float scale,
                           int32_t first, int32_t count, View logits) {
    const Cpu *cpu = (Cpu *)instance;
    INVARIANT(count <= cpu->host.base.limits.sequences &&
              matrix->inputs <= cpu->host.base.limits.width);
    const char *rows = view_address(input);
    size_t bytes = format_bytes(instance->activation_format, matrix->inputs);
    for (int32_t i = 0; i < count; i++) {
        int32_t row = cpu->host.samples[first + i].row;
        memcpy(cpu->sampled_rows + i * bytes, rows + row * bytes, bytes);
    }
    float cap = instance->limits.logit_cap;
    cpu_project(cpu,
                (CpuProjection){matrix, cpu->sampled_rows, count, CPU_EPILOGUE_STORE, scale,
                                .cap = instance->adapts ? 0 : cap, .output = view_address(logits)});
    cpu_adapt(cpu, (CpuAdapting){matrix, cpu->sampled_rows, count, view_address(logits), scale, cap,
                                 .samples = cpu->host.samples + first});
}

static void sample(Instance *instance, int32_t first, int32_t count, View logits) {
    const Cpu *cpu = (Cpu *)instance;
    int32_t padded = cpu_padded_vocabulary(&cpu->host.base.limits);
    CpuSampling job = {&cpu->host, first, view_address(logits), padded, cpu->sampling, 0};
    int32_t last_round = 0;
    for (int32_t i = 0; i < count; i++) {
        last_round = MAX(last_round, cpu->host.samples[first + i].round);
    }
    for (; job.round <= last_round; job.round++) {
        thread_pool_run(cpu->threads, count, cpu->kernels->sample, &job);
    }
}

// Returns whether it chose VNNI.
static bool choose_kernels(Cpu *cpu, const DeviceOptions *options, Format format) {
    cpu->kernels = &cpu_kernels_baseline;
    cpu->quantized_gemm = cpu_quantized_gemm_baseline;
#ifdef __x86_64__
    // Every processor with AVX2 and FMA has F16C, and every one with AVX-512 has them.
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    if (avx2 && options->kernel_generations_back < 2) {
        cpu->kernels = &cpu_kernels_avx2;
        cpu->quantized_gemm = cpu_quantized_gemm_avx2;
    }
    if (avx512 && options->kernel_generations_back < 1) {
        // AMD's cores multiply pairs at twice the rate of float32, and Intel's at half.
        bool pairs = format == FORMAT_BF16 && __builtin_cpu_is("amd") &&
                     __builtin_cpu_supports("avx512bf16");
        cpu->kernels = pairs ? &cpu_kernels_avx512_bf16 : &cpu_kernels_avx512;
        if (__builtin_cpu_supports("avx512vnni")) {
            cpu->quantized_gemm = cpu_quantized_gemm_avx512_vnni;
            return true;
        }
    }
#endif
    (void)options;
    (void)format;
    return false;
}

static const InstanceOperations OPERATIONS = {
    HOST_OPERATIONS,
    .advance = advance,
    .load_matrix = load_matrix,
    .prepare = prepare,
    .plan = plan,
    .gemm = cpu_gemm,
    .activate = activate,
    .glu = apply_glu,
    .modulate = modulate,
    .add_product = add_product,
    .rope_and_store = rope_and_store,
    .attend_encoder = attend_encoder,
    .post_norm = norm_residual,
    .store_latents = cpu_store_latents,
    .attend_mla = cpu_attend_mla,
    .convolve = convolve,
    .normalize = normalize,
    .embed = embed,
    .run_moe = cpu_run_moe,
    .sum_experts = cpu_sum_experts,
    .attend = attend,
    .attend_linear = attend_linear,
    .project_logits = project_logits,
    .sample = sample,
    .move_blocks = move_blocks,
};

static const Fusions FUSIONS = {
    .embed = embed,
    .project = project,
    .project_glu = project_glu,
    .project_residual = project_residual,
    .run_moe = cpu_run_moe,
    .keep_sampled_rows = keep_sampled_rows,
};

static Instance *open_instance(Device *device, Format format) {
    Cpu *cpu = memory_allocate(1, sizeof *cpu);
    bool vnni = choose_kernels(cpu, &device->options, format);
    cpu->threads = ((CpuDevice *)device)->threads;
    Instance *instance = &cpu->host.base;
    *instance = (Instance){
        .operations = &OPERATIONS,
        .fusions = &FUSIONS,
        .activation_format = cpu->kernels->activation_format,
        .default_kv_format = format_is_quantized(format) ? FORMAT_F16 : format,
    };
    for (Format each = 0; (int)each < FORMAT_COUNT; each++) {
        instance->growth[each] = cpu_matrix_growth(instance, each);
    }
    int32_t threads = device->options.threads;
    snprintf(instance->description, sizeof instance->description, "cpu (%s%s, %d thread%s)",
             cpu->kernels->name, vnni && format_is_quantized(format) ? " VNNI" : "", threads,
             threads > 1 ? "s" : "");
    return instance;
}

static void close_device(Device *device) {
    thread_pool_destroy(((CpuDevice *)device)->threads);
    free(device);
}

Device *device_open_cpu(const DeviceOptions *options) {
    static const DeviceOperations operations = {HOST_DEVICE_OPERATIONS, .close = close_device,
                                                .open_instance = open_instance};
    CpuDevice *cpu = memory_allocate(1, sizeof *cpu);
    cpu->base = (Device){
        .operations = &operations,
        .options = *options,
        .description = "cpu",
        .steps_in_flight = 1,
        .default_block_size = 32,
        .default_sequences = 32,
        .default_rows = 256,
    };
    cpu->base.options.threads = MAX(options->threads, 1);
    cpu->threads = thread_pool_create(cpu->base.options.threads);
    return &cpu->base;
}
