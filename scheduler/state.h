// What the scheduler's files share.
//
//   scheduler.c   a sequence's life: waiting, running, leaving
//   plan.c        what goes into a step
//   prefix.c      what the prefix cache gives and gets
//   restores.c    how a sequence waits for what the host has of it
//   fair_share.c  whose turn it is
//   preemption.c  who gives way when slots or blocks run out
//   claims.c      when a waiting sequence may take the place of running ones
//   speculation.c which draft tokens are worth a row
//   recurrence.c  where a recurrent model's state is saved
//   images.c      which image a sequence is waiting for
//   adapters.c    which adapters are on the device
//   shift.c       how a sequence goes on beyond its context
#pragma once

#include <sys/queue.h>

#include "config/base/memory.h"
#include "kvcache/offload.h"
#include "scheduler/draft_depth.h"
#include "scheduler/scheduler.h"

// Sequences in one state, and the sum of the blocks in their tables.
typedef struct {
    int32_t sequences;
    int32_t blocks;
} Holding;

// The grounds on which a waiting sequence may have others preempted. claims.c explains each.
enum {
    CLAIM_FIRST_TURN = 1 << 0,
    CLAIM_SHARE = 1 << 1,
    CLAIM_DEBT = 1 << 2,
    CLAIM_OVERDUE = 1 << 3,
    CLAIM_COMBINATIONS = 1 << 4,
};

enum {
    // Steps stay short for this long after a light tenant leaves: its next request would wait
    // behind two.
    LIGHT_MEMORY_SECONDS = 5,
};

// Who else may be waiting for a step to end.
typedef enum {
    COMPANY_NONE,
    COMPANY_OTHER_MODELS,
    COMPANY_LIGHT, // Another model has a light tenant.
} Company;

typedef struct {
    Heap deferred;         // Parked, for want of a slot.
    uint64_t deferred_at;  // The plans that had been made when the first of them was.
    uint64_t passing_ends; // The sequences that had arrived by then.
    int32_t held;          // Slots, as last counted.
    int32_t last_counted;
} TenantAdapters;

typedef struct {
    uint64_t adapter;  // Or 0.
    uint64_t given_at; // In plans made.
    uint64_t kept_in;  // The last round in which it was needed.
} AdapterSlot;

typedef ARRAY_OF(Sequence *) SequenceList;

typedef struct {
    AdapterSlot *slots; // [1 + limits.adapters]. The first is not used.
    uint64_t round;     // Of planning, whether or not it gives a plan.
    int32_t loads_left; // In this round.
    SequenceList holders;
} AdapterSlots;

// A tenant that has sequences waiting, and none running. Zeroed when it starts one.
typedef struct {
    bool has_begun;
    double since;
    bool has_lacked_share; // Of the pool, at any time.
} Stall;

struct SchedulerTenant {
    int32_t id;
    SchedulerPolicy policy;
    int32_t max_extent; // Of a sequence that has all of `policy.max_blocks`.
    // The dispatcher sets these five from what the tenant has in other models.
    int32_t max_held; // What that leaves of `policy.max_blocks`.
    int32_t running_elsewhere;
    bool holds_elsewhere;
    bool gives_way; // What is left of its share of the pool is kept for another model.
    Stall stall;
    PoolAccount *account;
    Heap waiting;
    Heap prefilling; // Running sequences that have not yet chosen a token since their admission.
    int32_t running;
    int32_t parked;
    Holding leaving;
    TenantAdapters adapters;

    // Service over weight, beyond that of the tenant that has been kept waiting with the least.
    double lead;
    double light_until;
    uint64_t backlog_ends; // The sequences that arrived before this one have seen another start.
    bool is_refused;       // In the step that is being planned.
    HeapNode in_line;
    HeapNode in_idle;
    bool is_present;
    TAILQ_ENTRY(SchedulerTenant) in_present;
};

struct Scheduler {
    SchedulerLimits limits;
    CacheGroups groups;
    Pool *pool;
    Sequence **slots; // [limits.slots], NULL where free.
    int32_t *free_slots;
    int32_t free_slot_count;
    int32_t waiting;
    int32_t parked;
    Holding leaving;
    uint64_t arrivals;
    uint64_t claims; // That have preempted.
    AdapterSlots adapters;

    SchedulerTenant **tenants; // By id. NULL until seen.
    int32_t tenant_count;
    size_t tenant_capacity;
    TAILQ_HEAD(, SchedulerTenant) present; // Those with sequences or a lead.
    Heap idle;                             // Those that have had sequences. The last light first.
    double baseline;                       // What the next step takes off every lead.

    // Of the step that is being planned.
    Company company;
    bool is_held_back;     // It may admit nothing, for the room is another model's.
    int32_t blocks_wanted; // By the first in line that has found too few, or 0.
    Heap line;             // The tenants that want rows for a prompt.
    double busy_weight;    // Of the tenants with sequences.
    bool has_refused;      // Some tenant has found no room.
    Holding promised; // Room that is free or on its way, and kept for sequences earlier in line.
    int32_t unmet[CLAIM_COMBINATIONS]; // By grounds: the fewest blocks that were claimed in vain.
    int32_t given_rows;                // That images have taken.
    Sequence **paused; // [limits.slots]: prompts whose chunk has stopped short of the budget.
    int32_t paused_count;
    Sequence **victims;        // [limits.slots]: scratch, for those that may be preempted.
    const BlockTable **tables; // [limits.slots][groups.count]: scratch.
    AuxiliaryWork auxiliary;

