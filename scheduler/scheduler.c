#include "scheduler/scheduler.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "scheduler/state.h"

Scheduler *scheduler_create(const SchedulerLimits *limits) {
    INVARIANT(limits->slots <= limits->rows);
    Scheduler *scheduler = memory_allocate(1, sizeof *scheduler);
    scheduler->limits = *limits;
    scheduler->draft_depth = draft_depth_create(limits->weight_rows, limits->drafts.drafter_cost);
    CacheGroups *groups = &scheduler->groups;
    *groups = (CacheGroups){1 + limits->more_groups, {0}, limits->block_size, limits->rows};
    memcpy(groups->windows, limits->windows, sizeof groups->windows);
    scheduler->pool = pool_create(limits->block_count,
                                  limits->has_state ? limits->slots + limits->snapshot_count : 0);
    scheduler->slots = memory_allocate(limits->slots, sizeof(Sequence *));
    scheduler->free_slots = memory_allocate(limits->slots, sizeof *scheduler->free_slots);
    for (int32_t slot = limits->slots - 1; slot >= 0; slot--) {
        scheduler->free_slots[scheduler->free_slot_count++] = slot;
    }
    scheduler->paused = memory_allocate(limits->slots, sizeof(Sequence *));
    scheduler->victims = memory_allocate(limits->slots, sizeof(Sequence *));
    scheduler->tables = memory_allocate(limits->slots, groups->count * sizeof(BlockTable *));
    // In one plan, a slot may see a shift, and then a new sequence that copies each group's tail.
    scheduler->auxiliary.shifts =
        memory_allocate(limits->slots, (1 + groups->count) * sizeof(Shift));
    scheduler->adapters.slots = memory_allocate(1 + limits->adapters, sizeof(AdapterSlot));
    TAILQ_INIT(&scheduler->present);
    for (size_t i = 0; i < COUNT_OF(scheduler->plans); i++) {
        scheduler->plans[i].items = memory_allocate(limits->slots, sizeof(PlanItem));
        scheduler->plans[i].restores = memory_allocate(limits->slots, sizeof(BlockPair));
    }
    return scheduler;
}

void scheduler_free(Scheduler *scheduler) {
    INVARIANT(scheduler->waiting + scheduler->parked == 0);
    INVARIANT(scheduler->free_slot_count == scheduler->limits.slots);
    for (int32_t id = 0; id < scheduler->tenant_count; id++) {
        SchedulerTenant *tenant = scheduler->tenants[id];
        if (tenant != NULL) {
            heap_free(&tenant->waiting);
            heap_free(&tenant->prefilling);
            heap_free(&tenant->adapters.deferred);
            free(tenant);
        }
    }
    for (size_t i = 0; i < COUNT_OF(scheduler->plans); i++) {
        free(scheduler->plans[i].items);
        free(scheduler->plans[i].restores);
    }
    shift_clear(&scheduler->auxiliary);
    free(scheduler->auxiliary.shifts);
    free(scheduler->adapters.slots);
    free(scheduler->adapters.holders.items);
    free(scheduler->tables);
    free(scheduler->victims);
    free(scheduler->paused);
    heap_free(&scheduler->line);
    heap_free(&scheduler->idle);
    free(scheduler->tenants);
    free(scheduler->free_slots);
    free(scheduler->slots);
    pool_free(scheduler->pool);
    free(scheduler);
}

static void set_policy(Scheduler *scheduler, SchedulerTenant *tenant,
                       const SchedulerPolicy *policy) {
    tenant->policy = *policy;
    tenant->max_held = policy->max_blocks;
    tenant->max_extent = groups_tokens_for(&scheduler->groups, policy->max_blocks, INT32_MAX);
    pool_set_weight(scheduler->pool, tenant->account, policy->weight);
}

