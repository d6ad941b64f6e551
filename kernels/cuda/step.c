#include "kernels/cuda/step.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

enum {
    SECTION_ALIGNMENT = 16,
};

typedef struct {
    int32_t rows; // Padded.
    int32_t sequences;
    int32_t samples;
    int32_t bans;
    int32_t biases;
    size_t blocks;
} StepCounts;

// Offsets in the upload. Those up to `blocks` depend on the padded rows alone, so a graph recorded
// for one decode step finds every later one of that size at the same addresses.
typedef struct {
    size_t rows;
    size_t spans;
    size_t team_starts;
    size_t merges;
    size_t blocks;
    size_t tiles;
    size_t samples;
    size_t bans;
    size_t biases;
    size_t upload_bytes;
    size_t sequences; // The host's scratch, which is not uploaded.
    size_t bytes;
} StepLayout;

static size_t add_section(StepLayout *layout, size_t count, size_t size) {
    size_t offset = layout->bytes;
    layout->bytes += ROUND_UP(count * size, SECTION_ALIGNMENT);
    return offset;
}

static StepLayout lay_out(const Gpu *gpu, StepCounts counts) {
    const AttentionShape *shape = &gpu->attention_shape;
    int32_t spans = MIN(counts.rows, gpu->limits.sequences) + shape->teams;
    int32_t merges = attention_merge_count(shape, counts.rows);
    int32_t tiles = attention_tile_capacity(shape, counts.rows, counts.sequences);
    StepLayout layout = {0};
    layout.rows = add_section(&layout, counts.rows, sizeof(GpuRow));
    layout.spans = add_section(&layout, spans, sizeof(DecodeSpan));
    layout.team_starts = add_section(&layout, shape->teams + 1, sizeof(int32_t));
    layout.merges = add_section(&layout, merges, sizeof(DecodeMerge));
    layout.blocks = add_section(&layout, counts.blocks, sizeof(int32_t));
    layout.tiles = add_section(&layout, tiles, sizeof(PromptTile));
    layout.samples = add_section(&layout, counts.samples, sizeof(StepSample));
    layout.bans = add_section(&layout, counts.bans, sizeof(int32_t));
    layout.biases = add_section(&layout, counts.biases, sizeof(TokenBias));
    layout.upload_bytes = layout.bytes;
    layout.sequences = add_section(&layout, counts.sequences, sizeof(AttentionSequence));
    return layout;
}

static size_t graph_count(const Gpu *gpu) {
    return DIVIDE_UP(gpu->limits.sequences, BACKEND_WIDTH_UNIT) + 1;
}

Status gpu_steps_create(Gpu *gpu, Error *error) {
    const StepLimits *limits = &gpu->limits;
    StepCounts most = {
        .rows = limits->rows,
        .sequences = limits->sequences,
        .samples = limits->rows,
        .bans = limits->bans,
        .biases = limits->sequences * STEP_MAX_BIASES,
        .blocks = (size_t)limits->sequences * DIVIDE_UP(limits->length, limits->block_size),
    };
    size_t bytes = lay_out(gpu, most).bytes;
    size_t result_bytes = (size_t)most.samples * sizeof(StepResult);
    size_t mask_bytes = limits->sequences * STEP_MASK_WORDS(limits->vocabulary) * sizeof(uint32_t);
    gpu->graphs = memory_allocate(graph_count(gpu), sizeof(cudaGraphExec_t));
    for (size_t i = 0; i < COUNT_OF(gpu->staging); i++) {
        StepStaging *staging = &gpu->staging[i];
        gpu_check(gpu, cudaMallocHost((void **)&staging->upload, bytes), "pin memory");
        gpu_check(gpu, cudaMallocHost((void **)&staging->results, result_bytes), "pin memory");
        gpu_check(gpu, cudaMallocHost((void **)&staging->masks, mask_bytes), "pin memory");
        unsigned flags = cudaEventBlockingSync | cudaEventDisableTiming;
        gpu_check(gpu, cudaEventCreateWithFlags(&staging->done, flags), "create an event");
    }
    TRY(gpu_allocate(gpu, mask_bytes, (void **)&gpu->masks, error));
    return gpu_allocate(gpu, bytes, (void **)&gpu->step_memory, error);
}

