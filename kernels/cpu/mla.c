// The loops of MLA. Between the first and the last, rows are grouped by head, since each head has
// maps of its own.
#include "kernels/cpu/cpu.h"

static void group_by_row(const Host *host, size_t heads, const float *by_head, int32_t size,
                         char *by_row) {
    size_t bytes = format_bytes(host->base.activation_format, size);
    for (size_t row = 0; row < (size_t)host->row_count; row++) {
        for (size_t head = 0; head < heads; head++, by_row += bytes) {
            format_pack(host->base.activation_format,
                        by_head + (head * host->row_count + row) * size, size, by_row);
        }
    }
}

// From the first of the grouped rows to the second, in float32.
static void map_heads(const Cpu *cpu, const MatrixGroup *maps) {
    const char *input = cpu->grouped_rows[0];
    float *output = cpu->grouped_rows[1];
    int32_t rows = cpu->host.row_count;
    cpu_grouped_gemm(
        cpu, maps,
        (CpuProjection){.input = input, .epilogue = CPU_EPILOGUE_STORE, .output = output});
    for (int32_t head = 0; head < maps->count; head++) {
        Matrix map = matrix_member(maps, head);
        cpu_adapt(cpu, (CpuAdapting){&map, input, rows, output, .scale = 1});
        input += format_bytes(cpu->host.base.activation_format, (size_t)rows * map.inputs);
        output += (size_t)rows * map.outputs;
    }
}

static CpuMla describe(const Cpu *cpu, const Matrix *matrix, const Mla *attention) {
    return (CpuMla){
        .host = &cpu->host,
        .attention = attention,
        .spec = host_spec(&cpu->host, attention->layer),
        .projected = cpu->host.product,
        .projected_width = matrix->outputs,
        .own_size = attention->key_maps->member.inputs,
        .mapped = cpu->grouped_rows[1],
        .activations = cpu->grouped_rows[0],
    };
}

void cpu_store_latents(Instance *instance, const Matrix *matrix, const Mla *attention) {
    const Cpu *cpu = (Cpu *)instance;
    CpuMla job = describe(cpu, matrix, attention);
    cpu_run_by_rows(cpu, cpu->kernels->store_latents, &job);
}

void cpu_attend_mla(Instance *instance, const Matrix *matrix, const Mla *attention, View output) {
    const Cpu *cpu = (Cpu *)instance;
    const Host *host = &cpu->host;
    const AttentionSpec *spec = host_spec(host, attention->layer);
    int32_t heads = spec->query_heads;
    for (int32_t head = 0; head < heads; head++) {
        cpu->group_ends[head] = (head + 1) * host->row_count;
    }
    CpuMla job = describe(cpu, matrix, attention);
    cpu_run_by_rows(cpu, cpu->kernels->split_latents, &job);
    map_heads(cpu, attention->key_maps);
    int32_t items = host->row_count * DIVIDE_UP(heads, CPU_LATENT_QUERIES);
    thread_pool_run(cpu->threads, items, cpu->kernels->attend_mla, &job);
    map_heads(cpu, attention->value_maps);
    group_by_row(host, heads, cpu->grouped_rows[1], attention->value_maps->member.outputs,
                 view_address(output));
}