static SchedulerTenant *find_tenant(Scheduler *scheduler, int32_t id) {
    while (scheduler->tenant_count <= id) {
        MEMORY_APPEND(scheduler->tenants, scheduler->tenant_count, scheduler->tenant_capacity,
                      NULL);
    }
    if (scheduler->tenants[id] == NULL) {
        scheduler->tenants[id] = memory_allocate(1, sizeof(SchedulerTenant));
        *scheduler->tenants[id] =
            (SchedulerTenant){.id = id, .account = pool_open_account(scheduler->pool, id)};
        set_policy(scheduler, scheduler->tenants[id],
                   &(SchedulerPolicy){.weight = 1, .max_blocks = scheduler->limits.block_count});
    }
    return scheduler->tenants[id];
}

static void count_parked(Scheduler *scheduler, const Sequence *sequence, int32_t change) {
    scheduler->parked += change;
    sequence->tenant->parked += change;
}

static void enqueue(Scheduler *scheduler, Sequence *sequence) {
    if (sequence->is_held) {
        sequence->state = SEQUENCE_PARKED;
        count_parked(scheduler, sequence, 1);
        return;
    }
    sequence->state = SEQUENCE_WAITING;
    sequence->planned = 0;
    if (sequence_is_full(sequence)) {
        sequence->dropped += sequence_shift_distance(sequence); // It has no blocks to move.
    }
    heap_insert(&sequence->tenant->waiting, &sequence->rank);
    scheduler->waiting++;
}

static void dequeue(Scheduler *scheduler, Sequence *sequence) {
    heap_remove(&sequence->tenant->waiting, &sequence->rank);
    scheduler->waiting--;
}

void scheduler_park(Scheduler *scheduler, Sequence *sequence) {
    dequeue(scheduler, sequence);
    sequence->state = SEQUENCE_PARKED;
    count_parked(scheduler, sequence, 1);
}

void scheduler_set_policy(Scheduler *scheduler, int32_t tenant_id, const SchedulerPolicy *policy) {
    set_policy(scheduler, find_tenant(scheduler, tenant_id), policy);
}

void scheduler_add(Scheduler *scheduler, Sequence *sequence, int32_t tenant_id) {
    INVARIANT(groups_blocks_for(&scheduler->groups, sequence->length) <=
              scheduler->limits.block_count);
    INVARIANT(sequence->image_count == 0 || scheduler->limits.given_rows > 0);
    INVARIANT(sequence->adapter == 0 || scheduler->limits.adapters > 0);
    sequence->tenant = find_tenant(scheduler, tenant_id);
    fair_share_notice(scheduler, sequence->tenant);
    sequence->rank.tie = (double)scheduler->arrivals++;
    enqueue(scheduler, sequence);
}

Sequence *scheduler_first(const Heap *queue) {
    HeapNode *first = heap_first(queue);
    return first != NULL ? HEAP_OWNER(first, Sequence, rank) : NULL;
}

int32_t scheduler_running(const Scheduler *scheduler) {
    return scheduler->limits.slots - scheduler->free_slot_count - scheduler->leaving.sequences;
}

int32_t scheduler_pool_size(const Scheduler *scheduler) {
    return MAX(pool_held(scheduler->pool) + pool_available(scheduler->pool), 1);
}

int32_t scheduler_blocks_wanted(const Scheduler *scheduler, const Sequence *sequence) {
    const CacheGroups *groups = &scheduler->groups;
    PrefixMatch shared = prefix_match(scheduler, sequence).blocks;
    return groups_blocks_to_start(groups, shared.count, sequence_extent(sequence)) - shared.held +
           sequence->tenant->running * groups->count;
}

int32_t scheduler_blocks_to_admit(const Scheduler *scheduler, const Sequence *sequence) {
    // Other tenants need room to grow as well, but a modest one does not wait for that.
    int32_t others = scheduler_running(scheduler) - sequence->tenant->running;
    bool is_modest = fair_share_is_modest(scheduler, sequence->tenant);
    return scheduler_blocks_wanted(scheduler, sequence) +
           (is_modest ? 0 : others * scheduler->groups.count);
}

