// Stride scheduling (Waldspurger and Weihl, 1995): each model has a *pass*, the device time that it
// has had over its weight, and the lowest goes first. The time is measured, so no model needs a
// price. A model that has nothing to run is brought level with the one that has, and saves nothing.
#include "scheduler/dispatcher.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/numbers.h"
#include "scheduler/queues.h"

Dispatcher *dispatcher_create(void) {
    return memory_allocate(1, sizeof(Dispatcher));
}

void dispatcher_free(Dispatcher *dispatcher) {
    INVARIANT(dispatcher->queues.count == 0);
    free(dispatcher->queues.items);
    free(dispatcher->tenants.items);
    free(dispatcher);
}

ModelQueue *dispatcher_add(Dispatcher *dispatcher, void *owner, const SchedulerLimits *limits) {
    ModelQueue *queue = memory_allocate(1, sizeof *queue);
    *queue = (ModelQueue){.owner = owner, .scheduler = scheduler_create(limits)};
    ARRAY_APPEND(&dispatcher->queues, queue);
    return queue;
}

Scheduler *dispatcher_scheduler(const ModelQueue *queue) {
    return queue->scheduler;
}

bool dispatcher_is_drained(const ModelQueue *queue) {
    SchedulerLoad load = scheduler_stats(queue->scheduler).load;
    return load.running + load.waiting == 0;
}

static void add_stats(SchedulerStats *sum, const SchedulerStats *stats) {
    scheduler_add_load(&sum->load, stats->load);
    sum->steps += stats->steps;
    sum->rows += stats->rows;
    sum->preemptions += stats->preemptions;
    sum->prefix_queried_tokens += stats->prefix_queried_tokens;
    sum->prefix_hit_tokens += stats->prefix_hit_tokens;
    sum->drafts += stats->drafts;
    sum->draft_tokens += stats->draft_tokens;
    for (size_t i = 0; i < COUNT_OF(sum->steps_by_size); i++) {
        sum->steps_by_size[i] += stats->steps_by_size[i];
    }
    for (size_t i = 0; i < COUNT_OF(sum->accepted_at); i++) {
        sum->accepted_at[i] += stats->accepted_at[i];
    }
}

void dispatcher_remove(Dispatcher *dispatcher, ModelQueue *queue) {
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
    double weight = queue->weight > 0 ? queue->weight : 1;
    dispatcher->steps[dispatcher->plans_made++ % COUNT_OF(dispatcher->steps)] =
        (StepInFlight){queue, plan, weight, seconds};
    queue->pass += seconds / weight;
}

Dispatch dispatcher_plan(Dispatcher *dispatcher, double now) {
    INVARIANT(dispatcher->plans_made - dispatcher->plans_committed < COUNT_OF(dispatcher->steps));
    shares_spread(dispatcher, now);
    sort_queues(dispatcher);
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        ModelQueue *queue = dispatcher->queues.items[i];
        const Plan *plan = scheduler_plan(queue->scheduler, now);
        const AuxiliaryWork *auxiliary = scheduler_auxiliary_work(queue->scheduler);
        if (plan != NULL || auxiliary->shift_count > 0 || auxiliary->encoding.sequence != NULL) {
            level_passes(dispatcher, i);
            if (plan != NULL) {
                begin_step(dispatcher, queue, plan);
            }
            return (Dispatch){queue->owner, plan, auxiliary};
        }
    }
    return (Dispatch){0};
}

void dispatcher_commit(Dispatcher *dispatcher, const ItemOutcome *outcomes, double now) {
    INVARIANT(dispatcher->plans_committed < dispatcher->plans_made);
    const StepInFlight *step =
        &dispatcher->steps[dispatcher->plans_committed++ % COUNT_OF(dispatcher->steps)];
    ModelQueue *queue = step->queue;
    double seconds = now - MAX(step->plan->made_at, dispatcher->charged_until);
    queue->pass += (seconds - step->expected_seconds) / step->weight;
    queue->device_seconds += seconds;
    if (step->plan->row_count == step->plan->item_count) {
        queue->step_seconds = seconds;
    }
    queue->scheduler->committed_at = dispatcher->charged_until; // Perhaps by another model.
    dispatcher->charged_until = now;
    scheduler_commit(queue->scheduler, outcomes, now);
}

void dispatcher_charge(Dispatcher *dispatcher, ModelQueue *queue, double since, double now) {
    double seconds = now - since;
    queue->pass += seconds / queue->weight;
    queue->device_seconds += seconds;
    dispatcher->charged_until = now;
}

ModelStats dispatcher_model_stats(const ModelQueue *queue) {
    return (ModelStats){scheduler_stats(queue->scheduler), queue->device_seconds, true, 0};
}

SchedulerStats dispatcher_stats(const Dispatcher *dispatcher) {
    SchedulerStats sum = dispatcher->removed;
    for (size_t i = 0; i < dispatcher->queues.count; i++) {
        SchedulerStats stats = scheduler_stats(dispatcher->queues.items[i]->scheduler);
        add_stats(&sum, &stats);
    }
    return sum;
}
