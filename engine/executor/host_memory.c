#include "engine/executor/host_memory.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "config/base/numbers.h"
#include "kernels/backend.h"

static int32_t units_in(const HostMemory *memory, int32_t chunks) {
    return MIN(chunks * HOST_CHUNK_UNITS, memory->unit_limit);
}

static size_t chunk_bytes(const HostMemory *memory, int32_t chunk) {
    return (size_t)(units_in(memory, chunk + 1) - units_in(memory, chunk)) * HOST_UNIT_BYTES;
}

// Most of the time goes in page faults. They are taken here, and not under the driver's lock.
static Status make_chunk(Device *device, size_t bytes, char **chunk, Error *error) {
    char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
        return error_set(error, STATUS_TOO_LARGE, "%s", strerror(errno));
    }
    madvise(start, bytes, MADV_HUGEPAGE); // Only a hint.
    for (size_t offset = 0; offset < bytes; offset += BACKEND_ALLOCATION_UNIT) {
        start[offset] = 0;
    }
    const DeviceOperations *operations = device->operations;
    Status status =
        device->is_accelerator ? operations->lock_pages(device, start, bytes, error) : STATUS_OK;
    if (status != STATUS_OK) {
        munmap(start, bytes);
        return status;
    }
    *chunk = start;
    return STATUS_OK;
}

// It is called with the lock, and lets go of it meanwhile.
static void add_chunk(HostMemory *memory) {
    int32_t index = memory->begun++;
    pthread_mutex_unlock(&memory->lock);
    char *chunk = NULL;
    Error error;
    Status status = make_chunk(memory->device, chunk_bytes(memory, index), &chunk, &error);
    pthread_mutex_lock(&memory->lock);
    memory->chunks[index] = chunk;
    if (status != STATUS_OK && index < memory->end) {
        memory->end = index;
        log_warning(memory->log, "the host's KV cache stops growing at %zu MiB: %s",
                    (size_t)units_in(memory, index) * HOST_UNIT_BYTES >> 20, error.message);
    }
    while (memory->ready < memory->end && memory->chunks[memory->ready] != NULL) {
        memory->ready++;
    }
    memory->wake(memory->context);
}

static void *run(void *argument) {
    HostMemory *memory = argument;
    pthread_mutex_lock(&memory->lock);
    while (memory->begun < memory->end) {
        if (memory->begun < memory->wanted) {
            add_chunk(memory);
        } else {
            pthread_cond_wait(&memory->has_work, &memory->lock);
        }
    }
    pthread_mutex_unlock(&memory->lock);
    return NULL;
}

void host_memory_open(HostMemory *memory) {
    memory->end = DIVIDE_UP(memory->unit_limit, HOST_CHUNK_UNITS);
    memory->chunks = memory_allocate(memory->end, sizeof *memory->chunks);
    pthread_mutex_init(&memory->lock, NULL);
    pthread_cond_init(&memory->has_work, NULL);
    for (size_t i = 0; i < COUNT_OF(memory->threads); i++) {
        INVARIANT(pthread_create(&memory->threads[i], NULL, run, memory) == 0);
    }
}

void host_memory_close(HostMemory *memory) {
    pthread_mutex_lock(&memory->lock);
    memory->end = 0;
    pthread_cond_broadcast(&memory->has_work);
    pthread_mutex_unlock(&memory->lock);
    for (size_t i = 0; i < COUNT_OF(memory->threads); i++) {
        pthread_join(memory->threads[i], NULL);
    }
    for (int32_t i = 0; i < memory->begun; i++) {
        if (memory->chunks[i] == NULL) {
            continue;
        }
        if (memory->device->is_accelerator) {
            memory->device->operations->unlock_pages(memory->device, memory->chunks[i]);
        }
        munmap(memory->chunks[i], chunk_bytes(memory, i));
    }
    pthread_cond_destroy(&memory->has_work);
    pthread_mutex_destroy(&memory->lock);
    free(memory->chunks);
}

void host_memory_serve(HostMemory *memory, HostTier *tier) {
    int32_t wanted = DIVIDE_UP(tier->wanted, HOST_CHUNK_UNITS);
    pthread_mutex_lock(&memory->lock);
    host_tier_grow(tier, units_in(memory, memory->ready), memory->ready == memory->end);
    if (wanted > memory->wanted) {
        memory->wanted = wanted;
        pthread_cond_broadcast(&memory->has_work);
    }
    pthread_mutex_unlock(&memory->lock);
}