int32_t scheduler_list_tables(const Scheduler *scheduler, const Sequence *sequence,
                              const BlockTable **list) {
    for (int32_t group = 0; group < scheduler->groups.count; group++) {
        list[group] = &sequence->tables.of[group];
    }
    return scheduler->groups.count;
}

void scheduler_admit(Scheduler *scheduler, Sequence *sequence) {
    SchedulerTenant *tenant = sequence->tenant;
    prefix_fill_tables(scheduler, sequence);
    preemption_begin_turn(scheduler, sequence);
    dequeue(scheduler, sequence);
    sequence->claim = 0;
    sequence->state = SEQUENCE_RUNNING;
    sequence->slot = scheduler->free_slots[--scheduler->free_slot_count];
    scheduler->slots[sequence->slot] = sequence;
    heap_update(&tenant->prefilling, &sequence->rank, sequence->awaited_restores == 0);
    tenant->running++;
    tenant->stall = (Stall){0};
    tenant->backlog_ends = scheduler->arrivals;
}

static void count_leaving(Scheduler *scheduler, const Sequence *sequence, int32_t change) {
    Holding *holdings[] = {&scheduler->leaving, &sequence->tenant->leaving};
    for (size_t i = 0; i < COUNT_OF(holdings); i++) {
        holdings[i]->sequences += change;
        holdings[i]->blocks += change * groups_held(&scheduler->groups, &sequence->tables);
    }
}

static void release_if_drained(Scheduler *scheduler, Sequence *sequence) {
    if (sequence->state != SEQUENCE_LEAVING || sequence->steps_in_flight > 0) {
        return;
    }
    count_leaving(scheduler, sequence, -1);
    if (scheduler->limits.has_state) {
        recurrence_release(scheduler, sequence);
    }
    groups_release(&scheduler->groups, scheduler->pool, &sequence->tables);
    scheduler->slots[sequence->slot] = NULL;
    scheduler->free_slots[scheduler->free_slot_count++] = sequence->slot;
    if (sequence->owner == NULL) {
        sequence_free(sequence);
    } else {
        enqueue(scheduler, sequence);
    }
}

void scheduler_end_flight(Scheduler *scheduler, Sequence *sequence) {
    sequence->steps_in_flight--;
    release_if_drained(scheduler, sequence);
}

void scheduler_retire(Scheduler *scheduler, Sequence *sequence) {
    SchedulerTenant *tenant = sequence->tenant;
    heap_update(&tenant->prefilling, &sequence->rank, false);
    tenant->running--;
    sequence->is_just_restored = false;
    sequence->state = SEQUENCE_LEAVING;
    count_leaving(scheduler, sequence, 1);
    release_if_drained(scheduler, sequence);
}

void scheduler_cancel(Scheduler *scheduler, Sequence *sequence) {
    sequence->owner = NULL;
    if (sequence->state == SEQUENCE_RUNNING) {
        scheduler_retire(scheduler, sequence);
    } else if (sequence->state == SEQUENCE_WAITING) {
        dequeue(scheduler, sequence);
        sequence_free(sequence);
    } else if (sequence->state == SEQUENCE_PARKED) {
        heap_update(&sequence->tenant->adapters.deferred, &sequence->rank, false);
        count_parked(scheduler, sequence, -1);
        sequence_free(sequence);
    }
}

void scheduler_hold(Sequence *sequence) {
    sequence->is_held = true;
}

void scheduler_retract(Scheduler *scheduler, Sequence *sequence) {
    PlanItem *item =
        scheduler->plans[(scheduler->plans_made - 1) % COUNT_OF(scheduler->plans)].items;
    while (item->sequence != sequence) {
        item++;
    }
    INVARIANT(item->chooses);
    item->is_retracted = true;
    sequence->length--;
    sequence->is_held = true;
    sequence->was_displaced = false;
    if (sequence->state == SEQUENCE_RUNNING) {
        scheduler_retire(scheduler, sequence);
    }
}

