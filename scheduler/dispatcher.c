// Stride scheduling (Waldspurger and Weihl, 1995): each model has a *pass*, the device time that it
// has had over its share, and the lowest goes first. The time is measured, so no model needs a
// price. A model that has nothing to run is brought level with the one that has, and saves nothing.
#include "scheduler/dispatcher.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "config/base/numbers.h"
#include "scheduler/queues.h"

Dispatcher *dispatcher_create(size_t budget) {
    Dispatcher *dispatcher = memory_allocate(1, sizeof *dispatcher);
    *dispatcher = (Dispatcher){.full_budget = budget, .arena = arena_create()};
    return dispatcher;
}

void dispatcher_free(Dispatcher *dispatcher) {
    INVARIANT(dispatcher->queues.count == 0 && dispatcher->transfer.kind == TRANSFER_NONE);
    arena_free(dispatcher->arena);
    free(dispatcher->unbacked.items);
    free(dispatcher->moving.items);
    free(dispatcher->queues.items);
    free(dispatcher->tenants.items);
    free(dispatcher);
}

void dispatcher_set_host_tier(Dispatcher *dispatcher, HostTier *tier) {
    dispatcher->host_tier = tier;
}

void dispatcher_reserve(Dispatcher *dispatcher, size_t bytes, double now) {
    dispatcher->load = (Load){bytes, MIN(dispatcher->load.granted, bytes), now};
}

bool dispatcher_has_reserved(const Dispatcher *dispatcher) {
    return dispatcher->load.granted == dispatcher->load.asked;
}

// The pool is as large as the largest model's would be alone, and each of the others may leave a
// slab part empty.
static void join_arena(Dispatcher *dispatcher, ModelQueue *joining) {
    int32_t slab_blocks = joining->memory.slab_blocks;
    arena_join(dispatcher->arena, joining->scheduler->pool, slab_blocks, joining->owner);
    joining->most_slabs = DIVIDE_UP(joining->scheduler->limits.block_count, slab_blocks);
    dispatcher->slab_bytes = joining->memory.slab_bytes;
    int32_t largest = 0;
    int32_t others = -1;
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        largest = MAX(largest, dispatcher->queues.items[i]->most_slabs);
        others += dispatcher->queues.items[i]->most_slabs > 0;
    }
    dispatcher->most_slabs = MAX(dispatcher->most_slabs, largest + others);
}

ModelQueue *dispatcher_add(Dispatcher *dispatcher, void *owner, const SchedulerLimits *limits,
                           ModelMemory memory) {
    ModelQueue *queue = memory_allocate(1, sizeof *queue);
    *queue = (ModelQueue){
        .owner = owner,
        .scheduler = scheduler_create(limits),
        .memory = memory,
        .used_at = dispatcher->load.since,
        .waiting_since = INFINITY,
        .caught_up_at = -DBL_MAX, // It has no turn.
    };
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        queue->pass = MAX(queue->pass, dispatcher->queues.items[i]->pass);
    }
    ARRAY_APPEND(&dispatcher->queues, queue);
    if (memory.slab_blocks > 0) {
        join_arena(dispatcher, queue);
        offload_attach(queue->scheduler->pool, dispatcher->host_tier, memory.block_bytes,
                       memory.state_bytes);
    }
    dispatcher->load = (Load){0};
    dispatcher->full_budget = MAX(
        dispatcher->full_budget, memory.weight_bytes + (queue->most_slabs + 1) * memory.slab_bytes);
    return queue;
}

void dispatcher_retire(ModelQueue *queue) {
    queue->is_retired = true;
}

Scheduler *dispatcher_scheduler(const ModelQueue *queue) {
    return queue->scheduler;
}

const BlockPlace *dispatcher_places(const ModelQueue *queue) {
    return arena_places(queue->scheduler->pool);
}

