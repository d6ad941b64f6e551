#include "engine/executor/memory.h"

#include <inttypes.h>

#include "config/base/numbers.h"

// The host's memory is shared with everything else, so by default a pool takes little of it.
#define HOST_POOL_BYTES ((size_t)2 << 30)

// Of the memory for the pools, the most that state takes by default. The rest is for KV.
#define SEQUENCES_SHARE 0.375
#define SNAPSHOTS_SHARE 0.125

enum {
    SNAPSHOTS_A_SEQUENCE = 4, // Where memory allows.
    FEWEST_SNAPSHOTS = 4,
    COMPANY_DIVISOR = 4, // Of those shares on a card with several models: state is never lent.
};

static DeviceMemory memory_for(const Runner *runner, Device *device) {
    const SharedDevices *shared = runner->shared;
    bool is_movable = shared != NULL && shared->moves_weights;
    DeviceMemory memory = is_movable ? shared->at_start : device_memory(device);
    size_t taken = is_movable ? movable_bytes(device)
                   : shared != NULL && !device->is_accelerator
                       ? shared->host_bytes - runner->host_bytes
                       : 0;
    memory.free -= MIN(taken, memory.free);
    return memory;
}

void runner_count_host_bytes(Runner *runner) {
    for (int32_t i = 0; runner->shared != NULL && i < runner->stage_count; i++) {
        const Instance *instance = runner->stages[i].instance;
        size_t bytes = instance->device->is_accelerator ? 0 : instance->allocated_bytes;
        runner->host_bytes += bytes;
        runner->shared->host_bytes += bytes;
    }
}

DeviceLoad runner_device(const Runner *runner, const Settings *settings, int32_t stage) {
    Device *own = runner->stages[stage].instance->device;
    DeviceLoad device = {.is_accelerator = own->is_accelerator,
                         .shares_host_memory = own->shares_host_memory,
                         .memory = memory_for(runner, own)};
    for (int32_t i = 0; i < runner->stage_count; i++) {
        if (runner->stages[i].instance->device != own) {
            continue;
        }
        device.stage_count++;
        device.weight_bytes += stage_weight_bytes(&runner->stages[i]);
        device.token_bytes += stage_token_bytes(&runner->stages[i]);
        device.state_bytes += stage_state_bytes(&runner->stages[i]);
        device.slab_bytes += runner->slab_blocks > 0 ? runner->shared->stages[i].slab_bytes : 0;
    }
    double spare = device.is_accelerator ? 1 - settings->gpu_memory_utilization : 0;
    size_t spare_bytes = (size_t)(spare * (double)device.memory.total);
    device.usable = device.memory.free - MIN(device.memory.free, spare_bytes);
    return device;
}

Status runner_expect_weights(const Runner *runner, Error *error) {
    return movable_expect(runner->instance->device, stage_weight_bytes(runner->stages), error);
}

Status runner_check_weights(const Runner *runner, const Settings *settings, Error *error) {
    for (int32_t i = 0; i < runner->stage_count; i++) {
        DeviceLoad device = runner_device(runner, settings, i);
        if (device.weight_bytes > device.memory.free) {
            return error_set(error, STATUS_TOO_LARGE,
                             "the weights for %s take %.1f GiB, and %.1f GiB is free: quantise "
                             "them, or list more devices in --device",
                             runner->stages[i].instance->description,
                             (double)device.weight_bytes / RUNNER_GIB,
                             (double)device.memory.free / RUNNER_GIB);
        }
    }
    return STATUS_OK;
}

// What the pools may take when their size is not given.
static size_t default_pool_bytes(const Runner *runner, const Settings *settings,
                                 const DeviceLoad *device) {
    if (device->is_accelerator && !device->shares_host_memory) {
        return device->usable;
    }
    // Room for a length that was asked for, with its last block and the null block.
    size_t tokens = (size_t)settings->max_model_len + (size_t)2 * runner->limits.block_size;
    return MIN(MAX(HOST_POOL_BYTES, tokens * device->token_bytes), device->usable / 2);
}