void scheduler_release(Scheduler *scheduler, Sequence *sequence) {
    sequence->is_held = false;
    if (sequence->state == SEQUENCE_PARKED) {
        count_parked(scheduler, sequence, -1);
        enqueue(scheduler, sequence);
    }
}

static int step_size_class(int32_t rows) {
    int size = 0;
    while (size < SCHEDULER_STEP_SIZES - 1 && rows > 1 << size) {
        size++;
    }
    return size;
}

void scheduler_commit(Scheduler *scheduler, const ItemOutcome *outcomes, double now) {
    INVARIANT(scheduler->plans_committed < scheduler->plans_made);
    const Plan *plan = &scheduler->plans[scheduler->plans_committed++ % COUNT_OF(scheduler->plans)];
    double seconds = now - MAX(plan->made_at, scheduler->committed_at);
    plan_time_step(scheduler, plan, seconds);
    speculation_time_step(scheduler, plan, seconds);
    scheduler->committed_at = now;
    scheduler->stats.steps++;
    scheduler->stats.rows += (uint64_t)plan->row_count;
    scheduler->stats.steps_by_size[step_size_class(plan->row_count)]++;
    for (int32_t i = 0; i < plan->item_count; i++) {
        const PlanItem *item = &plan->items[i];
        Sequence *sequence = item->sequence;
        int32_t accepted = 0;
        if (item->draft_count > 0) {
            accepted = outcomes[i].accepted;
            speculation_commit(scheduler, item, &outcomes[i]);
        }
        prefix_publish(scheduler, item, accepted);
        if (sequence->state == SEQUENCE_RUNNING) {
            groups_slide(&scheduler->groups, scheduler->pool, &sequence->tables,
                         item->end + accepted);
        }
        if (item->save_slot > 0) {
            recurrence_commit(scheduler, item);
        }
        if (item->chooses && !item->is_retracted) {
            sequence_append(sequence, outcomes[i].token);
        }
        if (item->is_last && !item->is_retracted) {
            sequence->owner = NULL;
        }
        scheduler_end_flight(scheduler, sequence);
    }
    speculation_catch_up(scheduler);
}

const AuxiliaryWork *scheduler_auxiliary_work(const Scheduler *scheduler) {
    return &scheduler->auxiliary;
}

// An encoder's blocks stand for no memory.
static SchedulerLoad load_of_blocks(const Scheduler *scheduler, int32_t blocks) {
    blocks = scheduler->limits.is_encoder ? 0 : blocks;
    return (SchedulerLoad){.blocks_held = DIVIDE_UP(blocks, scheduler->groups.count),
                           .kv_usage = pool_fraction(scheduler->pool, blocks)};
}

SchedulerStats scheduler_stats(const Scheduler *scheduler) {
    SchedulerStats stats = scheduler->stats;
    stats.load = load_of_blocks(scheduler, pool_held(scheduler->pool));
    stats.load.running = scheduler->limits.slots - scheduler->free_slot_count;
    stats.load.waiting = scheduler->waiting + scheduler->parked;
    return stats;
}

SchedulerLoad scheduler_tenant_load(const Scheduler *scheduler, int32_t tenant_id) {
    const SchedulerTenant *tenant =
        tenant_id < scheduler->tenant_count ? scheduler->tenants[tenant_id] : NULL;
    if (tenant == NULL) {
        return (SchedulerLoad){0};
    }
    SchedulerLoad load = load_of_blocks(scheduler, pool_account_held(tenant->account));
    load.running = tenant->running + tenant->leaving.sequences;
    load.waiting = (int32_t)tenant->waiting.count + tenant->parked;
    return load;
}

int32_t scheduler_next_tenant(const Scheduler *scheduler, int32_t tenant_id) {
    const SchedulerTenant *next = tenant_id < 0
                                      ? TAILQ_FIRST(&scheduler->present)
                                      : TAILQ_NEXT(scheduler->tenants[tenant_id], in_present);
    return next != NULL ? next->id : -1;
}
