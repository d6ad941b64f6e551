#include "engine/core/mover.h"

#include <malloc.h>
#include <stdlib.h>

#include "config/base/clock.h"

// Pinned memory cannot be paged out, so the host must keep some for everything else.
#define PINNED_SHARE 0.75

static Device *device_of(const EngineModel *model) {
    return model->parts.runner.instance->device;
}

static Status count_as_pinned(Mover *mover, EngineModel *model, Error *error) {
    double bytes = (double)(mover->pinned_bytes + model->memory.weight_bytes);
    double most = PINNED_SHARE * (double)device_host_total();
    if (!model->is_pinned && bytes > most) {
        return error_set(error, STATUS_TOO_LARGE,
                         "the models do not fit the device together, and would take %.1f GiB of "
                         "host memory to wait in, where the limit is %.1f GiB",
                         bytes / RUNNER_GIB, most / RUNNER_GIB);
    }
    mover->pinned_bytes += model->is_pinned ? 0 : model->memory.weight_bytes;
    model->is_pinned = true;
    return STATUS_OK;
}

static Status grow(Mover *mover, Error *error) {
    if (mover->is_backed == NULL) {
        mover->is_backed = memory_allocate(mover->shared->slab_limit, sizeof *mover->is_backed);
    }
    for (; mover->grown < mover->transfer.slab_count; mover->grown++) {
        int32_t slab = mover->transfer.slabs[mover->grown];
        TRY(error_wrap(error, shared_commit_slab(mover->shared, slab, error), "the KV cache"));
        mover->is_backed[slab] = true;
    }
    return STATUS_OK;
}

static void give_up(Mover *mover, int32_t slab) {
    shared_decommit_slab(mover->shared, slab);
    mover->is_backed[slab] = false;
}

static Status carry_out(Mover *mover, Error *error) {
    const MemoryTransfer *transfer = &mover->transfer;
    EngineModel *model = transfer->owner;
    Device *device = mover->shared->stages[0].device;
    switch (transfer->kind) {
    case TRANSFER_SAVE:
        TRY(count_as_pinned(mover, model, error));
        return movable_save(device_of(model), device, error);
    case TRANSFER_EVICT:
        TRY(count_as_pinned(mover, model, error));
        return movable_evict(device_of(model), device, error);
    case TRANSFER_FETCH:
        return movable_fetch(device_of(model), device, error);
    case TRANSFER_FREE:
        mover->pinned_bytes -= model->is_pinned ? model->memory.weight_bytes : 0;
        engine_model_free(model);
        malloc_trim(0); // Or each arena that a load has used would keep a tokenizer's worth.
        return STATUS_OK;
    case TRANSFER_GROW:
        return grow(mover, error);
    default:
        for (int32_t i = 0; i < transfer->slab_count; i++) {
            give_up(mover, transfer->slabs[i]);
        }
        return STATUS_OK;
    }
}

static void *run(void *argument) {
    Mover *mover = argument;
    TransferKind kind = mover->transfer.kind;
    double started = clock_seconds();
    mover->status = carry_out(mover, &mover->error);
    if (mover->status != STATUS_OK) {
        log_error(mover->log, "cannot move memory: %s", mover->error.message);
    } else if (kind == TRANSFER_EVICT || kind == TRANSFER_FETCH) {
        const EngineModel *model = mover->transfer.owner;
        log_info(mover->log, "%s: %.2f GiB moved to the %s in %.2f s", model->name,
                 (double)model->memory.weight_bytes / RUNNER_GIB,
                 kind == TRANSFER_EVICT ? "host" : "device", clock_seconds() - started);
    }
    mailbox_send(mover->mailbox, (Message){.kind = MESSAGE_MOVED});
    return NULL;
}

void mover_begin(Mover *mover, const MemoryTransfer *transfer) {
    mover->is_busy = true;
    mover->transfer = *transfer;
    mover->grown = 0;
    INVARIANT(pthread_create(&mover->thread, NULL, run, mover) == 0);
}

void mover_end(Mover *mover) {
    pthread_join(mover->thread, NULL);
    mover->is_busy = false;
}

void mover_close(Mover *mover) {
    for (int32_t slab = 0; mover->is_backed != NULL && slab < mover->shared->slab_limit; slab++) {
        if (mover->is_backed[slab]) {
            give_up(mover, slab);
        }
    }
    free(mover->is_backed);
}
