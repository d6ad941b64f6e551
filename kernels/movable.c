// Allocations follow one another in a reserved range, which is given memory a granule at a time.
// What an instance allocates before it is prepared are its weights, which never change. A granule
// that has nothing else is copied to the host only once.
#include "kernels/movable.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/backend.h"

enum {
    MOST_GRANULES = 512, // Each costs a few calls to the driver.
};

typedef struct {
    void *copy; // In pinned host memory, or NULL.
    bool changes;
} Granule;

struct MovableMemory {
    MemoryGrant *grant;
    void *context;
    char *base;
    size_t granule_bytes;
    size_t used;
    bool is_evicted;
    size_t count;
    Granule granules[MOST_GRANULES];
};

static char *granule_address(const MovableMemory *memory, size_t index) {
    return memory->base + index * memory->granule_bytes;
}

Status movable_open(Device *device, MemoryGrant *grant, void *context, Error *error) {
    size_t bytes = DIVIDE_UP(device_memory(device).total, MOST_GRANULES);
    MovableMemory memory = {grant, context, .granule_bytes = ROUND_UP(bytes, BACKEND_GRANULE)};
    TRY(device_reserve(device, MOST_GRANULES * memory.granule_bytes, &memory.base, error));
    device->movable = memory_copy(&memory, 1, sizeof memory);
    return STATUS_OK;
}

static void decommit(Device *mover, const MovableMemory *memory, size_t count) {
    for (size_t i = 0; i < count; i++) {
        device_decommit(mover, granule_address(memory, i), memory->granule_bytes);
    }
}

void movable_close(Device *device) {
    MovableMemory *memory = device->movable;
    decommit(device, memory, memory->is_evicted ? 0 : memory->count);
    device_unreserve(device, memory->base, MOST_GRANULES * memory->granule_bytes);
    for (size_t i = 0; i < memory->count && memory->granules[i].copy != NULL; i++) {
        device->operations->unpin(device, memory->granules[i].copy);
    }
    free(memory);
}

Status movable_expect(Device *device, size_t bytes, Error *error) {
    const MovableMemory *memory = device->movable;
    return memory != NULL
               ? memory->grant(memory->context,
                               ROUND_UP(memory->used + bytes, memory->granule_bytes), error)
               : STATUS_OK;
}

Status movable_allocate(Device *device, size_t bytes, bool changes, void **address, Error *error) {
    MovableMemory *memory = device->movable;
    size_t end = memory->used + ROUND_UP(bytes, BACKEND_ALLOCATION_UNIT);
    size_t count = DIVIDE_UP(end, memory->granule_bytes);
    if (count > MOST_GRANULES) {
        return error_set(error, STATUS_TOO_LARGE, "%s is too small for %zu MiB",
                         device->description, end >> 20);
    }
    if (count > memory->count) {
        TRY(movable_expect(device, end - memory->used, error));
    }
    for (; memory->count < count; memory->count++) {
        TRY(device_commit(device, granule_address(memory, memory->count), memory->granule_bytes,
                          error));
    }
    for (size_t i = memory->used / memory->granule_bytes; i < count; i++) {
        memory->granules[i].changes |= changes;
    }
    *address = memory->base + memory->used;
    memory->used = end;
    return STATUS_OK;
}

size_t movable_bytes(const Device *device) {
    return device->movable != NULL ? device->movable->count * device->movable->granule_bytes : 0;
}

static void copy_out(const MovableMemory *memory, Device *mover, size_t index) {
    mover->operations->copy(mover, memory->granules[index].copy, granule_address(memory, index),
                            memory->granule_bytes, false);
}

Status movable_save(Device *device, Device *mover, Error *error) {
    MovableMemory *memory = device->movable;
    Status status = STATUS_OK;
    for (size_t i = 0; i < memory->count && status == STATUS_OK; i++) {
        Granule *granule = &memory->granules[i];
        if (granule->copy == NULL) {
            status = mover->operations->pin(mover, memory->granule_bytes, &granule->copy, error);
            if (status == STATUS_OK && !granule->changes) {
                copy_out(memory, mover, i);
            }
        }
    }
    TRY(device_finish(mover, error));
    return status;
}

Status movable_evict(Device *device, Device *mover, Error *error) {
    MovableMemory *memory = device->movable;
    TRY(movable_save(device, mover, error));
    for (size_t i = 0; i < memory->count; i++) {
        if (memory->granules[i].changes) {
            copy_out(memory, mover, i);
        }
    }
    TRY(device_finish(mover, error));
    decommit(mover, memory, memory->count);
    memory->is_evicted = true;
    return STATUS_OK;
}

// One granule crosses the bus while the next is given its memory.
Status movable_fetch(Device *device, Device *mover, Error *error) {
    MovableMemory *memory = device->movable;
    Status status = STATUS_OK;
    size_t count = 0;
    for (; count < memory->count; count++) {
        char *address = granule_address(memory, count);
        if ((status = device_commit(mover, address, memory->granule_bytes, error)) != STATUS_OK) {
            break;
        }
        mover->operations->copy(mover, address, memory->granules[count].copy, memory->granule_bytes,
                                false);
    }
    Status copied = device_finish(mover, error);
    status = copied != STATUS_OK ? copied : status;
    memory->is_evicted = status != STATUS_OK;
    decommit(mover, memory, memory->is_evicted ? count : 0);
    return status;
}
