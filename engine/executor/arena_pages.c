#include "engine/executor/arena_pages.h"

#include "config/base/memory.h"
#include "config/base/numbers.h"

// Pages are counted from the arena's start, so one may lie across the start of a slab.
static size_t blocks_in_slab(const Stage *stage, size_t slab_bytes) {
    size_t page_bytes = stage->instance->page_bytes;
    size_t pages = slab_bytes / page_bytes;
    return (pages - (pages > 0 && slab_bytes % page_bytes != 0)) / stage->kv_rows;
}

Status arena_pages_fit(Runner *runner, Error *error) {
    if (runner->shared == NULL || runner_token_bytes(runner) == 0) {
        return STATUS_OK;
    }
    Device *devices[SETTINGS_MAX_DEVICES];
    size_t block_bytes[SETTINGS_MAX_DEVICES];
    for (int32_t i = 0; i < runner->stage_count; i++) {
        const Stage *stage = &runner->stages[i];
        devices[i] = stage->instance->device;
        if (!device_can_reserve(devices[i])) {
            return STATUS_OK;
        }
        block_bytes[i] = stage->instance->page_bytes * stage->kv_rows;
    }
    TRY(shared_make_arena(runner->shared, devices, block_bytes, error));
    size_t blocks = RUNNER_MAX_BLOCKS;
    for (int32_t i = 0; i < runner->stage_count; i++) {
        size_t slab_bytes = runner->shared->stages[i].slab_bytes;
        if (block_bytes[i] > 0) {
            blocks = MIN(blocks, blocks_in_slab(&runner->stages[i], slab_bytes));
        }
        if (blocks == 0) {
            return error_set(error, STATUS_UNSUPPORTED,
                             "a block of its KV cache takes %zu MiB, and the pool is shared in "
                             "pieces of %zu MiB: lower --block-size, or load this model first",
                             block_bytes[i] >> 20, slab_bytes >> 20);
        }
    }
    runner->slab_blocks = (int32_t)blocks;
    return STATUS_OK;
}

void arena_pages_give(Runner *runner) {
    int32_t slabs = runner->shared->slab_limit;
    for (int32_t i = 0; i < runner->stage_count; i++) {
        Stage *stage = &runner->stages[i];
        const SharedStage *shared = &runner->shared->stages[i];
        size_t page_bytes = stage->kv_rows > 0 ? stage->instance->page_bytes : SIZE_MAX / 2;
        stage->first_pages = memory_allocate(slabs, sizeof *stage->first_pages);
        for (int32_t slab = 0; slab < slabs; slab++) {
            stage->first_pages[slab] = (int32_t)DIVIDE_UP(slab * shared->slab_bytes, page_bytes);
        }
        instance_borrow_kv_pool(stage->instance, shared->arena, stage->kv_rows, runner->slab_blocks,
                                stage->first_pages[slabs - 1] + runner->slab_blocks);
    }
}

int32_t arena_page_at(const Stage *stage, BlockPlace place) {
    return stage->first_pages[place.slab] + place.index;
}

int32_t arena_page_of(const Runner *runner, const Stage *stage, int32_t block) {
    return runner->places != NULL ? arena_page_at(stage, runner->places[block]) : block;
}

static int32_t table_length(const Runner *runner, const StepSequence *sequence) {
    return step_table_length(sequence, runner->limits.block_size);
}

StepBatch arena_pages_of_batch(Runner *runner, const Stage *stage, const StepBatch *batch) {
    if (runner->places == NULL) {
        return *batch;
    }
    size_t count = 0;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        count += (size_t)runner->groups.count * table_length(runner, &batch->sequences[i]);
    }
    PagedTables *tables = &runner->paged;
    tables->pages =
        memory_grow(tables->pages, &tables->page_capacity, count, sizeof *tables->pages);
    tables->sequences = memory_grow(tables->sequences, &tables->sequence_capacity,
                                    batch->sequence_count, sizeof *tables->sequences);
    int32_t *pages = tables->pages;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        StepSequence *sequence = &tables->sequences[i];
        *sequence = batch->sequences[i];
        int32_t length = table_length(runner, sequence);
        for (int32_t group = 0; group < runner->groups.count; group++, pages += length) {
            const int32_t *blocks = sequence->blocks[group];
            for (int32_t j = 0; j < length; j++) {
                pages[j] = arena_page_at(stage, runner->places[blocks[j]]);
            }
            sequence->blocks[group] = pages;
        }
    }
    StepBatch paged = *batch;
    paged.sequences = tables->sequences;
    return paged;
}
