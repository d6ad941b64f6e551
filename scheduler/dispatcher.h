// Shares one device among the schedulers of several models: its time, the KV pool, and the room for
// weights. A step belongs to one model, so the dispatcher decides whose is next. Like a scheduler,
// it reads no clock and does no I/O.
#pragma once

#include "kvcache/arena.h"
#include "kvcache/offload.h"
#include "scheduler/scheduler.h"
#include "scheduler/share.h"

typedef struct Dispatcher Dispatcher;
typedef struct ModelQueue ModelQueue; // One model's place in it.

typedef struct {
    size_t weight_bytes; // All that leaves the device with it. 0 if it never leaves.
    int32_t slab_blocks; // 0 if it takes nothing from the arena.
    size_t slab_bytes;   // The same for all that do.
    size_t block_bytes;  // In the host tier, as the next.
    size_t state_bytes;
} ModelMemory;

typedef enum {
    TRANSFER_NONE,
    TRANSFER_SAVE,   // Copy a model's weights to the host, while it goes on.
    TRANSFER_EVICT,  // Finish that, and give up its memory on the device.
    TRANSFER_FETCH,  // Bring it back.
    TRANSFER_FREE,   // It was retired, and the dispatcher has forgotten it.
    TRANSFER_SHRINK, // Give up the memory of these slabs, once the relocations are made.
    TRANSFER_GROW,   // Give them memory.
} TransferKind;

// Slow work on the device's memory, for the caller to do while steps go on. There is one at a time.
typedef struct {
    TransferKind kind;
    void *owner;
    const int32_t *slabs;
    int32_t slab_count;
    // Who must be refused if it fails: the owner of a model with sequences, or the load, or nobody.
    void *waiter;
    bool is_for_load;
} MemoryTransfer;

// What to do next, in this order. It lasts until the next, but for the plan and the transfer.
typedef struct {
    const Relocation *relocations;
    size_t relocation_count;
    const MemoryTransfer *transfer; // A new one, or NULL.
    void *owner;                    // Of the model that the next two are for, or NULL.
    const AuxiliaryWork *auxiliary;
    const Plan *plan; // May be NULL.
    double due_at;    // When to ask again, though nothing else happens. It may be infinite.
} Dispatch;

// Weights and slabs together may take `budget` bytes, or what one model needs alone.
Dispatcher *dispatcher_create(size_t budget);
// It must have no models, and no transfer.
void dispatcher_free(Dispatcher *dispatcher);

// For the models that are added afterwards. It must outlast them.
void dispatcher_set_host_tier(Dispatcher *dispatcher, HostTier *tier);

// Asks for room for the one model that is loading: so many bytes in all, or 0 if it has failed.
void dispatcher_reserve(Dispatcher *dispatcher, size_t bytes, double now);
bool dispatcher_has_reserved(const Dispatcher *dispatcher);
// The model takes over that room. The arena grows to hold the pool of `limits`, where it can.
ModelQueue *dispatcher_add(Dispatcher *dispatcher, void *owner, const SchedulerLimits *limits,
                           ModelMemory memory);
// All its sequences must have ended. It goes in a TRANSFER_FREE.
void dispatcher_retire(ModelQueue *queue);

// For all but setting policies, planning and committing.
Scheduler *dispatcher_scheduler(const ModelQueue *queue);
// As arena_places.
const BlockPlace *dispatcher_places(const ModelQueue *queue);

void dispatcher_set_share(Dispatcher *dispatcher, TenantShare share);

// As scheduler_plan and scheduler_commit. The limit on plans in flight is over all models.
Dispatch dispatcher_plan(Dispatcher *dispatcher, double now);
void dispatcher_commit(Dispatcher *dispatcher, const ItemOutcome *outcomes, double now);
// The model has had the device from `since` until `now`, for work that is no step.
void dispatcher_charge(Dispatcher *dispatcher, ModelQueue *queue, double since, double now);
// `grown` counts the first of its slabs that a TRANSFER_GROW has given memory, even if it failed.
void dispatcher_end_transfer(Dispatcher *dispatcher, bool has_failed, int32_t grown, double now);

// As offload_begin, for each model in turn. Returns the batch's owner, or NULL if there is none.
// The device must have been given all that has been decided.
void *dispatcher_begin_copies(Dispatcher *dispatcher, OffloadDirection direction,
                              OffloadBatch *batch);
void dispatcher_end_copies(ModelQueue *queue, OffloadDirection direction, double seconds);

// That the arena has at present.
size_t dispatcher_pool_bytes(const Dispatcher *dispatcher);
ModelStats dispatcher_model_stats(const ModelQueue *queue);
// Over all models. The counters include those that have gone.
SchedulerStats dispatcher_stats(const Dispatcher *dispatcher);
