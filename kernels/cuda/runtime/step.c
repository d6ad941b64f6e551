#include "kernels/cuda/runtime/step.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/lora.h"

enum {
    SECTION_ALIGNMENT = 16,
    GRAPH_VARIANTS = 8, // Of one size: with or without adapters, shared prefixes and draft tokens.
};

typedef struct {
    int32_t rows;    // Padded.
    int32_t decodes; // The most that so many rows can be.
    int32_t sequences;
    int32_t samples;
    int32_t bans;
    int32_t biases;
    int32_t pools;
    size_t blocks; // In one cache group.
} StepCounts;

// Offsets in the upload. Those up to `blocks` depend on the padded rows alone, so a graph recorded
// for one decode step finds every later one of that size at the same addresses.
typedef struct {
    size_t live_rows; // Before rows are dropped, and after.
    size_t rows;
    size_t sequences;
    size_t speculation;
    size_t spans[GPU_MAX_PLANS];
    size_t team_starts[GPU_MAX_PLANS];
    size_t merges[GPU_MAX_PLANS];
    size_t shared_tiles[GPU_MAX_PLANS];
    size_t sharers[GPU_MAX_PLANS];
    size_t blocks;
    size_t tiles[GPU_MAX_PLANS];
    size_t delta_chunks;
    size_t delta_prefills;
    size_t samples;
    size_t bans;
    size_t biases;
    size_t pools;
    size_t bytes;
} StepLayout;

static size_t add_section(StepLayout *layout, size_t count, size_t size) {
    size_t offset = layout->bytes;
    layout->bytes += ROUND_UP(count * size, SECTION_ALIGNMENT);
    return offset;
}

static StepLayout lay_out(const Gpu *gpu, StepCounts counts) {
    int32_t chunks =
        gpu_chunks_deltas(gpu) ? delta_chunk_capacity(counts.rows, counts.sequences) : 0;
    StepLayout layout = {0};
    layout.live_rows = add_section(&layout, 2, sizeof(int32_t));
    layout.rows =
        add_section(&layout, (size_t)MAX(gpu->base.group_count, 1) * counts.rows, sizeof(GpuRow));
    layout.sequences = add_section(&layout, ROUND_UP(counts.sequences, BACKEND_WIDTH_UNIT),
                                   sizeof(AttentionSequence));
    layout.speculation = add_section(
        &layout, gpu->base.limits.speculates ? ROUND_UP(counts.sequences, BACKEND_WIDTH_UNIT) : 0,
        sizeof(StepSpeculation));
    for (int32_t i = 0; i < gpu->plan_count; i++) {
        const AttentionShape *shape = &gpu->attention_shapes[i];
        int32_t spans = counts.decodes + shape->teams;
        int32_t merges = attention_merge_count(shape, counts.decodes, shape->sharing_groups != 0);
        int32_t shared_tiles = attention_shared_capacity(shape, counts.decodes);
        layout.spans[i] = add_section(&layout, spans, sizeof(DecodeSpan));
        layout.team_starts[i] = add_section(&layout, shape->teams + 1, sizeof(int32_t));
        layout.merges[i] = add_section(&layout, merges, sizeof(DecodeMerge));
        layout.shared_tiles[i] = add_section(&layout, shared_tiles, sizeof(SharedPrefixTile));
        layout.sharers[i] = add_section(&layout, counts.decodes, sizeof(PrefixSharer));
    }
    layout.blocks = add_section(&layout, counts.blocks, sizeof(int32_t));
    for (int32_t i = 0; i < gpu->plan_count; i++) {
        int32_t tiles =
            attention_tile_capacity(&gpu->attention_shapes[i], counts.rows, counts.sequences);
        layout.tiles[i] = add_section(&layout, tiles, sizeof(PrefillTile));
    }
    layout.delta_chunks = add_section(&layout, chunks, sizeof(DeltaChunk));
    layout.delta_prefills = add_section(&layout, MIN(chunks, counts.sequences), sizeof(int32_t));
    layout.samples = add_section(&layout, counts.samples, sizeof(StepSample));
    layout.bans = add_section(&layout, counts.bans, sizeof(int32_t));
    layout.biases = add_section(&layout, counts.biases, sizeof(TokenBias));
    layout.pools = add_section(&layout, counts.pools, sizeof(StepPool));
    return layout;
}

