// A preempted sequence gives up its slot and blocks, and waits again. Whatever of it is still in
// the prefix cache when it returns is not computed twice.
//
// A victim that a step in flight names keeps both until that step is committed, so room that is
// on its way counts as found.
#include "config/base/numbers.h"
#include "scheduler/state.h"

enum {
    // The turn of a tenant's only sequence, while other tenants wait.
    TURN_STEPS = 16,
    // A turn is longer by the steps that could hold so many times the rows that a preemption has
    // cost or would cost it. That bounds the waste.
    TURN_ROWS_FACTOR = 16,
};

double preemption_footprint(const Scheduler *scheduler, const SchedulerTenant *tenant,
                            Holding more) {
    double sequences = tenant->running + more.sequences;
    double blocks = pool_account_held(tenant->account) - tenant->leaving.blocks + more.blocks;
    double part = MAX(sequences / scheduler->limits.slots, blocks / scheduler_pool_size(scheduler));
    // Rounding must not put anyone over.
    return part * scheduler->busy_weight / tenant->policy.weight * (1 - 1e-9);
}

void preemption_begin_turn(const Scheduler *scheduler, Sequence *sequence) {
    const SchedulerTenant *tenant = sequence->tenant;
    bool takes_turns = tenant->running == 0 && (size_t)scheduler->waiting > tenant->waiting.count;
    int64_t rows = (takes_turns ? sequence->length : sequence->reached) - sequence->planned;
    int64_t steps =
        DIVIDE_UP(MIN(rows, sequence_extent(sequence)) * TURN_ROWS_FACTOR, scheduler->limits.rows) +
        (takes_turns ? TURN_STEPS : 0);
    sequence->turn_ends =
        fair_share_is_ahead(scheduler, tenant) ? 0 : scheduler->plans_made + steps;
}

bool preemption_is_in_turn(const Scheduler *scheduler, const Sequence *sequence) {
    return scheduler->plans_made < sequence->turn_ends;
}

// The last in rank of the tenant with the largest footprint goes first. Those that are in their
// turns go last, in the order that these end.
static bool yields_before(const Scheduler *scheduler, const Sequence *left, const Sequence *right) {
    if (left->turn_ends != right->turn_ends &&
        (preemption_is_in_turn(scheduler, left) || preemption_is_in_turn(scheduler, right))) {
        return left->turn_ends < right->turn_ends;
    }
    if (left->tenant == right->tenant) {
        return heap_node_precedes(&right->rank, &left->rank);
    }
    return preemption_footprint(scheduler, left->tenant, (Holding){0}) >
           preemption_footprint(scheduler, right->tenant, (Holding){0});
}

void preemption_take_one(Scheduler *scheduler, int32_t count, const SchedulerTenant *taker) {
    Sequence *victim = scheduler->victims[0];
    for (int32_t i = 1; i < count; i++) {
        if (yields_before(scheduler, scheduler->victims[i], victim)) {
            victim = scheduler->victims[i];
        }
    }
    victim->was_displaced = victim->tenant != taker;
    scheduler->stats.preemptions++;
    scheduler_retire(scheduler, victim);
}

static void preempt_to_grow(Scheduler *scheduler, const SchedulerTenant *taker, bool only_its_own) {
    int32_t count = 0;
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        Sequence *sequence = scheduler->slots[slot];
        if (sequence != NULL && sequence->state == SEQUENCE_RUNNING &&
            (!only_its_own || sequence->tenant == taker)) {
            scheduler->victims[count++] = sequence;
        }
    }
    preemption_take_one(scheduler, count, taker);
}

void preemption_yield(Scheduler *scheduler) {
    preempt_to_grow(scheduler, NULL, false);
}

int32_t preemption_blocks_in_turn(const Scheduler *scheduler) {
    int32_t blocks = 0;
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        const Sequence *sequence = scheduler->slots[slot];
        if (sequence != NULL && sequence->state == SEQUENCE_RUNNING &&
            preemption_is_in_turn(scheduler, sequence)) {
            blocks += groups_held(&scheduler->groups, &sequence->tables);
        }
    }
    return blocks;
}

bool preemption_is_catching_up(const Scheduler *scheduler) {
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        const Sequence *sequence = scheduler->slots[slot];
        if (sequence != NULL && sequence->state == SEQUENCE_RUNNING &&
            sequence->planned < sequence->reached) {
            return true;
        }
    }
    return false;
}

// Whether so many more blocks would take the tenant past its limit. Its only sequence is let
// through: the plan ends that one at the limit.
static bool is_at_limit(const Scheduler *scheduler, const SchedulerTenant *tenant, int32_t blocks) {
    return tenant->policy.max_blocks < scheduler->limits.block_count &&
           pool_account_held(tenant->account) + blocks > tenant->max_held &&
           (tenant->running + tenant->leaving.sequences > 1 || tenant->holds_elsewhere);
}

// `awaited` counts the leaving blocks that other sequences are already waiting for.
static void grow(Scheduler *scheduler, Sequence *sequence, int32_t lacking, int32_t *awaited) {
    SchedulerTenant *tenant = sequence->tenant;
    while (sequence->state == SEQUENCE_RUNNING) {
        if (is_at_limit(scheduler, tenant, lacking)) {
            if (tenant->leaving.blocks > 0) {
                return;
            }
            preempt_to_grow(scheduler, tenant, true);
        } else if (groups_reserve(&scheduler->groups, scheduler->pool, tenant->account,
                                  &sequence->tables, sequence_extent(sequence))) {
            return;
        } else if (scheduler->leaving.blocks > *awaited) {
            *awaited += lacking;
            return;
        } else {
            preempt_to_grow(scheduler, tenant, false);
        }
    }
}

void preemption_grow_sequences(Scheduler *scheduler) {
    int32_t awaited = 0;
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        Sequence *sequence = scheduler->slots[slot];
        if (sequence == NULL) {
            continue;
        }
        if (sequence_is_full(sequence)) {
            shift_sequence(scheduler, sequence);
        }
        int32_t lacking =
            groups_lacking(&scheduler->groups, &sequence->tables, sequence_extent(sequence));
        if (!sequence_is_full(sequence) && lacking > 0) {
            grow(scheduler, sequence, lacking, &awaited);
        }
    }
}
