#include "engine/core/offloader.h"

#include <stdlib.h>

#include "config/base/clock.h"
#include "engine/executor/host_copies.h"
#include "kernels/backend.h"

enum {
    // No more is queued at once, so a step's own uploads never wait long for the bus.
    BURST_BYTES = 32 << 20,
};

typedef struct {
    OffloadDirection direction;
    SharedDevices *shared;
    Mailbox *mailbox;
    EngineModel *model; // Whose batch is under way, or NULL.
    bool has_thread;
    bool blocks_have_moved; // Since its last batch began.
    pthread_t thread;

    // The thread's, until it is done.
    StageCopyList copies;
    Status status;
    Error error;
    double seconds;
    atomic_bool is_done;
} Lane;

struct Offloader {
    Dispatcher *dispatcher;
    HostTier *tier;
    HostMemory memory;
    Lane lanes[OFFLOAD_DIRECTIONS];
};

static void wake(void *mailbox) {
    mailbox_send(mailbox, (Message){.kind = MESSAGE_WAKE});
}

Offloader *offloader_open(SharedDevices *shared, Dispatcher *dispatcher, Mailbox *mailbox,
                          const Log *log) {
    int32_t units = (int32_t)(shared->offload_bytes / HOST_UNIT_BYTES);
    if (units == 0) {
        return NULL;
    }
    Device *pinner = shared->stages[0].lanes[OFFLOAD_STORE];
    for (int32_t i = 1; i < shared->stage_count && !pinner->is_accelerator; i++) {
        pinner = shared->stages[i].lanes[OFFLOAD_STORE];
    }
    Offloader *offloader = memory_allocate(1, sizeof *offloader);
    offloader->dispatcher = dispatcher;
    offloader->tier = host_tier_create(units);
    offloader->memory = (HostMemory){pinner, units, log, wake, .context = mailbox};
    host_memory_open(&offloader->memory);
    for (OffloadDirection direction = 0; direction < OFFLOAD_DIRECTIONS; direction++) {
        offloader->lanes[direction] = (Lane){direction, shared, .mailbox = mailbox};
    }
    dispatcher_set_host_tier(dispatcher, offloader->tier);
    return offloader;
}

void offloader_close(Offloader *offloader) {
    if (offloader != NULL) {
        host_memory_close(&offloader->memory);
        host_tier_free(offloader->tier);
        free(offloader->lanes[OFFLOAD_RESTORE].copies.items);
        free(offloader->lanes[OFFLOAD_STORE].copies.items);
        free(offloader);
    }
}

static Device *device_of(const Lane *lane, int32_t stage) {
    return lane->shared->stages[stage].lanes[lane->direction];
}

static void finish_queued(Lane *lane) {
    for (int32_t i = 0; i < lane->shared->stage_count; i++) {
        Status status = device_finish(device_of(lane, i), &lane->error);
        lane->status = status != STATUS_OK ? status : lane->status;
    }
}

static void *run(void *argument) {
    Lane *lane = argument;
    finish_queued(lane); // The steps that it follows are no part of its time.
    double started = clock_seconds();
    size_t queued = 0;
    for (size_t i = 0; i < lane->copies.count; i++) {
        const StageCopy *next = &lane->copies.items[i];
        Device *device = device_of(lane, next->stage);
        device->operations->copy_strided(device, &next->copy, lane->direction == OFFLOAD_STORE);
        queued += next->copy.width * next->copy.rows;
        if (queued >= BURST_BYTES || i + 1 == lane->copies.count) {
            finish_queued(lane);
            queued = 0;
        }
    }
    lane->seconds = clock_seconds() - started;
    lane->is_done = true;
    wake(lane->mailbox);
    return NULL;
}

static void follow_steps(const Lane *lane) {
    for (int32_t i = 0; i < lane->shared->stage_count; i++) {
        Device *device = device_of(lane, i);
        if (device->is_accelerator) {
            device->operations->follow(device, lane->shared->stages[i].device);
        }
    }
}

static void begin_batch(Offloader *offloader, Lane *lane) {
    OffloadBatch batch;
    lane->model = dispatcher_begin_copies(offloader->dispatcher, lane->direction, &batch);
    if (lane->model == NULL) {
        return;
    }
    lane->copies.count = 0;
    for (size_t i = 0; i < batch.count; i++) {
        host_copies_list(&lane->model->parts.runner, offloader->tier, &offloader->memory,
                         &batch.copies[i], &lane->copies);
    }
    if (batch.follows_steps || lane->blocks_have_moved) {
        follow_steps(lane);
    }
    lane->blocks_have_moved = false;
    lane->is_done = false;
    lane->has_thread = true;
    INVARIANT(pthread_create(&lane->thread, NULL, run, lane) == 0);
}

static void join(Lane *lane) {
    if (lane->has_thread) {
        pthread_join(lane->thread, NULL);
        lane->has_thread = false;
    }
}

void offloader_begin(Offloader *offloader) {
    if (offloader == NULL) {
        return;
    }
    host_memory_serve(&offloader->memory, offloader->tier);
    for (Lane *lane = offloader->lanes; lane < offloader->lanes + OFFLOAD_DIRECTIONS; lane++) {
        if (lane->model == NULL) {
            begin_batch(offloader, lane);
        }
    }
    host_memory_serve(&offloader->memory, offloader->tier); // Those stores may have wanted more.
}

Status offloader_end(Offloader *offloader, Error *error) {
    for (int direction = 0; offloader != NULL && direction < OFFLOAD_DIRECTIONS; direction++) {
        Lane *lane = &offloader->lanes[direction];
        if (lane->model == NULL || !lane->is_done) {
            continue;
        }
        join(lane);
        dispatcher_end_copies(lane->model->queue, lane->direction, lane->seconds);
        lane->model = NULL;
        if (lane->status != STATUS_OK) {
            *error = lane->error;
            return lane->status;
        }
    }
    return STATUS_OK;
}

void offloader_make_way(Offloader *offloader, const EngineModel *model) {
    for (int direction = 0; offloader != NULL && direction < OFFLOAD_DIRECTIONS; direction++) {
        Lane *lane = &offloader->lanes[direction];
        lane->blocks_have_moved = true;
        if (model != NULL ? lane->model == model : direction == OFFLOAD_STORE) {
            join(lane);
        }
    }
}
