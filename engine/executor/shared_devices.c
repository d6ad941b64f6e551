#include "engine/executor/shared_devices.h"

#include <math.h>

#include "config/base/numbers.h"
#include "kernels/backend.h"

#define HOST_SLAB_BYTES ((size_t)32 << 20)
// So that an int32_t can number the smallest pages.
#define MOST_ARENA_BYTES ((size_t)512 << 30)
// Of the memory that the process may use: the host tier's by default, and at the most.
#define OFFLOAD_SHARE 0.25
#define MOST_OFFLOAD_SHARE 0.75

enum {
    CARD_SLABS = 256,       // Each costs a few calls to the driver.
    FEWEST_SLAB_BLOCKS = 8, // Of the first model.
};

DeviceOptions shared_device_options(const Settings *settings, int32_t stage) {
    return (DeviceOptions){settings->devices[stage].index,
                           settings->threads,
                           settings->deterministic,
                           settings->kernel_set,
                           .rival_threads = settings->threads,
                           .disables_fusion = settings->disable_fusion,
                           .disables_cascade = settings->disable_cascade_attn};
}

static Status size_host_tier(SharedDevices *shared, const Settings *settings, Error *error) {
    const Device *unable = NULL;
    for (int32_t i = 0; i < shared->stage_count; i++) {
        const Device *device = shared->stages[i].device;
        unable = device->operations->copy_strided == NULL ? device : unable;
    }
    double total = (double)device_host_total();
    double bytes = settings->kv_offloading_size * 0x1p30;
    if (settings->kv_offloading_size == SETTINGS_AUTO_SIZE) {
        bool suits = shared->stages[0].device->is_accelerator && unable == NULL;
        bytes = suits ? OFFLOAD_SHARE * total : 0;
    }
    if (bytes > 0 && unable != NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "--kv-offloading-size does not work on %s",
                         unable->description);
    }
    if (bytes > MOST_OFFLOAD_SHARE * total) {
        return error_set(error, STATUS_TOO_LARGE,
                         "--kv-offloading-size may be at most %.1f, since the process may use "
                         "%.1f GiB of memory",
                         floor(MOST_OFFLOAD_SHARE * total / 0x1p30 * 10) / 10, total / 0x1p30);
    }
    shared->offload_bytes = ROUND_UP((size_t)bytes, HOST_UNIT_BYTES);
    return STATUS_OK;
}

static Status open_host_tier(SharedDevices *shared, const Settings *settings, Error *error) {
    TRY(size_host_tier(shared, settings, error));
    if (shared->offload_bytes == 0) {
        return STATUS_OK;
    }
    for (SharedStage *stage = shared->stages; stage < shared->stages + shared->stage_count;
         stage++) {
        for (int lane = 0; lane < OFFLOAD_DIRECTIONS; lane++) {
            TRY(device_open(stage->device->kind, &stage->device->options, &settings->log,
                            &stage->lanes[lane], error));
        }
    }
    log_info(&settings->log, "the host's KV cache may grow to %.2f GiB",
             (double)shared->offload_bytes / 0x1p30);
    return STATUS_OK;
}

Status shared_open(SharedDevices *shared, const Settings *settings, Error *error) {
    for (; shared->stage_count < MAX(settings->device_count, 1); shared->stage_count++) {
        int32_t stage = shared->stage_count;
        DeviceOptions options = shared_device_options(settings, stage);
        options.threads = 1;
        options.deterministic = true; // It computes nothing, and so needs no cuBLASLt.
        TRY(device_open(settings->devices[stage].kind, &options, &settings->log,
                        &shared->stages[stage].device, error));
    }
    TRY(open_host_tier(shared, settings, error));
    Device *first = shared->stages[0].device;
    shared->at_start = device_memory(first);
    // A profile's log lies among the weights, and is written as another model takes a slab.
    shared->moves_weights = first->is_accelerator && device_can_reserve(first) &&
                            shared->stage_count == 1 && settings->profile == NULL;
    size_t spare =
        (size_t)((1 - settings->gpu_memory_utilization) * (double)shared->at_start.total);
    size_t usable = shared->at_start.free - MIN(spare, shared->at_start.free);
    shared->budget = shared->moves_weights ? usable : SIZE_MAX;
    return STATUS_OK;
}