static size_t most_blocks(const StepLimits *limits) {
    return (size_t)limits->sequences * DIVIDE_UP(limits->length, limits->block_size);
}

// The groups after the first are sent apart, to places that no length changes.
static size_t table_offset(const Gpu *gpu, const StepLayout *layout, int32_t group) {
    return group == 0
               ? layout->blocks
               : gpu->later_tables + (group - 1) * most_blocks(&gpu->base.limits) * sizeof(int32_t);
}

static size_t graph_count(const Gpu *gpu) {
    return (size_t)(DIVIDE_UP(gpu->base.limits.sequences, BACKEND_WIDTH_UNIT) + 1) *
           GRAPH_VARIANTS * INSTANCE_MAX_PASSES;
}

static size_t graph_index(Gpu *gpu, ForwardPass *pass) {
    size_t known = 0;
    while (gpu->passes[known] != NULL && gpu->passes[known] != pass) {
        known++;
        INVARIANT(known < INSTANCE_MAX_PASSES);
    }
    gpu->passes[known] = pass;
    size_t size = gpu->step.has_one_row ? 0 : gpu->step.row_count / BACKEND_WIDTH_UNIT;
    return (size * INSTANCE_MAX_PASSES + known) * GRAPH_VARIANTS + (gpu->step.verifies ? 4 : 0) +
           (gpu->base.adapts ? 2 : 0) + gpu->step.shares_prefixes;
}

static void pin(Gpu *gpu, void *pointer, size_t bytes) {
    gpu_check(gpu->device, cudaMallocHost(pointer, MAX(bytes, 1)), "pin memory");
}

static size_t draft_bytes(const StepLimits *limits) {
    return (size_t)limits->sequences * STEP_MAX_DRAFT_TOKENS * sizeof(int32_t);
}

Status gpu_steps_create(Gpu *gpu, Error *error) {
    const StepLimits *limits = &gpu->base.limits;
    StepCounts most = {
        .rows = limits->rows,
        .decodes = MIN(limits->rows, limits->sequences),
        .sequences = ROUND_UP(limits->sequences, BACKEND_WIDTH_UNIT),
        .samples = limits->rows,
        .bans = limits->bans,
        .biases = limits->sequences * STEP_MAX_BIASES,
        .pools = limits->sequences,
        .blocks = most_blocks(limits),
    };
    gpu->later_tables = lay_out(gpu, most).bytes;
    size_t bytes =
        gpu->later_tables + MAX(gpu->base.group_count - 1, 0) * most.blocks * sizeof(int32_t);
    size_t result_bytes = (size_t)most.samples * sizeof(StepResult);
    size_t mask_bytes = limits->sequences * STEP_MASK_WORDS(limits->vocabulary) * sizeof(uint32_t);
    size_t given_bytes = (size_t)limits->given_rows * limits->hidden * sizeof(float);
    gpu->graphs = memory_allocate(graph_count(gpu), sizeof(cudaGraphExec_t));
    for (size_t i = 0; i < COUNT_OF(gpu->staging); i++) {
        StepStaging *staging = &gpu->staging[i];
        pin(gpu, &staging->upload, bytes);
        pin(gpu, &staging->draft_upload, limits->speculates ? bytes : 0);
        pin(gpu, &staging->results, result_bytes);
        pin(gpu, &staging->pooled, (size_t)most.pools * limits->pooled_width * sizeof(float));
        pin(gpu, &staging->masks, mask_bytes);
        pin(gpu, &staging->given, given_bytes);
        pin(gpu, &staging->drafts, limits->speculates ? draft_bytes(limits) : 0);
        unsigned flags = cudaEventBlockingSync | cudaEventDisableTiming;
        gpu_check(gpu->device, cudaEventCreateWithFlags(&staging->done, flags), "create an event");
        gpu_check(gpu->device, cudaEventCreateWithFlags(&staging->drafted, flags),
                  "create an event");
    }
    TRY(instance_reserve(&gpu->base, mask_bytes, &gpu->masks, error));
    TRY(instance_reserve(&gpu->base, given_bytes, &gpu->given, error));
    return instance_reserve(&gpu->base, bytes, &gpu->step_memory, error);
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
        cudaFreeHost(gpu->staging[i].draft_upload);
        cudaFreeHost(gpu->staging[i].results);
        cudaFreeHost(gpu->staging[i].pooled);
        cudaFreeHost(gpu->staging[i].masks);
        cudaFreeHost(gpu->staging[i].given);
        cudaFreeHost(gpu->staging[i].drafts);
        if (gpu->staging[i].drafted != NULL) {
            cudaEventDestroy(gpu->staging[i].drafted);
        }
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
        .pools = batch->pool_count,
    };
    const StepLimits *limits = &gpu->base.limits;
    counts.decodes = MIN(counts.rows, limits->sequences);
    // A recording must suit any drafts that have so many rows together.
    counts.sequences = batch->verifies ? counts.rows : counts.sequences;
    INVARIANT(counts.rows <= limits->rows);
    INVARIANT(counts.biases <= limits->sequences * STEP_MAX_BIASES);
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        counts.blocks += step_table_length(&batch->sequences[i], limits->block_size);
    }
    return counts;
}