    Plan plans[SCHEDULER_MAX_STEPS_IN_FLIGHT]; // A ring.
    uint64_t plans_made;
    uint64_t plans_committed;
    double committed_at;
    double row_seconds;  // In the last step that had many rows, or 0.
    double unit_seconds; // A decode step's time, over `weight_rows` and its own rows.
    double stall;        // What speculation has lately cost beyond its rows, in decode steps.
    DraftDepth draft_depth;
    SchedulerStats stats; // Less the load.
};

// scheduler.c

// The first sequence of `waiting` or `prefilling`, or NULL.
Sequence *scheduler_first(const Heap *queue);
// Sequences, less those that are leaving.
int32_t scheduler_running(const Scheduler *scheduler);
// The blocks that other models leave it at present.
int32_t scheduler_pool_size(const Scheduler *scheduler);
// What it would add to its tenant's blocks, and one in each group for each of the tenant's running
// sequences to grow into, lest one step's admission be the next one's preemption.
int32_t scheduler_blocks_wanted(const Scheduler *scheduler, const Sequence *sequence);
// What it must find available in the pool.
int32_t scheduler_blocks_to_admit(const Scheduler *scheduler, const Sequence *sequence);
// Puts a sequence's tables in `list`, and returns how many it has.
int32_t scheduler_list_tables(const Scheduler *scheduler, const Sequence *sequence,
                              const BlockTable **list);
// Starts a waiting sequence. There must be a slot, and blocks for it.
void scheduler_admit(Scheduler *scheduler, Sequence *sequence);
// Sets a waiting sequence aside, until scheduler_release.
void scheduler_park(Scheduler *scheduler, Sequence *sequence);
// Takes a running sequence out of future steps. If it has not ended, it will wait again.
void scheduler_retire(Scheduler *scheduler, Sequence *sequence);
// A step that named the sequence is over. That may free it.
void scheduler_end_flight(Scheduler *scheduler, Sequence *sequence);

// plan.c

// Makes the item its sequence's last, if that may go no further.
void plan_end_if_complete(Scheduler *scheduler, PlanItem *item);
// Learns what a row costs from the time that the device spent on a plan.
void plan_time_step(Scheduler *scheduler, const Plan *plan, double seconds);

// prefix.c

// What the prefix cache can supply of a waiting sequence.
typedef struct {
    PrefixMatch blocks; // To share.
    int32_t tokens;     // Of those, and of any tail to copy after them.
} CachedPrefix;

CachedPrefix prefix_match(const Scheduler *scheduler, const Sequence *sequence);
// Gives a waiting sequence that, and blocks for the rest of its tokens, so that a prompt that
// starts can always finish.
void prefix_fill_tables(Scheduler *scheduler, Sequence *sequence);
// Caches what a committed item has computed, with so many of its draft tokens.
void prefix_publish(Scheduler *scheduler, const PlanItem *item, int32_t accepted);

// restores.c

// Makes a sequence that is being admitted wait for all the restores that have been queued.
void restores_await(Scheduler *scheduler, Sequence *sequence);
// As offload_end, and lets the sequences that were waiting for those copies go on.
void restores_end_copies(Scheduler *scheduler, OffloadDirection direction, double seconds);

// fair_share.c

int32_t fair_share_sequence_count(const SchedulerTenant *tenant);
// The tenant has a new sequence.
void fair_share_notice(Scheduler *scheduler, SchedulerTenant *tenant);
// Lines the tenants up for a step. Returns whether the step must be short.
bool fair_share_begin_step(Scheduler *scheduler, double now);
// The tenant whose turn it is, or NULL.
SchedulerTenant *fair_share_first(const Scheduler *scheduler);
// The sequence that the tenant would have run next, or NULL.
Sequence *fair_share_next_prompt(const Scheduler *scheduler, const SchedulerTenant *tenant);
// Whether the tenant's share of the pool has room for its first waiting sequence.
bool fair_share_has_kv_left(const Scheduler *scheduler, const SchedulerTenant *tenant);
// Whether the tenant's own limits let it start its first waiting sequence.
bool fair_share_is_within_limits(const Scheduler *scheduler, const SchedulerTenant *tenant);
// Whether any tenant's own limits would let it start a sequence.
bool fair_share_could_start(const Scheduler *scheduler);
// Adds to the lead of the sequence's tenant.
void fair_share_charge(const Sequence *sequence, int32_t prompt_tokens, int32_t output_tokens);
// Puts the tenant back in line by what it has been charged, if it wants more.
void fair_share_end_turn(Scheduler *scheduler, SchedulerTenant *tenant);
// This step will not give the tenant all that it wants.
void fair_share_keep_waiting(Scheduler *scheduler, const SchedulerTenant *tenant);
// There is no room for the waiting sequence whose turn it is.
void fair_share_refuse(Scheduler *scheduler, SchedulerTenant *tenant);
bool fair_share_is_light(const Scheduler *scheduler, const SchedulerTenant *tenant);
// Whether it is light, or has nothing running and no backlog. If so, it has a head start.
bool fair_share_is_modest(const Scheduler *scheduler, const SchedulerTenant *tenant);
// Whether its lead is more than the service of a step's rows.
bool fair_share_is_ahead(const Scheduler *scheduler, const SchedulerTenant *tenant);
// Its lead, less any head start. The line is in this order.
double fair_share_standing(const Scheduler *scheduler, const SchedulerTenant *tenant);

