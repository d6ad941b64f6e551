// Decides which tokens each step computes, and shares the steps, the slots and the KV pool between
// tenants. It reads no clock and does no I/O, so the same calls always give the same plans.
//
// Plans are committed in the order they were made, and one may be made while another is in flight,
// unless that one checks guesses.
#pragma once

#include "scheduler/sequence.h"

typedef struct Scheduler Scheduler;

enum {
    SCHEDULER_MAX_STEPS_IN_FLIGHT = 2,
};

typedef struct {
    int32_t rows;  // In one step.
    int32_t slots; // Sequences that run at once. At most `rows`.
    int32_t block_size;
    int32_t block_count; // Besides the null block.
    bool is_shared;      // Another tenant may turn up at any moment.
    // Rows that take as long to compute as the weights take to read. 0 turns guessing off.
    int32_t weight_rows;
    bool is_pipelined; // The device takes a step while it is running another.
    bool has_state; // The model is recurrent: slot i has slot i + 1 of state. It takes no guesses.
} SchedulerLimits;

typedef struct {
    double weight;
    int32_t max_running; // 0 is no limit.
    int32_t max_blocks;  // At most the pool's. A sequence ends when it fills them all by itself.
} TenantPolicy;

// One sequence's part of a step: rows for its tokens from `start` up to `end`.
typedef struct {
    Sequence *sequence;
    int32_t start;
    int32_t end;
    int32_t first_new; // The rows before this one only make up for a preemption.
    bool admitted;     // The sequence has just been given its slot.
    bool chooses;      // The last row chooses the token at `end`.
    bool is_last;      // Committing it ends the sequence.
    // Further rows, from `end` on, for the sequence's `guesses`. Each chooses a token too, which
    // stands if that guess and those before it were the tokens chosen.
    int32_t guess_count;
    int32_t state_slot; // 0 if the model has no state.
} PlanItem;

// What came of an item that chooses.
typedef struct {
    int32_t accepted; // So many of its guesses come before the token.
    int32_t token;
} Outcome;

typedef struct {
    PlanItem *items; // Those of a single row come first.
    int32_t item_count;
    int32_t single_row_count;
    int32_t row_count;
    bool has_guesses;
    double made_at;
} Plan;

typedef struct {
    int32_t running; // With a slot.
    int32_t waiting;
    int32_t blocks_held;
} SchedulerLoad;

typedef struct {
    uint64_t drafts; // Items with guesses.
    uint64_t guessed_tokens;
    uint64_t accepted_at[GUESSER_MAX_GUESSES]; // By a guess's place in its item.
} GuessStats;

typedef struct {
    SchedulerLoad load;
    int32_t tenant_count; // One more than the highest id so far.
    uint64_t preemptions;
    uint64_t prefix_queried_tokens; // Of each prompt, when it is first admitted.
    uint64_t prefix_hit_tokens;
    GuessStats guesses;
} SchedulerStats;

Scheduler *scheduler_create(const SchedulerLimits *limits);
// Every sequence must have ended, and every plan been committed.
void scheduler_free(Scheduler *scheduler);

// The tenant's latest policy holds for all its sequences.
void scheduler_set_policy(Scheduler *scheduler, int32_t tenant_id, const TenantPolicy *policy);
// Sets the policy, and takes over `sequence`, whose prompt must fit in the pool.
void scheduler_add(Scheduler *scheduler, Sequence *sequence, int32_t tenant_id,
                   const TenantPolicy *policy);
// Ends a sequence, if committing its last item has not. Either way, it is freed once no plan in
// flight names it.
void scheduler_cancel(Scheduler *scheduler, Sequence *sequence);

// The next step, which lasts until it is committed. NULL if nothing can run until a sequence is
// added or a plan committed.
const Plan *scheduler_plan(Scheduler *scheduler, double now);
// The oldest plan in flight has been computed. `outcomes[i]` is that of item i, if it chooses.
void scheduler_commit(Scheduler *scheduler, const Outcome *outcomes, double now);

SchedulerStats scheduler_stats(const Scheduler *scheduler);
SchedulerLoad scheduler_tenant_load(const Scheduler *scheduler, int32_t tenant_id);

// Checks the books of the scheduler and its pool. For tests.
Status scheduler_audit(const Scheduler *scheduler, Error *error);
