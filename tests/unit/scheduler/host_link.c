#include "tests/unit/scheduler/host_link.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/numbers.h"
#include "tests/unit/scheduler/device.h"

HostLink *host_link_create(int32_t units) {
    HostLink *link = memory_allocate(1, sizeof *link);
    link->tier = host_tier_create(units);
    link->units = memory_allocate(units, sizeof *link->units);
    return link;
}

void host_link_free(HostLink *link) {
    if (link != NULL) {
        host_tier_free(link->tier);
        free(link->lanes[OFFLOAD_RESTORE].pending.items);
        free(link->lanes[OFFLOAD_STORE].pending.items);
        free(link->units);
        free(link);
    }
}

static void make_copy(HostLink *link, OffloadDirection direction, const LinkCopy *copy) {
    CHECK(copy->bytes <= LINK_MOST_BYTES && copy->entry->holders > 0);
    int32_t unit = copy->entry->first_unit;
    for (int32_t i = 0; i < copy->entry->unit_count; i++, unit = link->tier->next[unit]) {
        CHECK(unit < link->tier->backed);
        if (direction == OFFLOAD_STORE) {
            memcpy(link->units[unit], copy->device, copy->bytes);
        } else if (i == 0) {
            memcpy(copy->device, link->units[unit], copy->bytes);
        }
        CHECK(memcmp(copy->device, link->units[unit], copy->bytes) == 0);
    }
    link->restored_states += direction == OFFLOAD_RESTORE &&
                             copy->entry->unit_count > LINK_BLOCK_BYTES / HOST_UNIT_BYTES;
}

void host_link_copy(HostLink *link, OffloadDirection direction) {
    LinkLane *lane = &link->lanes[direction];
    for (size_t i = 0; i < lane->pending.count; i++) {
        make_copy(link, direction, &lane->pending.items[i]);
    }
    lane->pending.count = 0;
}

static bool toss(HostLink *link) {
    return device_mix(device_mix(++link->random, 0), 0) >> 63;
}

bool host_link_advance(HostLink *link, OffloadDirection direction, int64_t steps_computed) {
    HostTier *tier = link->tier;
    if (toss(link)) {
        host_tier_grow(tier, MIN(tier->backed + 64, tier->wanted), false);
    }
    const LinkLane *lane = &link->lanes[direction];
    if (steps_computed >= lane->first_step && toss(link)) {
        host_link_copy(link, direction);
    }
    return lane->owner != NULL && lane->pending.count == 0 && toss(link);
}

bool host_link_is_busy(const HostLink *link) {
    return link != NULL &&
           (link->lanes[OFFLOAD_RESTORE].owner != NULL ||
            link->lanes[OFFLOAD_STORE].owner != NULL || link->tier->backed < link->tier->wanted);
}