void gpu_steps_destroy(Gpu *gpu) {
    if (gpu->graphs == NULL) {
        return;
    }
    for (size_t i = 0; i < graph_count(gpu); i++) {
        if (gpu->graphs[i] != NULL) {
            cudaGraphExecDestroy(gpu->graphs[i]);
        }
    }
    free(gpu->graphs);
    for (size_t i = 0; i < COUNT_OF(gpu->staging); i++) {
        cudaFreeHost(gpu->staging[i].upload);
        cudaFreeHost(gpu->staging[i].results);
        cudaFreeHost(gpu->staging[i].masks);
        if (gpu->staging[i].done != NULL) {
            cudaEventDestroy(gpu->staging[i].done);
        }
    }
}

static StepCounts count_batch(const Gpu *gpu, const StepBatch *batch) {
    StepCounts counts = {
        .rows = ROUND_UP(batch->row_count, BACKEND_WIDTH_UNIT),
        .sequences = batch->sequence_count,
        .samples = batch->sample_count,
        .bans = batch->ban_count,
        .biases = batch->bias_count,
    };
    const StepLimits *limits = &gpu->limits;
    INVARIANT(counts.rows <= limits->rows && counts.sequences <= limits->sequences);
    INVARIANT(counts.samples <= counts.rows && counts.bans <= limits->bans);
    INVARIANT(counts.biases <= limits->sequences * STEP_MAX_BIASES);
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        INVARIANT(batch->sequences[i].length <= limits->length);
        counts.blocks += DIVIDE_UP(batch->sequences[i].length, limits->block_size);
    }
    return counts;
}

static void pack_sequences(const StepBatch *batch, int32_t block_size, GpuRow *rows,
                           int32_t *blocks, AttentionSequence *packed) {
    int32_t first_block = 0;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const StepSequence *sequence = &batch->sequences[i];
        packed[i] = (AttentionSequence){sequence->first_row, sequence->row_count, sequence->length,
                                        first_block};
        int32_t block_count = DIVIDE_UP(sequence->length, block_size);
        memcpy(blocks + first_block, sequence->blocks, (size_t)block_count * sizeof *blocks);
        first_block += block_count;
        for (int32_t j = 0; j < sequence->row_count; j++) {
            int32_t row = sequence->first_row + j;
            int32_t position = sequence->length - sequence->row_count + j;
            rows[row] =
                (GpuRow){batch->tokens[row], position, sequence->blocks[position / block_size]};
        }
    }
    for (int32_t row = batch->row_count; row % BACKEND_WIDTH_UNIT != 0; row++) {
        rows[row] = (GpuRow){.position = row % BACKEND_WIDTH_UNIT, .block = BACKEND_NULL_BLOCK};
    }
}

static void place_attention(char *base, const StepLayout *layout, AttentionPlan *plan) {
    plan->spans = (DecodeSpan *)(base + layout->spans);
    plan->team_starts = (int32_t *)(base + layout->team_starts);
    plan->merges = (DecodeMerge *)(base + layout->merges);
    plan->tiles = (PromptTile *)(base + layout->tiles);
}

