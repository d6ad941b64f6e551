// What the models of an engine share on its devices: a queue of work, and the memory of the KV
// arena. Each model also opens the devices for itself, so that it loads while others serve.
#pragma once

#include <stdatomic.h>

#include "kernels/instance.h"
#include "kernels/movable.h"
#include "kvcache/offload.h"

// One for each device named. A slab has the same number in all of them.
typedef struct {
    Device *device;                    // For whoever is moving memory.
    Device *lanes[OFFLOAD_DIRECTIONS]; // For the copies of a host tier, if there is one.
    // The first model that has KV sets the rest, and gives slab 0 its memory.
    char *arena;
    size_t slab_bytes;
} SharedStage;

typedef struct {
    SharedStage stages[SETTINGS_MAX_DEVICES];
    int32_t stage_count;
    DeviceMemory at_start; // Of the first.
    int32_t slab_limit;    // The addresses have room for so many.
    // Only on a single card do weights and the arena draw on one budget.
    bool moves_weights;
    size_t budget;
    size_t offload_bytes; // The most that the host tier takes.
    MemoryGrant *grant;
    void *context;
    atomic_size_t host_bytes; // Of the models on the CPU.
} SharedDevices;

// Zero it first, and close it even if this fails.
Status shared_open(SharedDevices *shared, const Settings *settings, Error *error);
// All slabs but the first must have given up their memory.
void shared_close(SharedDevices *shared);

// For any device that `settings` name.
DeviceOptions shared_device_options(const Settings *settings, int32_t stage);

// Makes the arena, if there is none, to suit blocks of so many bytes on each stage.
Status shared_make_arena(SharedDevices *shared, Device *const *devices, const size_t *block_bytes,
                         Error *error);
// Of one slab, on all stages.
size_t shared_slab_bytes(const SharedDevices *shared);
Status shared_commit_slab(SharedDevices *shared, int32_t slab, Error *error);
void shared_decommit_slab(SharedDevices *shared, int32_t slab);
