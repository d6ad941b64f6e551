// A waiting sequence that finds no room may claim it from other tenants, on four grounds:
//
//   first turn  It has never run, and its tenant has nothing running. It takes up to half of the
//               pool, whatever its weight, from tenants that it does not stand behind.
//   share       Its tenant is light, and would still be within its share. It takes from tenants
//               that are over theirs, so the claim is never reversed.
//   debt        Its tenant is under its share. It takes from tenants that are over theirs, once
//               they owe it more service than the preemption wastes.
//   overdue     Its tenant has nothing running. It takes any amount, from any tenant that has
//               passed it by several times that. So nothing starves.
//
// Only the last cuts short a sequence's turn. A claim that cannot be met in full preempts nobody.
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "scheduler/state.h"

enum {
    // Until a tenant has had this many times the service that it would lose, its sequences may end
    // by themselves, and nothing is wasted.
    OVERDUE_FACTOR = 4,
};

typedef struct {
    const SchedulerTenant *taker;
    int grounds;
    int32_t blocks; // That it must find available.
} Claim;

// What is free now and not promised. Either part may be negative.
static Holding free_room(const Scheduler *scheduler) {
    return (Holding){scheduler->free_slot_count - scheduler->promised.sequences,
                     pool_available(scheduler->pool) - scheduler->promised.blocks};
}

static bool fits(Holding room, int32_t blocks) {
    return room.sequences > 0 && room.blocks >= blocks;
}

// A heavy tenant's backlog would clear that much for every request, so it gets only a step's rows.
static int32_t first_turn_blocks(const Scheduler *scheduler, const Sequence *sequence) {
    const SchedulerLimits *limits = &scheduler->limits;
    int32_t most = scheduler_pool_size(scheduler) / 2;
    if (!fair_share_is_modest(scheduler, sequence->tenant)) {
        most = MIN(most, limits->rows / limits->block_size * scheduler->groups.count);
    }
    return MAX(most, free_room(scheduler).blocks);
}

static Claim make_claim(const Scheduler *scheduler, const Sequence *sequence, int32_t blocks) {
    const SchedulerTenant *tenant = sequence->tenant;
    Holding wanted = {1, scheduler_blocks_wanted(scheduler, sequence)};
    bool is_first = tenant->running == 0 && sequence->reached == 0 &&
                    blocks <= first_turn_blocks(scheduler, sequence);
    bool has_share = fair_share_is_light(scheduler, tenant) &&
                     preemption_footprint(scheduler, tenant, wanted) <= 1;
    bool is_under = preemption_footprint(scheduler, tenant, (Holding){0}) <= 1;
    int grounds = (is_first ? CLAIM_FIRST_TURN : 0) | (has_share ? CLAIM_SHARE : 0) |
                  (is_under ? CLAIM_DEBT : 0) | (tenant->running == 0 ? CLAIM_OVERDUE : 0);
    return (Claim){tenant, grounds, blocks};
}

// The grounds on which the claim could take a running sequence's place.
static int grounds_against(const Scheduler *scheduler, const Claim *claim, const Sequence *victim) {
    const SchedulerTenant *taker = claim->taker;
    const SchedulerTenant *giver = victim->tenant;
    int32_t lacking =
        MIN(claim->blocks - free_room(scheduler).blocks, pool_account_held(giver->account));
    double rows = scheduler->limits.rows;
    double waste = MAX(sequence_extent(victim),
                       (double)lacking * victim->block_size / scheduler->groups.count);
    double passed_by = giver->lead - taker->lead;
    int grounds =
        passed_by * giver->policy.weight > rows + OVERDUE_FACTOR * waste ? CLAIM_OVERDUE : 0;
    if (preemption_is_in_turn(scheduler, victim)) {
        return grounds;
    }
    grounds |= giver->lead >= fair_share_standing(scheduler, taker) ? CLAIM_FIRST_TURN : 0;
    if (preemption_footprint(scheduler, giver, (Holding){0}) > 1) {
        double owed = passed_by * MIN(taker->policy.weight, giver->policy.weight);
        grounds |= CLAIM_SHARE | (owed > rows + waste ? CLAIM_DEBT : 0);
    }
    return grounds;
}