static void add_stats(SchedulerStats *sum, const SchedulerStats *stats) {
    scheduler_add_load(&sum->load, stats->load);
    sum->steps += stats->steps;
    sum->rows += stats->rows;
    sum->preemptions += stats->preemptions;
    sum->prefix_queried_tokens += stats->prefix_queried_tokens;
    sum->prefix_hit_tokens += stats->prefix_hit_tokens;
    sum->host_queried_tokens += stats->host_queried_tokens;
    sum->host_hit_tokens += stats->host_hit_tokens;
    sum->stored.bytes += stats->stored.bytes;
    sum->stored.seconds += stats->stored.seconds;
    sum->restored.bytes += stats->restored.bytes;
    sum->restored.seconds += stats->restored.seconds;
    sum->drafts += stats->drafts;
    sum->draft_tokens += stats->draft_tokens;
    for (size_t i = 0; i < COUNT_OF(sum->steps_by_size); i++) {
        sum->steps_by_size[i] += stats->steps_by_size[i];
    }
    for (size_t i = 0; i < COUNT_OF(sum->accepted_at); i++) {
        sum->accepted_at[i] += stats->accepted_at[i];
    }
}

void dispatcher_forget(Dispatcher *dispatcher, ModelQueue *queue) {
    ModelQueue **place = dispatcher->queues.items;
    while (*place != queue) {
        place++;
    }
    *place = dispatcher->queues.items[--dispatcher->queues.count];
    SchedulerStats stats = scheduler_stats(queue->scheduler);
    add_stats(&dispatcher->removed, &stats);
    scheduler_free(queue->scheduler);
    free(queue);
}

// By insertion, since a step moves only one.
static void sort_queues(Dispatcher *dispatcher) {
    ModelQueue **queues = dispatcher->queues.items;
    for (size_t i = 1; i < dispatcher->queues.count; i++) {
        ModelQueue *queue = queues[i];
        size_t place = i;
        for (; place > 0 && queues[place - 1]->pass > queue->pass; place--) {
            queues[place] = queues[place - 1];
        }
        queues[place] = queue;
    }
}

// The first `count` have had nothing to run, unless they are waiting for a step of their own.
static void level_passes(Dispatcher *dispatcher, size_t count) {
    ModelQueue **queues = dispatcher->queues.items;
    for (size_t i = 0; i < count; i++) {
        const Scheduler *scheduler = queues[i]->scheduler;
        if (scheduler->plans_committed == scheduler->plans_made) {
            queues[i]->pass = queues[count]->pass;
        }
    }
}

// A step is charged as it is planned, or a model would be given a second before its first counted.
static void begin_step(Dispatcher *dispatcher, ModelQueue *queue, const Plan *plan) {
    double seconds = MAX(queue->step_seconds, plan->row_count * queue->scheduler->row_seconds);
    dispatcher->steps[dispatcher->plans_made++ % COUNT_OF(dispatcher->steps)] =
        (StepInFlight){queue, plan, queue->time_share, seconds};
    queue->pass += seconds / queue->time_share;
}

static Dispatch plan_step(Dispatcher *dispatcher, double now) {
    sort_queues(dispatcher);
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        ModelQueue *queue = dispatcher->queues.items[i];
        if (queue->residence != RESIDENCE_ON_DEVICE) {
            continue;
        }
        const Plan *plan = scheduler_plan(queue->scheduler, now);
        const AuxiliaryWork *auxiliary = scheduler_auxiliary_work(queue->scheduler);
        if (plan != NULL || auxiliary->shift_count > 0 || auxiliary->encoding.sequence != NULL) {
            level_passes(dispatcher, i);
            if (plan != NULL) {
                begin_step(dispatcher, queue, plan);
            }
            return (Dispatch){.owner = queue->owner, .auxiliary = auxiliary, .plan = plan};
        }
    }
    return (Dispatch){0};
}

