// What the dispatcher's files share.
//
//   dispatcher.c  whose step is next
//   shares.c      how a tenant's weight and limits are spread over its models
//   kv_claims.c   when a model may take KV that another is holding
//   residence.c   whose weights are on the device, and how large the KV pool is
#pragma once

#include "config/base/memory.h"
#include "scheduler/dispatcher.h"
#include "scheduler/state.h"

#define LEAST_TURN_SECONDS 2.0

typedef enum {
    RESIDENCE_ON_DEVICE,
    RESIDENCE_LEAVING, // It gets no more steps.
    RESIDENCE_ON_HOST, // Until it has been fetched.
} Residence;

struct ModelQueue {
    void *owner;
    Scheduler *scheduler;
    double weight;       // What its tenants bring. 0 if it has no sequences.
    double time_share;   // Of the device, while it has sequences.
    double light_until;  // It has a light tenant, or has lately had one.
    double pass;         // Its device time over its share. The lowest goes first.
    double step_seconds; // Of its last step with no prompt, or a quicker one since.
    double device_seconds;

    ModelMemory memory;
    int32_t most_slabs; // That its pool could use.
    Residence residence;
    bool is_saved; // Or that has been tried.
    bool is_retired;
    uint64_t fetches;
    double used_at;
    double waiting_since; // For memory that other models have. Or else infinite.
    double turn_began;
    double caught_up_at; // Infinite until it has.
    double turn_seconds; // From then on.
    int32_t turn_slabs;  // Of the pool, that it may keep in its turn whatever its share.
};

typedef ARRAY_OF(ModelQueue *) QueueList;

// A tenant, over all models.
typedef struct {
    TenantShare share;
    uint64_t round; // The rest is zero unless this is the dispatcher's.
    int32_t models; // In which it has sequences.
    int32_t running;
    double kv_share;
    const SchedulerTenant *stalled; // Its part in the model that room is kept for, or NULL.
} TenantTally;

typedef struct {
    ModelQueue *queue;
    const Plan *plan;
    double time_share;       // The queue's, when it was planned.
    double expected_seconds; // What the queue has been charged for it so far.
} StepInFlight;

// The room for a model that is loading.
typedef struct {
    size_t asked;
    size_t granted;
    double since;
} Load;

struct Dispatcher {
    QueueList queues;              // In the order of their passes.
    ARRAY_OF(TenantTally) tenants; // By id.
    uint64_t round;

    StepInFlight steps[SCHEDULER_MAX_STEPS_IN_FLIGHT]; // A ring.
    uint64_t plans_made;
    uint64_t plans_committed;
    double charged_until;
    SchedulerStats removed;

    size_t full_budget;
    size_t budget; // Less, for a while after the device has lacked memory.
    double retreats_until;
    Load load;
    KvArena *arena;
    HostTier *host_tier;                // Or NULL.
    size_t copiers[OFFLOAD_DIRECTIONS]; // The place in `queues` of the last to have had a batch.
    size_t slab_bytes;
    int32_t most_slabs;
    int32_t last_slab;          // The highest number that has been used.
    ARRAY_OF(int32_t) unbacked; // Numbers up to that whose slabs have no memory.
    ARRAY_OF(int32_t) moving;   // Those of the transfer.
    MemoryTransfer transfer;
    ModelQueue *subject; // Of the transfer.
    bool is_shrinking;   // The pool is waiting for preempted sequences to leave.
    double due_at;
};

// dispatcher.c

void dispatcher_forget(Dispatcher *dispatcher, ModelQueue *queue);

// shares.c

// Gives each tenant in each scheduler its policy for the next step, and each queue its weight.
void shares_spread(Dispatcher *dispatcher, double now);

// kv_claims.c

// Keeps a block in each group for each running sequence to grow into.
void kv_claims_set_headrooms(Dispatcher *dispatcher);
// What it will keep once the sequences that are leaving have left.
int32_t kv_claims_slabs_kept(const ModelQueue *queue);
// In all, if it is short of blocks. Or else 0.
int32_t kv_claims_slabs_needed(const ModelQueue *queue);
// Whether it keeps more for its weight than `other`, or that is NULL.
bool kv_claims_gives_before(const ModelQueue *queue, const ModelQueue *other);
void kv_claims_preempt(ModelQueue *queue);
// Presses the first claim that can be met, and holds the other models back.
void kv_claims_press(Dispatcher *dispatcher, double now);

// residence.c

// Begins a transfer, if none is under way and one is called for.
void residence_plan(Dispatcher *dispatcher, double now);
// Of those that are waiting for memory, or NULL.
ModelQueue *residence_longest_waiting(const Dispatcher *dispatcher);
void residence_begin_turn(ModelQueue *queue, int32_t slabs, double now);
void residence_note_step(ModelQueue *queue, double now);
// If `taker` is waiting for it. That is NULL for a load.
double residence_turn_ends(const ModelQueue *queue, const ModelQueue *taker);
