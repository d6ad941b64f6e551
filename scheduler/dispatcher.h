// Shares one device among the schedulers of several models. A step belongs to one model, so the
// dispatcher decides whose is next. Like a scheduler, it reads no clock and does no I/O.
#pragma once

#include "scheduler/scheduler.h"
#include "scheduler/share.h"

typedef struct Dispatcher Dispatcher;
typedef struct ModelQueue ModelQueue; // One model's place in it.

// What one model is to do next. All zero if none has anything.
typedef struct {
    void *owner;
    const Plan *plan; // May be NULL.
    const AuxiliaryWork *auxiliary;
} Dispatch;

Dispatcher *dispatcher_create(void);
// It must have no queues.
void dispatcher_free(Dispatcher *dispatcher);

ModelQueue *dispatcher_add(Dispatcher *dispatcher, void *owner, const SchedulerLimits *limits);
// For all but setting policies, planning and committing.
Scheduler *dispatcher_scheduler(const ModelQueue *queue);
// Whether it has no sequence, and no step in flight.
bool dispatcher_is_drained(const ModelQueue *queue);
// It must be drained.
void dispatcher_remove(Dispatcher *dispatcher, ModelQueue *queue);

void dispatcher_set_share(Dispatcher *dispatcher, TenantShare share);

// As scheduler_plan and scheduler_commit. The limit on plans in flight is over all models.
Dispatch dispatcher_plan(Dispatcher *dispatcher, double now);
void dispatcher_commit(Dispatcher *dispatcher, const ItemOutcome *outcomes, double now);
// The model has had the device from `since` until `now`, for work that is no step.
void dispatcher_charge(Dispatcher *dispatcher, ModelQueue *queue, double since, double now);

ModelStats dispatcher_model_stats(const ModelQueue *queue);
// Over all models. The counters include those that have been removed.
SchedulerStats dispatcher_stats(const Dispatcher *dispatcher);
