// A step's one upload, its recording and its fence.
#include <stdlib.h>
#include <string.h>

#include "kernels/sampling.h"
#include "kernels/vulkan/vulkan.h"

enum {
    SECTIONS = 8, // Of a packed batch.
    SECTION_ALIGNMENT = 16,
};

static size_t result_bytes(const StepLimits *limits) {
    return limits->rows * sizeof(StepResult);
}

static size_t largest_batch(const Instance *instance) {
    const StepLimits *limits = &instance->limits;
    size_t blocks = (size_t)instance->group_count * DIVIDE_UP(limits->length, limits->block_size);
    size_t row_bytes =
        sizeof(ShaderRow) + sizeof(ShaderTile) + sizeof(ShaderSample) + sizeof(int32_t);
    size_t sequence_bytes =
        blocks * sizeof(int32_t) + STEP_MAX_BIASES * sizeof(TokenBias) + sizeof(StepPool);
    return limits->rows * row_bytes + limits->sequences * sequence_bytes +
           limits->bans * sizeof(int32_t) + (size_t)SECTIONS * SECTION_ALIGNMENT;
}

Status vulkan_create_steps(Vulkan *vulkan, Error *error) {
    Instance *instance = &vulkan->base;
    const StepLimits *limits = &instance->limits;
    size_t slots = limits->sequences;
    const ScratchPart parts[] = {
        {&vulkan->batch_memory, largest_batch(instance)},
        {&vulkan->given, (size_t)limits->given_rows * limits->hidden * sizeof(float)},
        {&vulkan->masks, slots * STEP_MASK_WORDS(limits->vocabulary) * sizeof(uint32_t)},
        {&vulkan->moves, VULKAN_MOST_MOVES * sizeof(BlockMove)},
        {&vulkan->last_tokens, slots * sizeof(int32_t)},
        {&vulkan->histories, slots * limits->vocabulary * sizeof(uint32_t)},
    };
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        TRY(instance_reserve(instance, parts[i].bytes, parts[i].pointer, error));
    }
    AUTO_FREE int32_t *zeros = memory_allocate(slots, sizeof *zeros);
    stream_copy(vulkan->stream, vulkan->last_tokens, zeros, slots * sizeof *zeros);
    size_t bytes = result_bytes(limits) + slots * limits->pooled_width * sizeof(float);
    for (size_t i = 0; i < COUNT_OF(vulkan->flights); i++) {
        TRY(vulkan_heap_allocate_host(&vulkan->device->heap, bytes, &vulkan->flights[i].results,
                                      error));
    }
    return STATUS_OK;
}

void vulkan_destroy_steps(Vulkan *vulkan) {
    for (size_t i = 0; i < vulkan->recordings.count; i++) {
        stream_discard(vulkan->stream, vulkan->recordings.items[i].commands);
    }
    for (size_t i = 0; i < COUNT_OF(vulkan->flights); i++) {
        vulkan_heap_release(&vulkan->device->heap, vulkan->flights[i].results);
    }
    free(vulkan->recordings.items);
    free(vulkan->packed_batch.data);
}

// Returns where what is packed next will be on the device.
static Address begin_section(Vulkan *vulkan) {
    static const char padding[SECTION_ALIGNMENT] = {0};
    Bytes *packed = &vulkan->packed_batch;
    bytes_append(packed, padding, -packed->length % SECTION_ALIGNMENT);
    return address_of(vulkan, vulkan->batch_memory) + packed->length;
}

static Address pack_section(Vulkan *vulkan, const void *items, size_t count, size_t size) {
    Address address = begin_section(vulkan);
    bytes_append(&vulkan->packed_batch, items, count * size);
    return address;
}

static int32_t table_length(const Vulkan *vulkan, const StepSequence *sequence) {
    return DIVIDE_UP(sequence->length, vulkan->base.limits.block_size);
}

static void pack_rows(Vulkan *vulkan, const StepBatch *batch) {
    int32_t table = 0;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const StepSequence *sequence = &batch->sequences[i];
        for (int32_t j = 0; j < sequence->row_count; j++) {
            int32_t position = sequence->length - sequence->row_count + j;
            StepPlace place = step_place(batch, sequence->first_row + j, position);
            ShaderRow row = {
                batch->tokens[sequence->first_row + j], position,   sequence->length, table,
                {place.time, place.row, place.column},  place.ahead};
            bytes_append(&vulkan->packed_batch, &row, sizeof row);
        }
        table += vulkan->base.group_count * table_length(vulkan, sequence);
    }
}

// Those of the sequences that have one row, or those of the others. Returns how many.
static int32_t pack_tiles(Vulkan *vulkan, const StepBatch *batch, bool are_decodes) {
    int32_t table = 0;
    int32_t count = 0;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const StepSequence *sequence = &batch->sequences[i];
        int32_t rows = sequence->row_count;
        for (int32_t j = 0; j < rows && (rows == 1) == are_decodes; j += PROMPT_TILE, count++) {
            ShaderTile tile = {sequence->first_row + j,
                               MIN(rows - j, PROMPT_TILE),
                               sequence->length - rows + j,
                               sequence->length,
                               table,
                               sequence->state_slot,
                               sequence->first_row,
                               rows};
            bytes_append(&vulkan->packed_batch, &tile, sizeof tile);
        }
        table += vulkan->base.group_count * table_length(vulkan, sequence);
    }
    return count;
}

