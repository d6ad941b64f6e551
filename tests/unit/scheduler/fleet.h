// Drives a dispatcher as the engine does, with several models on one make-believe device. Each KV
// cell holds its model, its text and its position, so a slab or block that is wrongly given, moved
// or taken away fails the test at the next read. So does a byte beyond the budget.
#pragma once

#include "config/base/memory.h"
#include "scheduler/dispatcher.h"
#include "tests/unit/scheduler/host_link.h"

enum {
    FLEET_TENANTS = 4,
    FLEET_SLABS = 64,      // The budget. Weights are counted in slabs too.
    FLEET_SLAB_CELLS = 96, // A multiple of any model's slab_blocks * FLEET_BLOCK_SIZE.
    FLEET_BLOCK_SIZE = 4,
};

typedef struct {
    int32_t weights;
    int32_t slab_blocks; // 0 for an encoder.
    double step_seconds;
    double row_seconds;
    int32_t window; // If not 0, it has a second cache group.
    int32_t slots;  // 0 is the usual, as for the next.
    int32_t rows;
} ModelKind;

typedef struct {
    ModelKind kind;
    SchedulerLimits limits;
    ModelQueue *queue; // NULL once it has been freed.
    int32_t serial;
    bool is_on_device;
    int32_t live;
    int64_t finished;
    double device_seconds;
} FleetModel;

typedef struct {
    FleetModel *model;
    int32_t tenant;
    int32_t prompt_count;
    int32_t max_tokens;
    int32_t text; // Calls with one text begin alike. 0 is one that no other has.
    bool repeats; // When it ends, its like is sent.
    uint8_t adapter;
} CallOrder;

typedef struct {
    CallOrder order;
    int32_t text;
    Sequence *sequence; // NULL once it has ended.
    int32_t cached;
    int32_t output_count;
    double arrived_at;
    double first_token_at;
    double last_token_at;
    double longest_gap;
} FleetCall;

typedef struct {
    FleetModel *model;
    const Plan *plan;
    double seconds;
    double ends_at;
} FleetStep;

typedef struct {
    Dispatcher *dispatcher;
    HostLink *link; // Or NULL.
    double now;
    uint64_t random;
    bool audits;
    ARRAY_OF(FleetModel *) models;
    ARRAY_OF(FleetCall *) calls;
    FleetStep steps[SCHEDULER_MAX_STEPS_IN_FLIGHT]; // The oldest first.
    int32_t steps_in_flight;

    const MemoryTransfer *transfer; // Or NULL.
    double transfer_ends_at;
    int32_t failures_due; // So many of the next evictions and fetches fail.
    int32_t loading_slabs;
    bool is_backed[2 * FLEET_SLABS];
    uint64_t cells[2 * FLEET_SLABS][FLEET_SLAB_CELLS];

    double tenant_seconds[FLEET_TENANTS]; // A step's time is divided by its rows.
    int64_t relocated_blocks;
    int64_t refusals;
} Fleet;

Fleet *fleet_create(void);
// Before any model.
void fleet_add_host_tier(Fleet *fleet, int32_t units);
// Cancels what is left, and retires every model.
void fleet_free(Fleet *fleet);

// From `least` to `most`, both included.
int32_t fleet_random(Fleet *fleet, int32_t least, int32_t most);

// Goes on serving while the model waits for its room, and loads.
FleetModel *fleet_load(Fleet *fleet, ModelKind kind);
// Cancels its calls.
void fleet_retire(Fleet *fleet, FleetModel *model);
// The most tokens that one of its sequences may have.
int32_t fleet_longest(const FleetModel *model);

FleetCall *fleet_submit(Fleet *fleet, CallOrder order);
void fleet_cancel(FleetCall *call);

// Up to the next end of a step or a transfer, or until `deadline`.
void fleet_step(Fleet *fleet, double deadline);
void fleet_run(Fleet *fleet, double seconds);
// Returns how long it has taken since it arrived.
double fleet_finish(Fleet *fleet, const FleetCall *call);