static void pack_sequences(const StepBatch *batch, int32_t block_size, GpuRow *rows,
                           AttentionSequence *packed) {
    int32_t first_block = 0;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const StepSequence *sequence = &batch->sequences[i];
        packed[i] = (AttentionSequence){sequence->first_row, sequence->row_count, sequence->length,
                                        first_block, sequence->state_slot};
        first_block += step_table_length(sequence, block_size);
        for (int32_t j = 0; j < sequence->row_count; j++) {
            int32_t row = sequence->first_row + j;
            int32_t position = sequence->length - sequence->row_count + j;
            rows[row] = (GpuRow){batch->tokens[row], position, BACKEND_NULL_BLOCK, i,
                                 step_place(batch, row, position)};
        }
    }
    for (int32_t row = batch->row_count; row % BACKEND_WIDTH_UNIT != 0; row++) {
        rows[row] = (GpuRow){.position = row % BACKEND_WIDTH_UNIT,
                             .block = BACKEND_NULL_BLOCK,
                             .sequence = GPU_PADDING};
    }
}

// Joins one cache group's block tables, and gives each of its rows a block.
static void pack_blocks(const StepBatch *batch, int32_t group, int32_t block_size, GpuRow *rows,
                        int32_t *blocks) {
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const StepSequence *sequence = &batch->sequences[i];
        size_t count = step_table_length(sequence, block_size);
        memcpy(blocks, sequence->blocks[group], count * sizeof *blocks);
        for (int32_t j = 0; j < sequence->row_count; j++) {
            GpuRow *row = &rows[sequence->first_row + j];
            row->block = blocks[row->position / block_size];
        }
        blocks += count;
    }
}

static void place_plans(const Gpu *gpu, char *base, const StepLayout *layout, GpuStep *step) {
    for (int32_t i = 0; i < gpu->plan_count; i++) {
        step->attention[i].spans = (DecodeSpan *)(base + layout->spans[i]);
        step->attention[i].team_starts = (int32_t *)(base + layout->team_starts[i]);
        step->attention[i].merges = (DecodeMerge *)(base + layout->merges[i]);
        step->attention[i].shared_tiles = (SharedPrefixTile *)(base + layout->shared_tiles[i]);
        step->attention[i].sharers = (PrefixSharer *)(base + layout->sharers[i]);
        step->attention[i].tiles = (PrefillTile *)(base + layout->tiles[i]);
    }
    step->delta.chunks = (DeltaChunk *)(base + layout->delta_chunks);
    step->delta.prefills = (int32_t *)(base + layout->delta_prefills);
}

