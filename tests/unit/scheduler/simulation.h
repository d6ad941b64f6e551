// Drives a scheduler as the engine does, over a make-believe device.
//
// The device stores, for each token, a digest of the tenant, the salt and all the tokens up to it,
// and chooses a token from the last digest. So each request knows what every cell that it reads
// must hold, whatever was shared, evicted or preempted on the way. A wrong one fails the test.
#pragma once

#include "scheduler/scheduler.h"

enum {
    SIMULATION_TENANTS = 8,
};

// Zeroed fields are the usual: weight 1, no limits, and a prompt that no other request has.
typedef struct {
    int32_t tenant;
    TenantPolicy policy;
    int32_t priority;
    int32_t prompt_count;
    int32_t max_tokens;
    int32_t shared_count; // Its first tokens are those that every prompt of this `theme` has.
    int32_t theme;
    int32_t stop_after; // The output token that is a stop token, from 1.
    char salt;
    bool score_prompt;
    bool uncached;
    bool may_guess;
    // If not 0, its output counts round a small circle, and jumps at one token in this many.
    char jumps_every;
    bool continues; // After its shared tokens, the prompt is what the device would have chosen.
} Order;

// Lasts as long as the simulation. Steps are counted in commits.
typedef struct {
    Order order;
    Sequence *sequence; // NULL once it has ended.
    int32_t *tokens;    // The prompt, and the output that it must get.
    uint64_t *digests;
    int32_t computed; // The most tokens that it has had in the cache.
    int32_t cached;
    int32_t output_count;
    int32_t admissions;
    int64_t admitted_step;
    double arrived_at;
    double first_token_at;
    double last_token_at;
    double longest_gap;
} Request;

typedef struct {
    PlanItem item;
    Request *request;
    int32_t slot;
    int32_t *blocks;
    bool takes_last_sampled;
    int32_t guesses[GUESSER_MAX_GUESSES];
} DeviceItem;

typedef struct {
    DeviceItem *items;
    int32_t item_count;
    int32_t row_count;
    bool has_guesses;
} DeviceStep;

typedef struct {
    SchedulerLimits limits;
    int32_t depth;
    bool audits;
    Scheduler *scheduler;
    uint64_t random;
    double now;
    double stall_seconds; // Added to each step with guesses.

    uint64_t *cells;                                 // [block][token]
    int32_t *last_sampled;                           // [slot]
    DeviceStep steps[SCHEDULER_MAX_STEPS_IN_FLIGHT]; // The oldest first.
    int32_t steps_in_flight;

    Request **requests;
    size_t request_count;
    size_t request_capacity;
    int32_t live[SIMULATION_TENANTS];
    int64_t service[SIMULATION_TENANTS]; // A prompt token is 1, and an output token 2.
    int64_t step_count;
    int64_t rows;
    int64_t repeated_rows;
    int32_t last_row_count; // Of the plan last made.
} Simulation;

Simulation *simulation_create(SchedulerLimits limits, int32_t depth);
// Cancels what is left, and checks that every slot and block comes back.
void simulation_free(Simulation *simulation);

// From `least` to `most`, both included.
int32_t simulation_random(Simulation *simulation, int32_t least, int32_t most);

Request *simulation_submit(Simulation *simulation, Order order);
void simulation_cancel(Simulation *simulation, Request *request);

// Plans until the device is full, then commits one step. Returns false if there was none.
bool simulation_step(Simulation *simulation);
void simulation_run(Simulation *simulation, int32_t steps);
// Steps until the request has ended.
void simulation_finish(Simulation *simulation, const Request *request);
