#include "kvcache/audit.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "scheduler/state.h"

static Status audit_sequence(const Sequence *sequence, Error *error) {
    AUDIT(sequence->planned <= sequence->reached && sequence->reached <= sequence->length);
    AUDIT(sequence->planned <= sequence->table.count * sequence->block_size);
    int32_t room = sequence->length + (sequence->guesser != NULL ? GUESSER_MAX_GUESSES : 0);
    AUDIT(sequence->table.count <= DIVIDE_UP(room, sequence->block_size));
    AUDIT(sequence->length - sequence->known <= sequence->steps_in_flight);
    AUDIT(sequence->length - sequence->prompt_count <= sequence->max_tokens);
    switch (sequence->state) {
    case SEQUENCE_WAITING:
        AUDIT(sequence->owner != NULL);
        AUDIT(sequence->steps_in_flight == 0 && sequence->table.count == 0);
        break;
    case SEQUENCE_RUNNING:
        AUDIT(sequence->owner != NULL && sequence->planned < sequence->length);
        AUDIT(heap_contains(&sequence->tenant->prefilling, &sequence->rank) ||
              sequence->planned == sequence->length - 1);
        break;
    case SEQUENCE_LEAVING:
        AUDIT(sequence->steps_in_flight > 0);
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
        TRY(audit_sequence(sequence, error));
        if (sequence->state == SEQUENCE_RUNNING) {
            running++;
        } else {
            leaving.sequences++;
            leaving.blocks += sequence->table.count;
        }
    }
    AUDIT(tenant->running == running && tenant->prefilling.count <= (size_t)running);
    AUDIT(tenant->leaving.sequences == leaving.sequences);
    AUDIT(tenant->leaving.blocks == leaving.blocks);
    for (size_t i = 0; i < tenant->waiting.count; i++) {
        const Sequence *sequence = HEAP_OWNER(tenant->waiting.nodes[i], Sequence, rank);
        AUDIT(sequence->tenant == tenant && sequence->state == SEQUENCE_WAITING);
        TRY(audit_sequence(sequence, error));
    }
    AUDIT(tenant->is_present || running + leaving.sequences + tenant->waiting.count == 0);
    return STATUS_OK;
}

static Status audit_tenants(const Scheduler *scheduler, Error *error) {
    size_t waiting = 0;
    int32_t running = 0;
    Holding leaving = {0};
    for (int32_t id = 0; id < scheduler->stats.tenant_count; id++) {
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

Status scheduler_audit(const Scheduler *scheduler, Error *error) {
    TRY(audit_tenants(scheduler, error));
    const BlockTable **tables = memory_allocate(scheduler->limits.slots, sizeof(BlockTable *));
    int32_t count = 0;
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        if (scheduler->slots[slot] != NULL) {
            tables[count++] = &scheduler->slots[slot]->table;
        }
    }
    Status status = pool_audit(scheduler->pool, tables, count, error);
    free(tables);
    return status;
}
