#include "tests/unit/scheduler/audit.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kvcache/snapshots.h"
#include "scheduler/state.h"
#include "tests/unit/kvcache/audit.h"

static Status audit_sequence(const CacheGroups *groups, const Sequence *sequence, Error *error) {
    AUDIT(sequence->planned <= sequence->reached && sequence->reached <= sequence->length);
    int32_t placed =
        sequence->planned - (sequence->planned > sequence->keep ? sequence->dropped : 0);
    AUDIT(placed <= groups_covered(groups, &sequence->tables) && placed <= sequence->context);
    int32_t room = sequence_extent(sequence) +
                   sequence->may_speculate *
                       (sequence->proposer != NULL ? 1 : SCHEDULER_MAX_STEPS_IN_FLIGHT) *
                       NGRAM_MAX_DRAFT_TOKENS;
    int32_t held = groups_held(groups, &sequence->tables);
    AUDIT(held <= groups_blocks_for(groups, room));
    AUDIT(sequence->length - sequence->known <= sequence->steps_in_flight);
    AUDIT(sequence->length - sequence->prompt_count <= sequence->max_tokens);
    switch (sequence->state) {
    case SEQUENCE_WAITING:
        AUDIT(sequence->owner != NULL && !sequence->is_held);
        AUDIT(sequence->steps_in_flight == 0 && held == 0);
        AUDIT(sequence->saves.latest_snapshot == 0 && !sequence_is_full(sequence));
        break;
    case SEQUENCE_RUNNING:
        AUDIT(sequence->owner != NULL && sequence->planned < sequence->length);
        AUDIT(heap_contains(&sequence->tenant->prefilling, &sequence->rank) ||
              sequence->planned == sequence->length - 1 || sequence->awaited_restores > 0);
        break;
    default:
        AUDIT(sequence->state == SEQUENCE_LEAVING && sequence->steps_in_flight > 0);
        break;
    }
    return STATUS_OK;
}

static Status audit_tenant(const Scheduler *scheduler, const SchedulerTenant *tenant,
                           Error *error) {
    int32_t running = 0;
    Holding leaving = {0};
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        const Sequence *sequence = scheduler->slots[slot];
        if (sequence == NULL || sequence->tenant != tenant) {
            continue;
        }
        AUDIT(sequence->slot == slot && sequence->state != SEQUENCE_WAITING);
        TRY(audit_sequence(&scheduler->groups, sequence, error));
        if (sequence->state == SEQUENCE_RUNNING) {
            running++;
        } else {
            leaving.sequences++;
            leaving.blocks += groups_held(&scheduler->groups, &sequence->tables);
        }
    }
    AUDIT(tenant->running == running && tenant->prefilling.count <= (size_t)running);
    AUDIT(tenant->leaving.sequences == leaving.sequences);
    AUDIT(tenant->leaving.blocks == leaving.blocks);
    for (size_t i = 0; i < tenant->waiting.count; i++) {
        const Sequence *sequence = HEAP_OWNER(tenant->waiting.nodes[i], Sequence, rank);
        AUDIT(sequence->tenant == tenant && sequence->state == SEQUENCE_WAITING);
        TRY(audit_sequence(&scheduler->groups, sequence, error));
    }
    AUDIT(tenant->is_present ||
          running + leaving.sequences + tenant->parked + tenant->waiting.count == 0);
    return STATUS_OK;
}

static Status audit_tenants(const Scheduler *scheduler, Error *error) {
    size_t waiting = 0;
    int32_t running = 0;
    Holding leaving = {0};
    for (int32_t id = 0; id < scheduler->tenant_count; id++) {
        const SchedulerTenant *tenant = scheduler->tenants[id];
        if (tenant != NULL) {
            TRY(audit_tenant(scheduler, tenant, error));
            waiting += tenant->waiting.count;
            running += tenant->running;
            leaving.sequences += tenant->leaving.sequences;
            leaving.blocks += tenant->leaving.blocks;
        }
    }
    AUDIT((size_t)scheduler->waiting == waiting);
    AUDIT(scheduler->leaving.sequences == leaving.sequences);
    AUDIT(scheduler->leaving.blocks == leaving.blocks);
    AUDIT(scheduler->free_slot_count + running + leaving.sequences == scheduler->limits.slots);
    return STATUS_OK;
}

static Status audit_snapshots(const Scheduler *scheduler, Error *error) {
    size_t most = (size_t)scheduler->limits.slots * (2 + SCHEDULER_MAX_STEPS_IN_FLIGHT);
    int32_t *held = memory_allocate(most, sizeof *held);
    int32_t count = 0;
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        const Sequence *sequence = scheduler->slots[slot];
        if (sequence != NULL && scheduler->limits.has_state) {
            held[count++] = sequence->state_slot;
        }
        if (sequence != NULL && sequence->saves.latest_snapshot > 0) {
            held[count++] = sequence->saves.latest_snapshot;
        }
    }
    for (uint64_t made = scheduler->plans_committed; made < scheduler->plans_made; made++) {
        const Plan *plan = &scheduler->plans[made % COUNT_OF(scheduler->plans)];
        for (int32_t i = 0; i < plan->item_count; i++) {
            int32_t snapshot = recurrence_cut_snapshot(&plan->items[i]);
            if (snapshot > 0) {
                held[count++] = snapshot;
            }
        }
    }
    Status status = snapshots_audit(scheduler->pool, held, count, error);
    free(held);
    return status;
}

Status scheduler_audit(const Scheduler *scheduler, Error *error) {
    TRY(audit_tenants(scheduler, error));
    TRY(audit_snapshots(scheduler, error));
    int32_t count = 0;
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        if (scheduler->slots[slot] != NULL) {
            count +=
                scheduler_list_tables(scheduler, scheduler->slots[slot], scheduler->tables + count);
        }
    }
    return pool_audit(scheduler->pool, scheduler->tables, count, error);
}
