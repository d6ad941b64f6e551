// What the scheduler reports of itself, as the metrics show it.
#pragma once

#include <stdbool.h>

#include "scheduler/ngram_proposer.h"

enum {
    SCHEDULER_STEP_SIZES = 16,
};

typedef struct {
    int32_t running; // With a slot.
    int32_t waiting;
    // By sequences, and not only by the prefix cache. One of each cache group counts as one.
    int32_t blocks_held;
    double kv_usage; // The same, as a fraction of the pool that all models share.
} SchedulerLoad;

// Between the device and the host tier.
typedef struct {
    uint64_t bytes;
    double seconds;
} CopyTotals;

typedef struct {
    SchedulerLoad load;
    uint64_t steps; // Those too in which only an image was worked on.
    uint64_t rows;
    // Steps, by the least power of two that holds their rows. The last has all that are larger.
    uint64_t steps_by_size[SCHEDULER_STEP_SIZES];
    uint64_t preemptions;
    uint64_t prefix_queried_tokens; // Of each prompt, when it is first admitted.
    uint64_t prefix_hit_tokens;     // On the device.
    uint64_t host_queried_tokens;   // The others, if there is a host tier.
    uint64_t host_hit_tokens;
    CopyTotals stored;
    CopyTotals restored;
    // Only in the sum over all models:
    bool has_host_tier;
    double host_usage; // The fraction of it that is filled.
    uint64_t drafts;   // Times that a sequence was drafted for.
    uint64_t draft_tokens;
    uint64_t accepted_at[NGRAM_MAX_DRAFT_TOKENS]; // By a draft token's place in its draft.
} SchedulerStats;

// One of several models on a device.
typedef struct {
    SchedulerStats scheduler;
    double device_seconds;
    bool is_on_device; // Or else its weights are waiting in host memory.
    uint64_t fetches;  // Of its weights from there.
} ModelStats;

static inline void scheduler_add_load(SchedulerLoad *sum, SchedulerLoad load) {
    sum->running += load.running;
    sum->waiting += load.waiting;
    sum->blocks_held += load.blocks_held;
    sum->kv_usage += load.kv_usage;
}