static void plan_attention(const Gpu *gpu, const StepBatch *batch,
                           const AttentionSequence *sequences, GpuStep *step) {
    for (int32_t i = 0; i < gpu->plan_count; i++) {
        attention_plan(&gpu->attention_shapes[i], batch, sequences, step->most_decodes,
                       &step->attention[i]);
        step->attention[i].fresh_keys = step->verifies ? STEP_MAX_DRAFT_TOKENS : 0;
        step->shares_prefixes |= step->attention[i].shares;
    }
}

// Each row of a draft attends as a decode, which a few rows do much faster than a prefill's tile.
// Where it pays, they then share a prefix, which ends before any key that the step writes.
static void plan_drafts_attention(const Gpu *gpu, const StepBatch *batch,
                                  const AttentionSequence *sequences, GpuStep *step) {
    AUTO_FREE StepSequence *sharers = memory_allocate(batch->row_count, sizeof *sharers);
    AUTO_FREE AttentionSequence *decodes = memory_allocate(batch->row_count, sizeof *decodes);
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const AttentionSequence *whole = &sequences[i];
        int32_t length = whole->length - whole->row_count + 1;
        for (int32_t j = 0, row = whole->first_row; j < whole->row_count; j++, row++) {
            sharers[row] = batch->sequences[i];
            sharers[row].row_count = 1;
            sharers[row].length = length;
            decodes[row] =
                (AttentionSequence){row, 1, length + j, .first_block = whole->first_block};
        }
    }
    plan_attention(gpu, &(StepBatch){.sequences = sharers, .sequence_count = batch->row_count},
                   decodes, step);
}

// Writes the rows, the block tables and the plans to pinned memory, and the plans' counts to
// `step`.
static void pack_plans(const Gpu *gpu, const StepBatch *batch, const StepLayout *layout, char *host,
                       GpuStep *step) {
    AttentionSequence *sequences = (AttentionSequence *)(host + layout->sequences);
    GpuRow *rows = (GpuRow *)(host + layout->rows);
    memset(sequences, 0, step->sequence_count * sizeof *sequences);
    pack_sequences(batch, gpu->base.limits.block_size, rows, sequences);
    for (int32_t group = 0; group < gpu->base.group_count; group++) {
        GpuRow *own =
            memmove(rows + (size_t)group * step->row_count, rows, step->row_count * sizeof *rows);
        pack_blocks(batch, group, gpu->base.limits.block_size, own,
                    (int32_t *)(host + table_offset(gpu, layout, group)));
    }
    place_plans(gpu, host, layout, step);
    (batch->verifies ? plan_drafts_attention : plan_attention)(gpu, batch, sequences, step);
    if (gpu_chunks_deltas(gpu) && !batch->verifies) {
        delta_plan(sequences, batch->sequence_count, &step->delta);
    }
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        step->has_decodes |= sequences[i].row_count == 1;
    }
    for (int32_t row = 0; row < batch->row_count && batch->places != NULL; row++) {
        step->has_rows_ahead |= batch->places[row].ahead > 0;
    }
}

static void send(Gpu *gpu, void *device, const void *pinned, size_t bytes) {
    gpu_check(gpu->device,
              cudaMemcpyAsync(device, pinned, bytes, cudaMemcpyHostToDevice, gpu->device->stream),
              "upload a step");
}

static bool has_lag(const StepBatch *batch) {
    bool lags = false;
    for (int32_t i = 0; batch->speculation != NULL && i < batch->sequence_count; i++) {
        lags |= batch->speculation[i].lags;
    }
    return lags;
}

