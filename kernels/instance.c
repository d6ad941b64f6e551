#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/backend.h"
#include "kernels/profile.h"

// An instance that needs more than the device has makes a larger one. The smaller lasts as long as
// its users, whose recorded steps hold its address.
struct Scratch {
    char *memory;
    size_t bytes;
    int32_t users;
};

Instance *instance_open(Device *device, Format format) {
    static const Fusions none = {0};
    Instance *instance = device->operations->open_instance(device, format);
    instance->device = device;
    if (instance->fusions == NULL || device->options.disables_fusion) {
        instance->fusions = &none;
    }
    if (instance->description[0] == 0) {
        memcpy(instance->description, device->description, sizeof instance->description);
    }
    device->instance_count++;
    return instance;
}

// What is allocated once the instance has its limits is no weight, and may change.
static Status allocate(Instance *instance, size_t bytes, void **memory, Error *error) {
    Device *device = instance->device;
    return device->movable != NULL
               ? movable_allocate(device, MAX(bytes, 1), instance->limits.rows > 0, memory, error)
               : device->operations->allocate(device, MAX(bytes, 1), memory, error);
}

static void deallocate(Device *device, void *memory) {
    if (device->movable == NULL) {
        device->operations->free(device, memory);
    }
}

static void leave_scratch(Device *device, Scratch *scratch) {
    if (scratch != NULL && --scratch->users == 0) {
        device->scratch = device->scratch != scratch ? device->scratch : NULL;
        device->allocated_bytes -= scratch->bytes;
        deallocate(device, scratch->memory);
        free(scratch);
    }
}

void instance_close(Instance *instance) {
    profile_close(instance);
    Instance closed = *instance;
    Device *device = closed.device;
    instance->operations->close(instance);
    for (size_t i = 0; i < closed.allocation_count; i++) {
        deallocate(device, closed.allocations[i]);
    }
    device->allocated_bytes -= closed.allocated_bytes;
    leave_scratch(device, closed.scratch);
    free(closed.allocations);
    free((void *)closed.limits.attention);
    if (--device->instance_count == 0 && device->is_released) {
        device_release(device);
    }
}

Status instance_reserve(Instance *instance, size_t bytes, void *pointer, Error *error) {
    return instance_reserve_pool(instance, bytes, 1, pointer, error);
}

Status instance_reserve_pool(Instance *instance, size_t item_bytes, size_t count, void *pointer,
                             Error *error) {
    Device *device = instance->device;
    size_t bytes = item_bytes * count;
    void *memory = NULL;
    TRY(device->operations->allocate_pool != NULL && bytes > 0
            ? device->operations->allocate_pool(device, item_bytes, count, &memory, error)
            : allocate(instance, bytes, &memory, error));
    MEMORY_APPEND(instance->allocations, instance->allocation_count, instance->allocation_capacity,
                  memory);
    instance->allocated_bytes += bytes;
    device->allocated_bytes += bytes;
    memcpy(pointer, &memory, sizeof memory);
    return STATUS_OK;
}

Status instance_take_scratch(Instance *instance, const ScratchPart *parts, size_t count,
                             Error *error) {
    Device *device = instance->device;
    Scratch needed = {0};
    for (size_t i = 0; i < count; i++) {
        needed.bytes += ROUND_UP(parts[i].bytes, BACKEND_ALIGNMENT);
    }
    if (device->scratch == NULL || device->scratch->bytes < needed.bytes) {
        TRY(allocate(instance, needed.bytes, (void **)&needed.memory, error));
        device->scratch = memory_copy(&needed, 1, sizeof needed);
        device->allocated_bytes += needed.bytes;
    }
    instance->scratch = device->scratch;
    instance->scratch->users++;
    char *next = instance->scratch->memory;
    for (size_t i = 0; i < count; i++) {
        memcpy(parts[i].pointer, &next, sizeof next);
        next += ROUND_UP(parts[i].bytes, BACKEND_ALIGNMENT);
    }
    return STATUS_OK;
}

bool instance_can_speculate(const Instance *instance) {
    return instance->operations->accept != NULL;
}

Status instance_allocate(Instance *instance, size_t bytes, View *view, Error *error) {
    *view = (View){0};
    return instance_reserve(instance, bytes, &view->buffer, error);
}

void instance_upload(Instance *instance, View view, const void *data, size_t bytes) {
    instance->device->operations->copy(instance->device, view_address(view), data, bytes, true);
}

void instance_download(Instance *instance, View view, void *data, size_t bytes) {
    instance->device->operations->copy(instance->device, data, view_address(view), bytes, true);
}

