// Decides which tokens each step computes, and shares the steps, the slots and the KV pool between
// tenants. It reads no clock and does no I/O, so the same calls always give the same plans.
//
// Plans are committed in the order they were made, and one may be made while another is in flight,
// unless that one verifies the n-gram proposer's tokens.
#pragma once

#include "scheduler/sequence.h"
#include "scheduler/stats.h"

typedef struct Scheduler Scheduler;

enum {
    SCHEDULER_MAX_STEPS_IN_FLIGHT = 2,
};

// What bounds speculation. A count of 0 is no bound.
typedef struct {
    int32_t rows;   // Of a step that has draft tokens.
    int32_t tokens; // Drafted for a step, in all its sequences.
    int32_t depth;  // Of a sequence's draft. A drafter then always goes so deep.
    // If not 0, a drafter on the device takes the n-gram proposer's place. This is a first guess at
    // the time that it takes for a token, as a share of a decode step's.
    double drafter_cost;
} DraftLimits;

typedef struct {
    int32_t rows;  // In one step.
    int32_t slots; // Sequences that run at once. At most `rows`.
    int32_t block_size;
    int32_t block_count; // Besides the null block.
    // The cache groups beyond the first, and each one's window or 0. A model that has state, or
    // shifts, has one group, with no window.
    int32_t more_groups;
    int32_t windows[GROUPS_MAX];
    bool is_shared; // Another tenant may turn up at any moment.
    // Rows that take as long to compute as the weights take to read. 0 turns speculation off.
    int32_t weight_rows;
    DraftLimits drafts;
    bool is_pipelined;      // The device takes a step while it is running another.
    bool recomputes_shifts; // No keys are moved, so a preemption changes no result.
    int32_t given_rows;     // Of images, in one step.
    int32_t adapters;       // Slots for them on the device, or 0.

    // An item is all of its prompt. One that is longer than `rows` has a step to itself.
    bool is_encoder;

    // Besides the null slot, a recurrent model has `slots` and
    // `snapshot_count` slots of state. Snapshots may have any that no sequence has.
    bool has_state;
    int32_t snapshot_count;
    int32_t snapshot_spacing; // The fewest tokens that a snapshot must spare. At least 1.
} SchedulerLimits;

typedef struct {
    double weight;
    int32_t max_running; // 0 is no limit.
    int32_t max_blocks;  // At most the pool's. A sequence ends when it fills them all by itself.
} SchedulerPolicy;

// One sequence's part of a step: rows for its tokens from `start` up to `end`.
typedef struct {
    Sequence *sequence;
    int32_t start;
    int32_t end;
    int32_t first_new; // The rows before this one only make up for a preemption.
    bool admitted;     // The sequence has just been given its slot.
    bool chooses;      // The last row chooses the token at `end`.
    bool is_last;      // Committing it ends the sequence.
    bool is_retracted; // What it chooses is void.
    // Further rows, from `end` on, for the drafter's tokens or the sequence's `draft_tokens`. Each
    // chooses a token too, which stands if that draft token and those before it were the tokens
    // chosen.
    int32_t draft_count;
    // The draft tokens of its sequence in the plan before. Until that is committed, the item is as
    // if none of them stood, and the device moves it on by those that do.
    int32_t lag;
    int32_t dropped; // A row's position is its token's index, less this.
    // Slots of state, or 0: its own, and one that it is copied to after the step.
    int32_t state_slot;
    int32_t save_slot;
} PlanItem;

// What came of an item that chooses.
typedef struct {
    int32_t accepted; // So many of its draft tokens come before the token.
    int32_t token;
    int32_t drafts[NGRAM_MAX_DRAFT_TOKENS]; // Those.
} ItemOutcome;

typedef struct {
    PlanItem *items; // Those of a single row come first.
    int32_t item_count;
    int32_t single_row_count;
    int32_t row_count;
    BlockPair *restores; // Slots of state to copy before the step, in this order.
    int32_t restore_count;
    bool has_drafts;
    int32_t depth; // Of every draft, if they are a drafter's. Or else 0.
    double made_at;
} Plan;

// The blocks of one sequence whose tokens now stand `distance` positions earlier. At 0, a copy.
typedef struct {
    BlockPair *pairs;
    int32_t count;
    int32_t distance;
} Shift;

// Work on an image of a waiting sequence, as much as `rows` of a prompt would be.
typedef struct {
    Sequence *sequence; // NULL if there is none.
    int32_t image;
    int32_t rows;
} EncoderWork;

// What planning asks for besides a step. The shifts go to the device in order, before any step that
// it does not have yet.
typedef struct {
    Shift *shifts;
    int32_t shift_count;
    EncoderWork encoding;
} AuxiliaryWork;

Scheduler *scheduler_create(const SchedulerLimits *limits);
// Every sequence must have ended, and every plan been committed.
void scheduler_free(Scheduler *scheduler);

// The tenant's latest policy holds for all its sequences. At first it has weight 1 and no limits.
void scheduler_set_policy(Scheduler *scheduler, int32_t tenant_id, const SchedulerPolicy *policy);
// Takes over `sequence`, whose prompt must fit in the pool, as must its context if it shifts.
void scheduler_add(Scheduler *scheduler, Sequence *sequence, int32_t tenant_id);
// Ends a sequence, if committing its last item has not. Either way, it is freed once no plan in
// flight names it.
void scheduler_cancel(Scheduler *scheduler, Sequence *sequence);

// The next step, which lasts until it is committed. NULL if nothing can run until a sequence is
// added, a plan committed or an image encoded.
const Plan *scheduler_plan(Scheduler *scheduler, double now);
// What the last scheduler_plan also asked for, even if it gave NULL.
const AuxiliaryWork *scheduler_auxiliary_work(const Scheduler *scheduler);
// Charges the sequence's tenant for work outside the steps, such as an encoding, as much as `rows`.
void scheduler_charge(const Sequence *sequence, int32_t rows);
// One of the sequence's images has its rows.
void scheduler_mark_encoded(Sequence *sequence, int32_t image);
// Gives a sequence no further rows until it is released. It must be yet to be added, or choose a
// token in the latest plan, where none of its draft tokens is to stand.
void scheduler_hold(Sequence *sequence);
// As scheduler_hold for a sequence in the latest plan, and voids its choice. Once released, it
// starts again as after a preemption.
void scheduler_retract(Scheduler *scheduler, Sequence *sequence);
void scheduler_release(Scheduler *scheduler, Sequence *sequence);
// The oldest plan in flight has been computed. `outcomes[i]` is that of item i, if it chooses.
void scheduler_commit(Scheduler *scheduler, const ItemOutcome *outcomes, double now);

SchedulerStats scheduler_stats(const Scheduler *scheduler);
SchedulerLoad scheduler_tenant_load(const Scheduler *scheduler, int32_t tenant_id);
// Goes through the ids of the tenants that may have a load, from -1 back to -1. Idle ones cost
// no time.
int32_t scheduler_next_tenant(const Scheduler *scheduler, int32_t tenant_id);