Dispatch dispatcher_plan(Dispatcher *dispatcher, double now) {
    INVARIANT(dispatcher->plans_made - dispatcher->plans_committed < COUNT_OF(dispatcher->steps));
    bool was_transferring = dispatcher->transfer.kind != TRANSFER_NONE;
    dispatcher->due_at = INFINITY;
    arena_clear_relocations(dispatcher->arena);
    shares_spread(dispatcher, now);
    kv_claims_set_headrooms(dispatcher);
    residence_plan(dispatcher, now);
    kv_claims_press(dispatcher, now);
    Dispatch next = plan_step(dispatcher, now);
    if (next.owner == NULL) {
        residence_plan(dispatcher, now); // A model may just have found that it lacks memory.
    }
    next.relocation_count = arena_relocations(dispatcher->arena, &next.relocations);
    if (!was_transferring && dispatcher->transfer.kind != TRANSFER_NONE) {
        next.transfer = &dispatcher->transfer;
    }
    next.due_at = dispatcher->due_at;
    return next;
}

void dispatcher_commit(Dispatcher *dispatcher, const ItemOutcome *outcomes, double now) {
    INVARIANT(dispatcher->plans_committed < dispatcher->plans_made);
    const StepInFlight *step =
        &dispatcher->steps[dispatcher->plans_committed++ % COUNT_OF(dispatcher->steps)];
    ModelQueue *queue = step->queue;
    double seconds = now - MAX(step->plan->made_at, dispatcher->charged_until);
    queue->pass += (seconds - step->expected_seconds) / step->time_share;
    queue->device_seconds += seconds;
    if (step->plan->row_count == step->plan->item_count || queue->step_seconds == 0 ||
        seconds < queue->step_seconds) {
        queue->step_seconds = seconds;
    }
    queue->scheduler->committed_at = dispatcher->charged_until; // Perhaps by another model.
    dispatcher->charged_until = now;
    scheduler_commit(queue->scheduler, outcomes, now);
    residence_note_step(queue, now);
}

void dispatcher_charge(Dispatcher *dispatcher, ModelQueue *queue, double since, double now) {
    double seconds = now - since;
    queue->pass += seconds / queue->time_share;
    queue->device_seconds += seconds;
    dispatcher->charged_until = now;
}

// A model that is leaving stores nothing more, but its sequences still hold what is being restored.
void *dispatcher_begin_copies(Dispatcher *dispatcher, OffloadDirection direction,
                              OffloadBatch *batch) {
    for (size_t i = 1; i <= dispatcher->queues.count; i++) {
        size_t place = (dispatcher->copiers[direction] + i) % dispatcher->queues.count;
        const ModelQueue *queue = dispatcher->queues.items[place];
        bool stays = queue->residence == RESIDENCE_ON_DEVICE && !queue->is_retired;
        *batch = stays || direction == OFFLOAD_RESTORE
                     ? offload_begin(queue->scheduler->pool, direction)
                     : (OffloadBatch){0};
        if (batch->count > 0) {
            dispatcher->copiers[direction] = place;
            return queue->owner;
        }
    }
    return NULL;
}

void dispatcher_end_copies(ModelQueue *queue, OffloadDirection direction, double seconds) {
    restores_end_copies(queue->scheduler, direction, seconds);
}

size_t dispatcher_pool_bytes(const Dispatcher *dispatcher) {
    return arena_size(dispatcher->arena) * dispatcher->slab_bytes;
}

ModelStats dispatcher_model_stats(const ModelQueue *queue) {
    return (ModelStats){scheduler_stats(queue->scheduler), queue->device_seconds,
                        queue->residence != RESIDENCE_ON_HOST, queue->fetches};
}

SchedulerStats dispatcher_stats(const Dispatcher *dispatcher) {
    SchedulerStats sum = dispatcher->removed;
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        SchedulerStats stats = scheduler_stats(dispatcher->queues.items[i]->scheduler);
        add_stats(&sum, &stats);
    }
    sum.load.kv_usage = MIN(sum.load.kv_usage, 1);
    const HostTier *tier = dispatcher->host_tier;
    sum.has_host_tier = tier != NULL;
    sum.host_usage = tier != NULL ? (double)tier->used / MAX(tier->limit, 1) : 0;
    return sum;
}
