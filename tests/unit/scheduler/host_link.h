// A make-believe host tier, and the copies to and from it. Memory comes late, and a batch is copied
// at some moment between its beginning and its end. Each unit of an entry has all of its contents,
// so one that is given out twice fails the test.
#pragma once

#include "kvcache/offload.h"

enum {
    LINK_BLOCK_BYTES = 2 * HOST_UNIT_BYTES, // As the tier is told.
    LINK_STATE_BYTES = 2 * HOST_UNIT_BYTES + 1,
    LINK_MOST_BYTES = 128, // Of the contents.
};

typedef struct {
    const HostEntry *entry;
    void *device;
    size_t bytes;
} LinkCopy;

typedef struct {
    void *owner;                // NULL while it is idle.
    ARRAY_OF(LinkCopy) pending; // Until they are made.
    int64_t first_step;         // They wait until so many have been computed.
} LinkLane;

typedef struct {
    HostTier *tier;
    char (*units)[LINK_MOST_BYTES];
    LinkLane lanes[OFFLOAD_DIRECTIONS];
    uint64_t random;
    int64_t restored_states;
} HostLink;

HostLink *host_link_create(int32_t units);
void host_link_free(HostLink *link);

// Makes the lane's copies at once.
void host_link_copy(HostLink *link, OffloadDirection direction);
// Perhaps grows the tier, and perhaps makes those copies. Returns whether their batch is to end.
bool host_link_advance(HostLink *link, OffloadDirection direction, int64_t steps_computed);
// Whether anything is yet to happen. `link` may be NULL.
bool host_link_is_busy(const HostLink *link);
