// Drives a scheduler as the engine does, over the make-believe device of device.h.
#pragma once

#include "scheduler/scheduler.h"
#include "tests/unit/scheduler/host_link.h"

enum {
    SIMULATION_TENANTS = 1000,
    SIMULATION_MOST_HELD = 16,
    SIMULATION_IMAGES = 3,
    SIMULATION_MOST_ADAPTERS = 32, // On the device.
    SIMULATION_ENCODING_COST = 10, // Of one row of an image, in rows of a prompt.
};

// Zeroed fields are the usual: weight 1, no limits, and a prompt that no other request has.
typedef struct {
    int32_t tenant;
    SchedulerPolicy policy;
    int32_t priority;
    int32_t prompt_count;
    int32_t max_tokens;
    int32_t shared_count; // Its first tokens are those that every prompt of this `theme` has.
    int32_t theme;
    int32_t stop_after; // The output token that is a stop token, from 1.
    char salt;
    uint8_t adapter;
    bool score_prompt;
    bool uncached;
    bool shares_prompt;
    bool may_speculate;
    uint8_t holds_every; // If not 0, one choice in so many is held for a while, or retracted.
    // If not 0, its output counts round a small circle, and jumps at one token in this many.
    char jumps_every;
    bool continues; // After its shared tokens, the prompt is what the device would have chosen.
    // Equal letters are the same image. They open the prompt, as many of them as fit.
    char images[SIMULATION_IMAGES];
    uint8_t image_rows;
    bool has_whole_images;
    int32_t context; // As in SequenceRequest, with the next.
    int32_t keep;
} Order;

// Lasts as long as the simulation. Steps are counted in commits.
typedef struct {
    Order order;
    Sequence *sequence; // NULL once it has ended.
    int32_t *tokens;    // The prompt, and the output that it must get.
    uint64_t *digests;
    ImageSpan images[SIMULATION_IMAGES];
    int32_t encoded[SIMULATION_IMAGES]; // The work that each has had.
    int32_t image_count;
    int32_t computed; // The most tokens that it has had in the cache.
    int32_t cached;
    int32_t output_count;
    int32_t admissions;
    int32_t hold; // Plans until it is released.
    int64_t admitted_step;
    double arrived_at;
    double first_token_at;
    double last_token_at;
    double longest_gap;
} Request;

typedef struct {
    PlanItem item;
    const PlanItem *planned; // The scheduler's own, which it moves on as the device does this.
    Request *request;
    int32_t slot;
    int32_t *blocks[GROUPS_MAX];
    bool takes_last_sampled;
    int32_t draft_tokens[NGRAM_MAX_DRAFT_TOKENS];
    int32_t choices[1 + NGRAM_MAX_DRAFT_TOKENS]; // Of its last row, then of each draft token.
} DeviceItem;

typedef struct {
    BlockPair pair;
    int32_t distance;
} DeviceMove;

typedef struct {
    DeviceMove *items;
    size_t count;
    size_t capacity;
} DeviceMoves;

typedef struct {
    uint64_t digest;
    int32_t position;
    int32_t group;
} Cell;

typedef struct {
    DeviceMoves moves;         // They come first.
    const BlockPair *restores; // The plan's own.
    int32_t restore_count;
    DeviceItem *items;
    int32_t item_count;
    int32_t row_count;
    bool has_drafts;
    int32_t depth;
} DeviceStep;

// Sees the scheduler on either side of each call for a plan, which may give NULL.
typedef struct {
    void (*before_plan)(void *context);
    void (*after_plan)(void *context, const Plan *plan);
    void *context;
} Observer;

typedef struct {
    SchedulerLimits limits;
    int32_t depth;
    bool audits;
    const Observer *observer; // Or NULL.
    Scheduler *scheduler;
    HostLink *link; // Or NULL.
    uint64_t random;
    double now;
    double draft_seconds; // A drafter's, for each place of depth.
    int32_t wrong_drafts; // In a hundred of its tokens.
    double stall_seconds; // Added to each step with draft tokens.

    uint64_t *states;                                // [slot of state]
    DeviceMoves moves;                               // For the next step.
    Cell *cells;                                     // [block][token]
    int32_t *accepted;                               // [slot]
    int32_t *last_sampled;                           // [slot]
    uint8_t adapters[1 + SIMULATION_MOST_ADAPTERS];  // By slot, as of the last plan.
    DeviceStep steps[SCHEDULER_MAX_STEPS_IN_FLIGHT]; // The oldest first.
    int32_t steps_in_flight;

    Request *held[SIMULATION_MOST_HELD];
    int32_t held_count;

    Request **requests;
    size_t request_count;
    size_t request_capacity;
    int32_t live[SIMULATION_TENANTS];
    int64_t service[SIMULATION_TENANTS]; // A prompt token is 1, and an output token 2.
    int64_t step_count;
    int64_t rows;
    int64_t repeated_rows;
    int64_t retractions;
    int64_t window_hits; // Starts from a cached prefix whose first blocks a window has passed.
    int64_t adapter_loads;
    int64_t saves;
    int64_t restores;
    int64_t copied_blocks;
    int64_t turned_blocks;  // By a shift, where they were.
    int32_t last_row_count; // Of the plan last made.
    uint64_t plans_digest;  // Of each item so far: whose rows, and in which slot and last block.
} Simulation;

Simulation *simulation_create(SchedulerLimits limits, int32_t depth);
// Before any request.
void simulation_add_host_tier(Simulation *simulation, int32_t units);
// Cancels what is left, and checks that every slot and block comes back.
void simulation_free(Simulation *simulation);

// From `least` to `most`, both included.
int32_t simulation_random(Simulation *simulation, int32_t least, int32_t most);

Request *simulation_submit(Simulation *simulation, Order order);
void simulation_cancel(Simulation *simulation, Request *request);

// Plans until the device is full, then commits one step. Returns false if there was none, and no
// image or copy to work on.
bool simulation_step(Simulation *simulation);
void simulation_run(Simulation *simulation, int32_t steps);
// Steps until the request has ended.
void simulation_finish(Simulation *simulation, const Request *request);
// Submits an order, and finishes it.
Request *simulation_complete(Simulation *simulation, Order order);
// Steps until there is nothing to do.
void simulation_drain(Simulation *simulation);