void gpu_plan(Backend *backend, const StepBatch *batch) {
    Gpu *gpu = gpu_enter(backend);
    INVARIANT(gpu->steps_fenced - gpu->steps_waited < BACKEND_MAX_STEPS_IN_FLIGHT);
    StepCounts counts = count_batch(gpu, batch);
    StepLayout layout = lay_out(gpu, counts);

    char *host = gpu_staging(gpu)->upload;
    AttentionSequence *sequences = (AttentionSequence *)(host + layout.sequences);
    pack_sequences(batch, gpu->limits.block_size, (GpuRow *)(host + layout.rows),
                   (int32_t *)(host + layout.blocks), sequences);
    AttentionPlan attention;
    place_attention(host, &layout, &attention);
    attention_plan(&gpu->attention_shape, sequences, counts.sequences, counts.rows, &attention);
    if (counts.samples > 0) {
        memcpy(host + layout.samples, batch->samples, counts.samples * sizeof *batch->samples);
    }
    if (counts.bans > 0) {
        memcpy(host + layout.bans, batch->bans, counts.bans * sizeof *batch->bans);
    }
    if (counts.biases > 0) {
        memcpy(host + layout.biases, batch->biases, counts.biases * sizeof *batch->biases);
    }

    char *device = gpu->step_memory;
    gpu_check(
        gpu,
        cudaMemcpyAsync(device, host, layout.upload_bytes, cudaMemcpyHostToDevice, gpu->stream),
        "upload a step");
    place_attention(device, &layout, &attention);
    gpu->step = (GpuStep){
        .row_count = counts.rows,
        .sample_count = counts.samples,
        .only_decodes = batch->row_count == batch->sequence_count,
        .drops_rows = step_drops_rows(batch),
        .rows = (GpuRow *)(device + layout.rows),
        .attention = attention,
        .blocks = (int32_t *)(device + layout.blocks),
        .samples = (StepSample *)(device + layout.samples),
        .bans = (int32_t *)(device + layout.bans),
        .biases = (TokenBias *)(device + layout.biases),
    };
}

static void record(Gpu *gpu, ForwardPass *pass, void *context, cudaGraphExec_t *executable) {
    const char *action = "record a step";
    cudaGraph_t graph = NULL;
    gpu_check(gpu, cudaStreamBeginCapture(gpu->stream, cudaStreamCaptureModeRelaxed), action);
    pass(context);
    gpu_check(gpu, cudaStreamEndCapture(gpu->stream, &graph), action);
    if (graph != NULL) {
        gpu_check(gpu, cudaGraphInstantiate(executable, graph, 0), action);
        cudaGraphDestroy(graph);
    }
}

// A size is recorded when it first occurs, which the step before it hides. A step with prompt
// chunks runs for far longer than its launches take, so it needs no graph.
void gpu_run(Backend *backend, ForwardPass *pass, void *context) {
    Gpu *gpu = (Gpu *)backend;
    if (!gpu->step.only_decodes) {
        pass(context);
        return;
    }
    cudaGraphExec_t *graph = &gpu->graphs[gpu->step.row_count / BACKEND_WIDTH_UNIT];
    if (*graph == NULL) {
        record(gpu, pass, context, graph);
    }
    if (*graph != NULL) {
        gpu_check(gpu, cudaGraphLaunch(*graph, gpu->stream), "replay a step");
    }
}

void gpu_set_masks(Backend *backend, const uint32_t *masks, int32_t count) {
    Gpu *gpu = (Gpu *)backend;
    INVARIANT(count <= gpu->limits.sequences);
    size_t bytes = count * STEP_MASK_WORDS(gpu->limits.vocabulary) * sizeof *masks;
    const uint32_t *pinned = memcpy(gpu_staging(gpu)->masks, masks, bytes);
    gpu_check(gpu, cudaMemcpyAsync(gpu->masks, pinned, bytes, cudaMemcpyHostToDevice, gpu->stream),
              "upload masks");
}

void gpu_fence(Backend *backend) {
    Gpu *gpu = (Gpu *)backend;
    gpu_check(gpu, cudaEventRecord(gpu_staging(gpu)->done, gpu->stream), "end a step");
    gpu->steps_fenced++;
}

Status gpu_wait(Backend *backend, const StepResult **results, Error *error) {
    Gpu *gpu = (Gpu *)backend;
    INVARIANT(gpu->steps_waited < gpu->steps_fenced);
    const StepStaging *staging = &gpu->staging[gpu->steps_waited++ % BACKEND_MAX_STEPS_IN_FLIGHT];
    gpu_check(gpu, cudaEventSynchronize(staging->done), "run a step");
    *results = staging->results;
    return gpu_status(gpu, error);
}