// The host finds the masks of a draft's rows while the forward pass runs, so it needs their tokens.
static void plan_drafts_samples(Gpu *gpu, const StepBatch *batch) {
    bool has_masks = false;
    for (int32_t i = 0; i < batch->sample_count; i++) {
        has_masks |= batch->samples[i].has_mask;
        gpu->step.last_round = MAX(gpu->step.last_round, batch->samples[i].round);
    }
    if (has_masks) {
        const StepLimits *limits = &gpu->base.limits;
        gpu_copy(&gpu->device->base, gpu_staging(gpu)->drafts, gpu->last_tokens + limits->sequences,
                 draft_bytes(limits), false);
        gpu_check(gpu->device, cudaEventRecord(gpu_staging(gpu)->drafted, gpu->device->stream),
                  "read drafts");
    }
}

const int32_t *gpu_drafts(Instance *instance, int32_t slot) {
    Gpu *gpu = (Gpu *)instance;
    gpu_check(gpu->device, cudaEventSynchronize(gpu_staging(gpu)->drafted), "read drafts");
    return gpu_staging(gpu)->drafts + slot * STEP_MAX_DRAFT_TOKENS;
}

// Four bytes of 0x7F are no token.
void gpu_void_draft(Instance *instance, int32_t sample) {
    Gpu *gpu = (Gpu *)instance;
    void *token = (void *)&gpu->step.samples[sample].draft_token;
    gpu_check(gpu->device, cudaMemsetAsync(token, 0x7F, sizeof(int32_t), gpu->device->stream),
              "void a draft");
}

void gpu_plan(Instance *instance, const StepBatch *batch) {
    Gpu *gpu = gpu_enter(instance);
    INVARIANT(gpu->steps_fenced - gpu->steps_waited < BACKEND_MAX_STEPS_IN_FLIGHT);
    StepCounts counts = count_batch(gpu, batch);
    StepLayout layout = lay_out(gpu, counts);

    char *device = gpu->step_memory;
    gpu->step = (GpuStep){
        .row_count = counts.rows,
        .live_rows = (int32_t *)(device + layout.live_rows),
        .sample_count = counts.samples,
        .most_decodes = counts.decodes,
        .only_decodes = batch->row_count == batch->sequence_count || batch->verifies,
        .verifies = batch->verifies,
        .has_one_row = batch->row_count == 1 && !gpu->device->deterministic,
        .drops_rows = step_drops_rows(batch),
        .rows = (GpuRow *)(device + layout.rows),
        .sequences = (AttentionSequence *)(device + layout.sequences),
        .sequence_count = ROUND_UP(counts.sequences, BACKEND_WIDTH_UNIT),
        .samples = (StepSample *)(device + layout.samples),
        .bans = (int32_t *)(device + layout.bans),
        .biases = (TokenBias *)(device + layout.biases),
        .pools = (StepPool *)(device + layout.pools),
        .pool_count = counts.pools,
        .speculation = (StepSpeculation *)(device + layout.speculation),
        .live_sequences = batch->sequence_count,
    };

    char *host = batch->is_draft ? gpu_staging(gpu)->draft_upload : gpu_staging(gpu)->upload;
    int32_t live_rows[] = {batch->row_count, MAX(batch->sample_count, 1)};
    memcpy(host + layout.live_rows, live_rows, sizeof live_rows);
    pack_plans(gpu, batch, &layout, host, &gpu->step);
    if (counts.samples > 0) {
        memcpy(host + layout.samples, batch->samples, counts.samples * sizeof *batch->samples);
    }
    if (counts.bans > 0) {
        memcpy(host + layout.bans, batch->bans, counts.bans * sizeof *batch->bans);
    }
    if (counts.biases > 0) {
        memcpy(host + layout.biases, batch->biases, counts.biases * sizeof *batch->biases);
    }
    if (counts.pools > 0) {
        memcpy(host + layout.pools, batch->pools, counts.pools * sizeof *batch->pools);
    }
    if (batch->speculation != NULL) {
        memcpy(host + layout.speculation, batch->speculation,
               batch->sequence_count * sizeof *batch->speculation);
    }

    send(gpu, device, host, layout.bytes);
    if (batch->given_count > 0) {
        size_t bytes = (size_t)batch->given_count * gpu->base.limits.hidden * sizeof(float);
        send(gpu, gpu->given, memcpy(gpu_staging(gpu)->given, batch->given, bytes), bytes);
    }
    for (int32_t group = 0; group < gpu->base.group_count; group++) {
        size_t offset = table_offset(gpu, &layout, group);
        gpu->step.blocks[group] = (int32_t *)(device + offset);
        if (group > 0) {
            send(gpu, device + offset, host + offset, counts.blocks * sizeof(int32_t));
        }
    }
    place_plans(gpu, device, &layout, &gpu->step);
    if (instance->adapts) {
        gpu_lora_plan(gpu, batch);
    }
    if (batch->verifies) {
        plan_drafts_samples(gpu, batch);
    }
    if (has_lag(batch)) {
        launch_move_rows(gpu, true);
    }
}