static void pack_tables(Vulkan *vulkan, const StepBatch *batch) {
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const StepSequence *sequence = &batch->sequences[i];
        for (int32_t group = 0; group < vulkan->base.group_count; group++) {
            bytes_append(&vulkan->packed_batch, sequence->blocks[group],
                         table_length(vulkan, sequence) * sizeof(int32_t));
        }
    }
}

static ShaderSample shader_sample(const StepSample *sample) {
    const Sampling *sampling = &sample->sampling;
    return (ShaderSample){
        sample->scored_token,
        sample->top_logprobs,
        sample->slot,
        sample->first_ban,
        sample->ban_count,
        sample->first_bias,
        sample->bias_count,
        sample->has_mask ? sample->mask_index : -1,
        sampling_has_penalties(sampling),
        sampling->top_k,
        (uint32_t)(sampling_uniform(sampling->seed, sample->output_index) * 0x1p32),
        sampling->temperature,
        sampling->top_p,
        sampling->min_p,
        sampling->repetition_penalty,
        sampling->presence_penalty,
        sampling->frequency_penalty,
    };
}

static void pack_samples(Vulkan *vulkan, const StepBatch *batch) {
    VulkanBatch *own = &vulkan->batch;
    own->samples = begin_section(vulkan);
    for (int32_t i = 0; i < batch->sample_count; i++) {
        ShaderSample sample = shader_sample(&batch->samples[i]);
        bytes_append(&vulkan->packed_batch, &sample, sizeof sample);
    }
    own->sample_rows = begin_section(vulkan);
    for (int32_t i = 0; i < batch->sample_count; i++) {
        bytes_append(&vulkan->packed_batch, &batch->samples[i].row, sizeof(int32_t));
    }
    own->bans = pack_section(vulkan, batch->bans, batch->ban_count, sizeof(int32_t));
    own->biases = pack_section(vulkan, batch->biases, batch->bias_count, sizeof(TokenBias));
    own->pools = pack_section(vulkan, batch->pools, batch->pool_count, sizeof(StepPool));
    own->pool_count = batch->pool_count;
}

void vulkan_plan(Instance *instance, const StepBatch *batch) {
    Vulkan *vulkan = (Vulkan *)instance;
    VulkanBatch *own = &vulkan->batch;
    Bytes *packed = &vulkan->packed_batch;
    packed->length = 0;
    own->row_count = batch->row_count;
    own->rows = begin_section(vulkan);
    pack_rows(vulkan, batch);
    own->tiles = begin_section(vulkan);
    own->decode_count = pack_tiles(vulkan, batch, true);
    own->tile_count = own->decode_count + pack_tiles(vulkan, batch, false);
    own->tables = begin_section(vulkan);
    pack_tables(vulkan, batch);
    pack_samples(vulkan, batch);
    own->given = address_of(vulkan, vulkan->given);
    stream_copy(vulkan->stream, vulkan->batch_memory, packed->data, packed->length);
    stream_copy(vulkan->stream, vulkan->given, batch->given,
                (size_t)batch->given_count * instance->limits.hidden * sizeof(float));
}

static VkCommandBuffer recording_of(Vulkan *vulkan, ForwardPass *pass, void *context) {
    int32_t decodes = vulkan->batch.decode_count;
    for (size_t i = 0; i < vulkan->recordings.count; i++) {
        const VulkanRecording *kept = &vulkan->recordings.items[i];
        if (kept->pass == pass && kept->decodes == decodes) {
            return kept->commands;
        }
    }
    stream_begin_recording(vulkan->stream);
    pass(context);
    VkCommandBuffer commands = stream_end_recording(vulkan->stream);
    ARRAY_APPEND(&vulkan->recordings, (VulkanRecording){pass, decodes, commands});
    return commands;
}

void vulkan_run(Instance *instance, ForwardPass *pass, void *context) {
    Vulkan *vulkan = (Vulkan *)instance;
    if (vulkan->batch.decode_count < vulkan->batch.row_count) {
        pass(context);
    } else {
        stream_replay(vulkan->stream, recording_of(vulkan, pass, context));
    }
}

Address vulkan_results(const Vulkan *vulkan) {
    return vulkan->flights[vulkan->fenced_steps % COUNT_OF(vulkan->flights)].results->address;
}

Address vulkan_pooled(const Vulkan *vulkan) {
    return vulkan_results(vulkan) + result_bytes(&vulkan->base.limits);
}

void vulkan_fence(Instance *instance) {
    Vulkan *vulkan = (Vulkan *)instance;
    INVARIANT(vulkan->fenced_steps - vulkan->waited_steps < COUNT_OF(vulkan->flights));
    vulkan->flights[vulkan->fenced_steps++ % COUNT_OF(vulkan->flights)].end =
        stream_fence(vulkan->stream);
    pipelines_save(&vulkan->stream->pipelines);
}

Status vulkan_wait(Instance *instance, const StepResult **results, Error *error) {
    Vulkan *vulkan = (Vulkan *)instance;
    INVARIANT(vulkan->waited_steps < vulkan->fenced_steps);
    const VulkanFlight *flight =
        &vulkan->flights[vulkan->waited_steps++ % COUNT_OF(vulkan->flights)];
    stream_wait(vulkan->stream, flight->end);
    *results = (const StepResult *)flight->results->mapped;
    instance->pooled = (const float *)(flight->results->mapped + result_bytes(&instance->limits));
    return driver_status(&vulkan->device->driver, error);
}