Status instance_load_matrix(Instance *instance, MatrixKind kind, const MatrixPart *parts,
                            int32_t part_count, Matrix **matrix, Error *error) {
    Status status =
        instance->operations->load_matrix(instance, kind, parts, part_count, matrix, error);
    if (status == STATUS_OK) {
        (*matrix)->index = instance->matrix_count++;
    }
    return error_wrap(error, status, "%s", parts[0].weights.name);
}

Status instance_load_matrix_group(Instance *instance, MatrixKind kind, const MatrixPart *parts,
                                  int32_t part_count, int32_t count, MatrixGroup **group,
                                  Error *error) {
    Status status = instance->operations->load_matrix_group(instance, kind, parts, part_count,
                                                            count, group, error);
    if (status == STATUS_OK) {
        (*group)->member.index = instance->matrix_count;
        instance->matrix_count += count;
    }
    return error_wrap(error, status, "%s", parts[0].weights.name);
}

Status instance_prepare(Instance *instance, const StepLimits *limits, Error *error) {
    instance->limits = *limits;
    instance->limits.attention =
        memory_copy(limits->attention, limits->attention_count, sizeof *limits->attention);
    for (int32_t i = 0; i < limits->attention_count; i++) {
        instance->group_count = MAX(instance->group_count, limits->attention[i].group + 1);
    }
    instance->page_bytes = format_bytes(limits->kv_format, step_page_numbers(limits));
    if (limits->adapters > 0) {
        Status status = instance_reserve(instance, limits->adapters * limits->adapter_bytes,
                                         &instance->adapter_pool, error);
        TRY(error_wrap(error, status, "--max-loras %d with --max-lora-rank %d", limits->adapters,
                       limits->adapter_rank));
    }
    return instance->operations->prepare(instance, error);
}

Status instance_create_state_pool(Instance *instance, int32_t slots, View *pool, Error *error) {
    *pool = (View){0};
    size_t slot_bytes = instance->limits.state_size * sizeof(float);
    TRY(instance_reserve_pool(instance, slot_bytes, slots, &pool->buffer, error));
    instance->state_pool = view_address(*pool);
    return STATUS_OK;
}

Status instance_create_kv_pool(Instance *instance, int32_t rows, int32_t blocks, View *pool,
                               Error *error) {
    *pool = (View){0};
    size_t pages = (size_t)rows * blocks;
    TRY(instance_reserve_pool(instance, instance->page_bytes, pages, &pool->buffer, error));
    instance_borrow_kv_pool(instance, view_address(*pool), rows, blocks, blocks);
    return STATUS_OK;
}

void instance_borrow_kv_pool(Instance *instance, char *pool, int32_t rows, int32_t blocks,
                             int32_t block_limit) {
    instance->kv_pool = pool;
    instance->kv_rows = rows;
    instance->kv_blocks = blocks;
    instance->kv_block_limit = block_limit;
}

void instance_plan(Instance *instance, const StepBatch *batch) {
    const StepLimits *limits = &instance->limits;
    INVARIANT(batch->row_count <= limits->rows && batch->sample_count <= batch->row_count);
    INVARIANT(batch->sequence_count <= limits->sequences && batch->ban_count <= limits->bans);
    INVARIANT(batch->given_count <= limits->given_rows);
    INVARIANT(batch->pool_count <= (limits->pooled_width > 0 ? batch->sequence_count : 0));
    INVARIANT(batch->speculation == NULL || limits->speculates);
    INVARIANT(!batch->verifies || batch->row_count <= limits->sequences);
    instance->adapts =
        limits->adapters > 0 && instance->device->options.deterministic && !batch->is_draft;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        INVARIANT(batch->sequences[i].length + batch->sequences[i].slack <= limits->length);
        INVARIANT(batch->sequences[i].adapter <= limits->adapters);
        instance->adapts |= batch->sequences[i].adapter != STEP_NO_ADAPTER;
    }
    profile_begin_step(instance, batch);
    instance->operations->plan(instance, batch);
    PROFILE(instance, ACTIVITY_UPLOAD_BATCH, work_of_upload(limits, batch, instance->group_count));
}

void instance_run(Instance *instance, ForwardPass *pass, void *context) {
    if (instance->profile != NULL) {
        pass(context); // A recording would replay it with no reading of the clock.
    } else {
        instance->operations->run(instance, pass, context);
    }
}

const int32_t *instance_drafts(Instance *instance, int32_t slot) {
    return instance->operations->drafts(instance, slot);
}

void instance_fence(Instance *instance) {
    instance->operations->fence(instance);
}

Status instance_wait(Instance *instance, const StepResult **results, Error *error) {
    return instance->operations->wait(instance, results, error);
}
