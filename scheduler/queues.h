// What the dispatcher's files share.
//
//   dispatcher.c  whose step is next
//   shares.c      how a tenant's weight and limits are spread over its models
#pragma once

#include "config/base/memory.h"
#include "scheduler/dispatcher.h"
#include "scheduler/state.h"

struct ModelQueue {
    void *owner;
    Scheduler *scheduler;
    double weight;       // What its tenants bring. 0 if it has no sequences.
    double light_until;  // It has a light tenant, or has lately had one.
    double pass;         // Its device time over its weight. The lowest goes first.
    double step_seconds; // Of its last step with no prompt.
    double device_seconds;
};

// A tenant, over all models.
typedef struct {
    TenantShare share;
    uint64_t round; // The rest is zero unless this is the dispatcher's.
    int32_t models; // In which it has sequences.
    int32_t running;
    double kv_share;
} TenantTally;

typedef struct {
    ModelQueue *queue;
    const Plan *plan;
    double weight;           // The queue's, when it was planned.
    double expected_seconds; // What the queue has been charged for it so far.
} StepInFlight;

struct Dispatcher {
    ARRAY_OF(ModelQueue *) queues; // In the order of their passes.
    ARRAY_OF(TenantTally) tenants; // By id.
    uint64_t round;

    StepInFlight steps[SCHEDULER_MAX_STEPS_IN_FLIGHT]; // A ring.
    uint64_t plans_made;
    uint64_t plans_committed;
    double charged_until;
    SchedulerStats removed;
};

// shares.c

// Gives each tenant in each scheduler its policy for the next step, and each queue its weight.
void shares_spread(Dispatcher *dispatcher, double now);