// preemption.c

// The larger of the tenant's parts of the slots and of the pool, if it had so many more of each,
// over the part that its weight gives it. What is leaving does not count.
double preemption_footprint(const Scheduler *scheduler, const SchedulerTenant *tenant,
                            Holding more);
// Gives its turn to a sequence that is being admitted, and has taken what the cache has of it.
void preemption_begin_turn(const Scheduler *scheduler, Sequence *sequence);
bool preemption_is_in_turn(const Scheduler *scheduler, const Sequence *sequence);
// Preempts the one of the first `count` `victims` that should go first, to make room for `taker`.
void preemption_take_one(Scheduler *scheduler, int32_t count, const SchedulerTenant *taker);
// Preempts the running sequence that should go first, for another model's sake.
void preemption_yield(Scheduler *scheduler);
int32_t preemption_blocks_in_turn(const Scheduler *scheduler);
// Whether a running sequence is still computing again what a preemption has cost it.
bool preemption_is_catching_up(const Scheduler *scheduler);
// Shifts each running sequence that has filled its context, and gives each the blocks that it
// lacks, where that can be done now.
void preemption_grow_sequences(Scheduler *scheduler);

// claims.c

// Forgets the last step's promises, and makes the claim of the first in line.
void claims_begin_step(Scheduler *scheduler);
// Whether there is room to admit a waiting sequence now. If there is none, it makes its claim, and
// is promised what is on its way.
bool claims_find_room(Scheduler *scheduler, Sequence *sequence);

// speculation.c

// Adds draft tokens to a plan that has only decodes, up to `budget` rows in all, if they should
// pay.
void speculation_plan(Scheduler *scheduler, Plan *plan, int32_t budget);
// Gives the item's sequence the draft tokens that were right, and charges its tenant for those
// alone.
void speculation_commit(Scheduler *scheduler, const PlanItem *item, const ItemOutcome *outcome);
// After a commit, moves on the items in flight that lag.
void speculation_catch_up(Scheduler *scheduler);
// Learns from the time that the device spent on a plan, or waiting for it.
void speculation_time_step(Scheduler *scheduler, const Plan *plan, double seconds);

// recurrence.c

// Gives a slot of state to a sequence that is about to start from the prefix.
void recurrence_admit(Scheduler *scheduler, Sequence *sequence, CachedPrefix prefix);
// Gives the item its slots of state, and may bring its end forward.
void recurrence_plan(Scheduler *scheduler, PlanItem *item);
// If the item ends at a cut, the snapshot that is held for it until it is committed. Or else 0.
int32_t recurrence_cut_snapshot(const PlanItem *item);
// Once the item's blocks have been published.
void recurrence_commit(Scheduler *scheduler, const PlanItem *item);
// Caches the snapshot that the sequence holds, if any. No step in flight may name it.
void recurrence_end_saves(Scheduler *scheduler, Sequence *sequence);
// That, and gives up its own slot of state.
void recurrence_release(Scheduler *scheduler, Sequence *sequence);

// images.c

// The image that must be encoded before a waiting sequence may start, or -1.
int32_t images_next(const Scheduler *scheduler, const Sequence *sequence);
// Brings the item's end forward to fit the given rows that the step has left, and takes them.
void images_fit_item(Scheduler *scheduler, PlanItem *item);
// False if the sequence's next row is in a whole image, whose rest needs over `room` rows.
bool images_have_room(const Scheduler *scheduler, const Sequence *sequence, int32_t room);
// If its next `rows` would end inside a whole image: those up to the image's end if they are no
// more than `most`, and else those before it.
int32_t images_round_rows(const Sequence *sequence, int32_t rows, int32_t most);

// adapters.c

// Keeps the slots that are needed, and finds some for deferred sequences, perhaps by preemption.
void adapters_begin_step(Scheduler *scheduler);
// Makes every deferred sequence a waiting one again.
void adapters_recall_all(Scheduler *scheduler);
// Whether a waiting sequence needs no slot, or may start in one that has its adapter.
bool adapters_is_ready(const Scheduler *scheduler, const Sequence *sequence);
// Gives a waiting sequence the slot that it needs, if any, or else defers it.
bool adapters_take_slot(Scheduler *scheduler, Sequence *sequence);

// shift.c

// Makes room in a sequence that is full, unless a step in flight names it.
void shift_sequence(Scheduler *scheduler, Sequence *sequence);
void shift_clear(AuxiliaryWork *auxiliary);
