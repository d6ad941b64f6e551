// A preempted sequence gives up its slot and blocks, and waits again. Whatever of it is still in
// the prefix cache when it returns is not computed twice.
//
// A victim that a step in flight names keeps both until that step is committed, so room that is
// on its way counts as found.
#include "config/base/numbers.h"
#include "scheduler/state.h"

enum {
    // A sequence that has been preempted is safe until it has grown by a sixteenth, and by this
    // many tokens: only a pool with no other victim takes it again. That bounds the waste.
    SAFE_GROWTH = 16,
};

typedef enum {
    CAUSE_POOL_FULL,   // A running sequence needs a block, and there is none.
    CAUSE_TENANT_FULL, // Or its tenant may have no more.
    CAUSE_CLAIM,       // A tenant that is under its share has a sequence waiting.
} Cause;

// The larger of the tenant's parts of the slots and of the pool, over its weight, if it had so
// many more of each. What is leaving does not count.
static double footprint(const Scheduler *scheduler, const SchedulerTenant *tenant, Holding more) {
    double sequences = tenant->running + more.sequences;
    double blocks = pool_account_held(tenant->account) - tenant->leaving.blocks + more.blocks;
    return MAX(sequences / scheduler->limits.slots, blocks / scheduler->limits.block_count) /
           tenant->policy.weight;
}

// The footprint of each busy tenant, if they all took exactly their shares.
static double fair_footprint(const Scheduler *scheduler) {
    return (1 + 1e-9) / scheduler->busy_weight; // Rounding must not put anyone over.
}

// A light tenant is served at once. A heavy one has sequences ending all the time, so it waits
// until it is owed more than a step's worth beyond what the preemption would waste.
static bool must_yield(const Scheduler *scheduler, const Sequence *sequence,
                       const SchedulerTenant *taker) {
    const SchedulerTenant *tenant = sequence->tenant;
    int32_t waste = MIN(sequence->planned, sequence_extent(sequence));
    double owed = (tenant->lead - taker->lead) * MIN(taker->policy.weight, tenant->policy.weight);
    return footprint(scheduler, tenant, (Holding){0}) > fair_footprint(scheduler) &&
           (fair_share_is_light(scheduler, taker) || owed > scheduler->limits.rows + waste);
}

static bool is_safe(const Sequence *sequence) {
    return sequence->length < sequence->safe_until;
}

static bool may_preempt(const Scheduler *scheduler, const Sequence *sequence, Cause cause,
                        const SchedulerTenant *taker) {
    switch (cause) {
    case CAUSE_TENANT_FULL:
        return sequence->tenant == taker;
    case CAUSE_CLAIM:
        return !is_safe(sequence) && must_yield(scheduler, sequence, taker);
    default:
        return true;
    }
}

static bool yields_before(const Scheduler *scheduler, const Sequence *left, const Sequence *right) {
    if (is_safe(left) != is_safe(right)) {
        return is_safe(right);
    }
    if (left->tenant == right->tenant) {
        return heap_node_precedes(&right->rank, &left->rank);
    }
    return footprint(scheduler, left->tenant, (Holding){0}) >
           footprint(scheduler, right->tenant, (Holding){0});
}

// The last in rank of the tenant with the largest footprint, or NULL if none may be preempted.
static Sequence *choose_victim(const Scheduler *scheduler, Cause cause,
                               const SchedulerTenant *taker) {
    Sequence *victim = NULL;
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        Sequence *sequence = scheduler->slots[slot];
        if (sequence != NULL && sequence->state == SEQUENCE_RUNNING &&
            may_preempt(scheduler, sequence, cause, taker) &&
            (victim == NULL || yields_before(scheduler, sequence, victim))) {
            victim = sequence;
        }
    }
    return victim;
}

static void preempt(Scheduler *scheduler, Sequence *victim) {
    victim->safe_until = victim->length + MAX(sequence_extent(victim) / SAFE_GROWTH, SAFE_GROWTH);
    scheduler->stats.preemptions++;
    scheduler_retire(scheduler, victim);
}

// Whether one more block would take the tenant past its limit. Its only sequence is let through:
// the plan ends that one at the limit.
static bool is_at_limit(const Scheduler *scheduler, const SchedulerTenant *tenant) {
    return tenant->policy.max_blocks < scheduler->limits.block_count &&
           pool_account_held(tenant->account) >= tenant->policy.max_blocks &&
           tenant->running + tenant->leaving.sequences > 1;
}

// `awaited` counts the leaving blocks that other sequences are already waiting for.
static void grow(Scheduler *scheduler, Sequence *sequence, int32_t *awaited) {
    SchedulerTenant *tenant = sequence->tenant;
    while (sequence->state == SEQUENCE_RUNNING) {
        if (is_at_limit(scheduler, tenant)) {
            if (tenant->leaving.blocks > 0) {
                return;
            }
            preempt(scheduler, choose_victim(scheduler, CAUSE_TENANT_FULL, tenant));
        } else if (pool_reserve(scheduler->pool, tenant->account, &sequence->table,
                                sequence_blocks_needed(sequence))) {
            return;
        } else if (scheduler->leaving.blocks > *awaited) {
            ++*awaited;
            return;
        } else {
            preempt(scheduler, choose_victim(scheduler, CAUSE_POOL_FULL, tenant));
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
        if (!sequence_is_full(sequence) && sequence_lacks_block(sequence)) {
            grow(scheduler, sequence, &awaited);
        }
    }
}

static bool has_room_coming(const Scheduler *scheduler, const Sequence *sequence) {
    return scheduler->free_slot_count + scheduler->leaving.sequences > 0 &&
           pool_available(scheduler->pool) + scheduler->leaving.blocks >=
               scheduler_blocks_to_admit(scheduler, sequence);
}

void preemption_claim_share(Scheduler *scheduler, const SchedulerTenant *tenant) {
    const Sequence *sequence = fair_share_next_prompt(scheduler, tenant);
    if (sequence->state != SEQUENCE_WAITING || pictures_next(scheduler, sequence) >= 0) {
        return;
    }
    // The taker stays within its share and a victim is over its own, so no claim is ever reversed.
    Holding claim = {.sequences = 1, .blocks = scheduler_blocks_wanted(scheduler, sequence)};
    if (footprint(scheduler, tenant, claim) > fair_footprint(scheduler)) {
        return;
    }
    while (!has_room_coming(scheduler, sequence)) {
        Sequence *victim = choose_victim(scheduler, CAUSE_CLAIM, tenant);
        if (victim == NULL) {
            return;
        }
        preempt(scheduler, victim);
    }
}
