// A sequence whose prefix is on the host is admitted like any other, and holds its slot and blocks
// while they are filled. Until then it gets no rows, and the copies count as a step in flight. So
// it can be preempted or cancelled meanwhile, and nobody else waits.
#include "scheduler/state.h"

void restores_await(Scheduler *scheduler, Sequence *sequence) {
    sequence->awaited_restores = offload_restores_queued(scheduler->pool);
    sequence->steps_in_flight++;
}

static void resume_restored(Scheduler *scheduler) {
    uint64_t made = offload_restores_made(scheduler->pool);
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        Sequence *sequence = scheduler->slots[slot];
        if (sequence == NULL || sequence->awaited_restores == 0 ||
            sequence->awaited_restores > made) {
            continue;
        }
        sequence->awaited_restores = 0;
        if (sequence->state == SEQUENCE_RUNNING) {
            sequence->is_just_restored = true;
            heap_insert(&sequence->tenant->prefilling, &sequence->rank);
        }
        scheduler_end_flight(scheduler, sequence);
    }
}

void restores_end_copies(Scheduler *scheduler, OffloadDirection direction, double seconds) {
    SchedulerStats *stats = &scheduler->stats;
    CopyTotals *totals = direction == OFFLOAD_STORE ? &stats->stored : &stats->restored;
    totals->bytes += offload_end(scheduler->pool, direction);
    totals->seconds += seconds;
    if (direction == OFFLOAD_RESTORE) {
        resume_restored(scheduler);
    }
}
