// The memory of the host tier, in chunks that threads of its own allocate and pin, since that takes
// about a second for each 2 GB.
#pragma once

#include <pthread.h>

#include "kernels/device.h"
#include "kvcache/host_tier.h"

enum {
    HOST_MEMORY_THREADS = 4,
    // The driver keeps other threads out while it pins one, so they are small.
    HOST_CHUNK_UNITS = (32 << 20) / HOST_UNIT_BYTES,
};

// Start with the first five set.
typedef struct {
    Device *device; // That pins it for all cards.
    int32_t unit_limit;
    const Log *log;
    void (*wake)(void *context); // Called when it has grown, or failed to.
    void *context;
    pthread_t threads[HOST_MEMORY_THREADS];

    pthread_mutex_t lock; // Guards the rest. A chunk that is `ready` does not change.
    pthread_cond_t has_work;
    char **chunks;
    int32_t wanted;
    int32_t begun;
    int32_t ready;
    int32_t end; // The first that could not be had, or else their count.
} HostMemory;

void host_memory_open(HostMemory *memory);
void host_memory_close(HostMemory *memory);

// Gives the tier what has come, and asks for what it wants.
void host_memory_serve(HostMemory *memory, HostTier *tier);

static inline char *host_memory_unit(const HostMemory *memory, int32_t unit) {
    return memory->chunks[unit / HOST_CHUNK_UNITS] +
           (size_t)(unit % HOST_CHUNK_UNITS) * HOST_UNIT_BYTES;
}