static void free_arena(const SharedDevices *shared, SharedStage *stage, Device *device) {
    if (stage->arena != NULL) {
        device_decommit(device, stage->arena, stage->slab_bytes);
        device_unreserve(device, stage->arena, shared->slab_limit * stage->slab_bytes);
        stage->arena = NULL;
    }
}

void shared_close(SharedDevices *shared) {
    for (int32_t i = 0; i < shared->stage_count; i++) {
        free_arena(shared, &shared->stages[i], shared->stages[i].device);
        for (int lane = 0; lane < OFFLOAD_DIRECTIONS && shared->stages[i].lanes[lane] != NULL;
             lane++) {
            device_release(shared->stages[i].lanes[lane]);
        }
        device_release(shared->stages[i].device);
    }
}

static void size_slabs(SharedDevices *shared, Device *const *devices, const size_t *block_bytes) {
    size_t blocks = SIZE_MAX;
    for (int32_t i = 0; i < shared->stage_count; i++) {
        size_t bytes = devices[i]->is_accelerator ? device_memory(devices[i]).total / CARD_SLABS
                                                  : HOST_SLAB_BYTES;
        blocks = block_bytes[i] > 0 ? MIN(blocks, bytes / block_bytes[i]) : blocks;
    }
    shared->slab_limit = INT32_MAX;
    for (int32_t i = 0; i < shared->stage_count; i++) {
        size_t bytes = MAX(MAX(blocks, FEWEST_SLAB_BLOCKS) * block_bytes[i], 1);
        shared->stages[i].slab_bytes = ROUND_UP(bytes, BACKEND_GRANULE);
        // Twice the memory, since a slab is not full to its end.
        size_t slabs = MIN(2 * device_memory(devices[i]).total, MOST_ARENA_BYTES) /
                       shared->stages[i].slab_bytes;
        shared->slab_limit = (int32_t)MIN((size_t)shared->slab_limit, slabs);
    }
}

static Status reserve_arena(const SharedDevices *shared, SharedStage *stage, Device *device,
                            Error *error) {
    size_t bytes = shared->slab_limit * stage->slab_bytes;
    char *arena;
    TRY(device_reserve(device, bytes, &arena, error));
    Status status = device_commit(device, arena, stage->slab_bytes, error);
    if (status != STATUS_OK) {
        device_unreserve(device, arena, bytes);
        return status;
    }
    stage->arena = arena;
    return STATUS_OK;
}

// Through the loading model's devices, since another thread may be using the shared ones.
Status shared_make_arena(SharedDevices *shared, Device *const *devices, const size_t *block_bytes,
                         Error *error) {
    if (shared->stages[0].arena != NULL) {
        return STATUS_OK;
    }
    size_slabs(shared, devices, block_bytes);
    Status status = STATUS_OK;
    for (int32_t i = 0; i < shared->stage_count && status == STATUS_OK; i++) {
        status = reserve_arena(shared, &shared->stages[i], devices[i], error);
    }
    for (int32_t i = 0; i < shared->stage_count && status != STATUS_OK; i++) {
        free_arena(shared, &shared->stages[i], devices[i]);
    }
    return status;
}

size_t shared_slab_bytes(const SharedDevices *shared) {
    size_t bytes = 0;
    for (int32_t i = 0; i < shared->stage_count; i++) {
        bytes += shared->stages[i].slab_bytes;
    }
    return bytes;
}

static void decommit_slab(SharedDevices *shared, int32_t slab, int32_t stage_count) {
    for (const SharedStage *stage = shared->stages; stage < shared->stages + stage_count; stage++) {
        device_decommit(stage->device, stage->arena + slab * stage->slab_bytes, stage->slab_bytes);
    }
}

Status shared_commit_slab(SharedDevices *shared, int32_t slab, Error *error) {
    if (slab >= shared->slab_limit) {
        return error_set(error, STATUS_TOO_LARGE, "the KV cache would be larger than the memory");
    }
    for (int32_t i = 0; i < shared->stage_count; i++) {
        const SharedStage *stage = &shared->stages[i];
        Status status = device_commit(stage->device, stage->arena + slab * stage->slab_bytes,
                                      stage->slab_bytes, error);
        if (status != STATUS_OK) {
            decommit_slab(shared, slab, i);
            return status;
        }
    }
    return STATUS_OK;
}

void shared_decommit_slab(SharedDevices *shared, int32_t slab) {
    decommit_slab(shared, slab, shared->stage_count);
}