Status runner_size_state(Runner *runner, const Settings *settings, Error *error) {
    if (runner->state_bytes == 0) {
        return STATUS_OK;
    }
    double by_default = INT32_MAX; // Slots, on the device that has room for fewest.
    size_t at_most = SIZE_MAX;
    for (int32_t i = 0; i < runner->stage_count; i++) {
        DeviceLoad device = runner_device(runner, settings, i);
        if (device.state_bytes > 0) {
            size_t slots = default_pool_bytes(runner, settings, &device) / device.state_bytes;
            slots /= settings->models != NULL && device.is_accelerator ? COMPANY_DIVISOR : 1;
            by_default = MIN(by_default, (double)slots);
            at_most = MIN(at_most, device.memory.free / device.state_bytes);
        }
    }
    int32_t *sequences = &runner->limits.sequences;
    if (settings->max_num_seqs == 0) {
        *sequences = MIN(*sequences, MAX((int32_t)(SEQUENCES_SHARE * by_default), 1));
    }
    int32_t snapshots = settings->state_snapshots;
    if (snapshots == 0) {
        snapshots = MIN((int32_t)(SNAPSHOTS_SHARE * by_default), SNAPSHOTS_A_SEQUENCE * *sequences);
        snapshots = MAX(snapshots, FEWEST_SNAPSHOTS);
    }
    // With no prefix cache, they serve only to start further choices from their prompt.
    snapshots = settings->enable_prefix_caching ? snapshots : MIN(snapshots, FEWEST_SNAPSHOTS);
    runner->state_slots = *sequences + snapshots;
    if ((size_t)runner->state_slots >= at_most) {
        return error_set(error, STATUS_TOO_LARGE,
                         "the state of %d sequences and %d snapshots takes %.1f GiB, which is not "
                         "free: see --max-num-seqs and --state-snapshots",
                         *sequences, snapshots,
                         runner->state_slots * (double)runner->state_bytes / RUNNER_GIB);
    }
    return STATUS_OK;
}

// Lowers `*most` to the blocks that the device has room for.
static Status fit_blocks(const Runner *runner, const Settings *settings, const DeviceLoad *device,
                         int64_t *most, Error *error) {
    size_t block_bytes = runner->limits.block_size * device->token_bytes;
    size_t bytes = settings->kv_cache_tokens > 0 ? device->memory.free
                   : settings->kv_cache_bytes > 0
                       ? MIN((size_t)settings->kv_cache_bytes, device->memory.free)
                       : default_pool_bytes(runner, settings, device);
    if (block_bytes > 0) {
        *most = MIN(*most, (int64_t)(bytes / block_bytes) - 1);
    }
    if (runner->slab_blocks > 0 && device->is_accelerator && block_bytes > 0) {
        bool is_given = settings->kv_cache_tokens > 0 || settings->kv_cache_bytes > 0;
        size_t slabs = (is_given ? device->memory.free : bytes) / device->slab_bytes;
        *most = MIN(*most, ((int64_t)slabs - 1) * runner->slab_blocks / runner->groups.count);
    }
    if (*most < 1) {
        return error_set(error, STATUS_TOO_LARGE,
                         "no memory is left for the KV cache: %.1f of %.1f GiB is free%s",
                         (double)device->memory.free / RUNNER_GIB,
                         (double)device->memory.total / RUNNER_GIB,
                         device->is_accelerator ? "; see --gpu-memory-utilization" : "");
    }
    return STATUS_OK;
}

static Status fit_length(Runner *runner, const Settings *settings, Error *error) {
    int32_t pool_tokens =
        groups_tokens_for(&runner->groups, runner_pool_blocks(runner), runner->limits.length);
    if (settings->max_model_len > pool_tokens) {
        return error_set(error, STATUS_TOO_LARGE,
                         "--max-model-len is %d, but the KV cache holds %d tokens",
                         settings->max_model_len, pool_tokens);
    }
    runner->max_model_len = pool_tokens;
    if (runner->max_model_len < runner->limits.length) {
        log_warning(&settings->log, "max-model-len is cut from %d to the KV cache's %d tokens",
                    runner->limits.length, pool_tokens);
    }
    return STATUS_OK;
}

Status runner_size_kv(Runner *runner, const Settings *settings, Error *error) {
    if (shape_is_encoder(model_shape(runner->model))) { // Its blocks are only numbers.
        runner->block_count = RUNNER_MAX_BLOCKS;
        runner->max_model_len = runner->limits.length;
        return STATUS_OK;
    }
    int64_t block_size = runner->limits.block_size;
    int64_t most = RUNNER_MAX_BLOCKS / runner->groups.count;
    for (int32_t i = 0; i < runner->stage_count; i++) {
        DeviceLoad device = runner_device(runner, settings, i);
        TRY(fit_blocks(runner, settings, &device, &most, error));
    }
    // An encoder's blocks stand for no memory.
    int64_t given = shape_is_encoder(model_shape(runner->model)) ? 0 : settings->kv_cache_tokens;
    if (given > most * block_size) {
        return error_set(error, STATUS_TOO_LARGE,
                         "--kv-cache-tokens is %" PRId64 ", but there is room for %" PRId64, given,
                         most * block_size);
    }
    runner->block_count = (int32_t)(given > 0 ? DIVIDE_UP(given, block_size) : most);
    return fit_length(runner, settings, error);
}