// Lists in `victims` the sequences that the claim may preempt, and counts them.
static int32_t list_victims(Scheduler *scheduler, const Claim *claim) {
    int32_t count = 0;
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        Sequence *sequence = scheduler->slots[slot];
        if (sequence != NULL && sequence->state == SEQUENCE_RUNNING &&
            sequence->tenant != claim->taker &&
            claim->grounds & grounds_against(scheduler, claim, sequence)) {
            scheduler->victims[count++] = sequence;
        }
    }
    return count;
}

// The room that there would be without the leaving sequences and the first `count` victims. Their
// blocks are counted only if fewer than `blocks` are free.
static Holding room_without(Scheduler *scheduler, int32_t count, int32_t blocks) {
    const BlockTable **tables = scheduler->tables;
    for (int32_t i = 0; i < count; i++) {
        tables += scheduler_list_tables(scheduler, scheduler->victims[i], tables);
    }
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        const Sequence *sequence = scheduler->slots[slot];
        if (sequence != NULL && sequence->state == SEQUENCE_LEAVING) {
            tables += scheduler_list_tables(scheduler, sequence, tables);
            count++;
        }
    }
    Holding room = free_room(scheduler);
    room.sequences += count;
    if (room.blocks < blocks) {
        room.blocks += pool_count_releasable(scheduler->pool, scheduler->tables,
                                             count * scheduler->groups.count);
    }
    return room;
}

// Returns whether room is on its way. The line is in the order of standing, so a claim is not tried
// if a smaller one on the same grounds has failed: a long line then costs little.
static bool press_claim(Scheduler *scheduler, Sequence *sequence, int32_t blocks) {
    Claim claim = make_claim(scheduler, sequence, blocks);
    int32_t *unmet = &scheduler->unmet[claim.grounds];
    while (blocks < *unmet) {
        if (fits(room_without(scheduler, 0, blocks), blocks)) {
            return true;
        }
        int32_t count = list_victims(scheduler, &claim);
        Holding most = room_without(scheduler, count, blocks);
        if (fits(most, blocks)) {
            preemption_take_one(scheduler, count, claim.taker);
            sequence->claim = sequence->claim > 0 ? sequence->claim : ++scheduler->claims;
        } else {
            *unmet = most.sequences > 0 ? blocks : 0;
        }
    }
    sequence->claim = 0;
    return false;
}

void claims_begin_step(Scheduler *scheduler) {
    scheduler->promised = (Holding){0};
    scheduler->blocks_wanted = scheduler->is_held_back ? scheduler->blocks_wanted : 0;
    for (size_t i = 0; i < COUNT_OF(scheduler->unmet); i++) {
        scheduler->unmet[i] = INT32_MAX;
    }
    const SchedulerTenant *tenant = fair_share_first(scheduler);
    Sequence *sequence = tenant != NULL ? fair_share_next_prompt(scheduler, tenant) : NULL;
    if (sequence != NULL && sequence->state == SEQUENCE_WAITING &&
        adapters_is_ready(scheduler, sequence) && images_next(scheduler, sequence) < 0) {
        press_claim(scheduler, sequence, scheduler_blocks_to_admit(scheduler, sequence));
    }
}

bool claims_find_room(Scheduler *scheduler, Sequence *sequence) {
    int32_t blocks = scheduler_blocks_to_admit(scheduler, sequence);
    if (!fits(free_room(scheduler), blocks) && press_claim(scheduler, sequence, blocks) &&
        !fits(free_room(scheduler), blocks)) {
        scheduler->promised.sequences++;
        scheduler->promised.blocks += blocks;
        return false;
    }
    Holding room = free_room(scheduler);
    if (room.sequences > 0 && room.blocks < blocks && scheduler->blocks_wanted == 0) {
        scheduler->blocks_wanted = blocks + scheduler->promised.blocks;
    }
    return fits(room, blocks);
}