static void record(Gpu *gpu, ForwardPass *pass, void *context, cudaGraphExec_t *executable) {
    const char *action = "record a step";
    cudaGraph_t graph = NULL;
    gpu_check(gpu->device,
              cudaStreamBeginCapture(gpu->device->stream, cudaStreamCaptureModeRelaxed), action);
    pass(context);
    gpu_check(gpu->device, cudaStreamEndCapture(gpu->device->stream, &graph), action);
    if (graph != NULL) {
        gpu_check(gpu->device, cudaGraphInstantiate(executable, graph, 0), action);
        cudaGraphDestroy(graph);
    }
}

// A step with prefill chunks runs for far longer than its launches take, so it needs no graph. An
// encoder's launches depend only on the padded counts of its rows and its sequences.
static bool is_recorded(const Gpu *gpu) {
    const GpuStep *step = &gpu->step;
    if (gpu->base.limits.encoder_head_size == 0) {
        return step->only_decodes;
    }
    return step->row_count <= MIN(BACKEND_QUERY_ROWS, gpu->base.limits.sequences) &&
           step->sequence_count == BACKEND_WIDTH_UNIT && !gpu->base.adapts;
}

// A size is recorded when it first occurs, which the step before it hides.
void gpu_run(Instance *instance, ForwardPass *pass, void *context) {
    Gpu *gpu = (Gpu *)instance;
    if (!is_recorded(gpu)) {
        // Kernels read the batch before they wait for one another, but none overtakes a memset.
        if (gpu->step.is_revised) {
            gpu_check(gpu->device,
                      cudaMemsetAsync(gpu->accepted + instance->limits.sequences, 0,
                                      sizeof(int32_t), gpu->device->stream),
                      "order a step");
        }
        pass(context);
        return;
    }
    cudaGraphExec_t *graph = &gpu->graphs[graph_index(gpu, pass)];
    if (*graph == NULL) {
        record(gpu, pass, context, graph);
    }
    if (*graph != NULL) {
        gpu_check(gpu->device, cudaGraphLaunch(*graph, gpu->device->stream), "replay a step");
    }
}

void gpu_set_masks(Instance *instance, const uint32_t *masks, int32_t count) {
    Gpu *gpu = (Gpu *)instance;
    size_t bytes = count * STEP_MASK_WORDS(gpu->base.limits.vocabulary) * sizeof *masks;
    send(gpu, gpu->masks, memcpy(gpu_staging(gpu)->masks, masks, bytes), bytes);
}

void gpu_fence(Instance *instance) {
    Gpu *gpu = (Gpu *)instance;
    gpu_check(gpu->device, cudaEventRecord(gpu_staging(gpu)->done, gpu->device->stream),
              "end a step");
    gpu->steps_fenced++;
}

Status gpu_wait(Instance *instance, const StepResult **results, Error *error) {
    Gpu *gpu = (Gpu *)instance;
    INVARIANT(gpu->steps_waited < gpu->steps_fenced);
    const StepStaging *staging = &gpu->staging[gpu->steps_waited++ % BACKEND_MAX_STEPS_IN_FLIGHT];
    gpu_check(gpu->device, cudaEventSynchronize(staging->done), "run a step");
    *results = staging->results;
    instance->pooled = staging->pooled;
    return gpu_status(gpu->device, error);
}
