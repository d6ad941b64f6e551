// Lets all that a device's instances have allocated leave for host memory, and return. It keeps its
// addresses, so views, descriptors and recorded steps stay valid.
#pragma once

#include "kernels/device.h"

// Called before the memory grows to `bytes` in all. It may wait until there is room.
typedef Status MemoryGrant(void *context, size_t bytes, Error *error);

// Before any instance has allocated. Nothing is freed until the device closes. In an engine,
// only the thread that loads may allocate, since it is the engine's thread that grants.
Status movable_open(Device *device, MemoryGrant *grant, void *context, Error *error);
// Asks at once for room for so many bytes more, which are about to be allocated.
Status movable_expect(Device *device, size_t bytes, Error *error);
// That it takes of the device, or of the host once it has been saved. 0 unless it is movable.
size_t movable_bytes(const Device *device);

// These may run on a thread of their own. They work through `mover`, a device of the same card.
// Copies the weights, if it has not yet. Steps may go on.
Status movable_save(Device *device, Device *mover, Error *error);
// Saves the rest too, and gives the memory up. All work must have finished. A failure leaves it.
Status movable_evict(Device *device, Device *mover, Error *error);
// A failure leaves it on the host.
Status movable_fetch(Device *device, Device *mover, Error *error);
