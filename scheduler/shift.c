// A sequence that has filled its context drops the older half of the blocks after those that it
// keeps. Its tokens and their indexes stay as they were: only their places in the table move.
//
// It sits out a step if one in flight names it, so no step sees its table change. If the blocks
// that remain cannot be moved, it waits again as if it were preempted, and they are computed anew.
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "scheduler/state.h"

static bool move_blocks(Scheduler *scheduler, Sequence *sequence) {
    const SchedulerTenant *tenant = sequence->tenant;
    int32_t distance = sequence_shift_distance(sequence);
    int32_t kept = sequence->keep / sequence->block_size;
    int32_t dropped = distance / sequence->block_size;
    int32_t room = MAX(tenant->max_held - pool_account_held(tenant->account), 0);
    BlockTable *table = &sequence->tables.of[0];
    int32_t count = table->count - kept - dropped;
    BlockPair *pairs = memory_allocate(count, sizeof *pairs);
    if (!pool_shift(scheduler->pool, table, kept, dropped, room, pairs)) {
        free(pairs);
        return false;
    }
    sequence->dropped += distance;
    AuxiliaryWork *auxiliary = &scheduler->auxiliary;
    auxiliary->shifts[auxiliary->shift_count++] = (Shift){pairs, count, distance};
    return true;
}

void shift_sequence(Scheduler *scheduler, Sequence *sequence) {
    if (sequence->state != SEQUENCE_RUNNING || sequence->steps_in_flight > 0) {
        return;
    }
    recurrence_end_saves(scheduler, sequence); // It will pass no more blocks that can be cached.
    if (scheduler->limits.recomputes_shifts || !move_blocks(scheduler, sequence)) {
        sequence->was_displaced = false;
        scheduler_retire(scheduler, sequence);
    }
}

void shift_clear(AuxiliaryWork *auxiliary) {
    while (auxiliary->shift_count > 0) {
        free(auxiliary->shifts[--auxiliary->shift_count].pairs);
    }
}
