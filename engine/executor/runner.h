// A model on its devices, with its pools: all that a step needs, and no thread or scheduler.
#pragma once

#include "engine/executor/drafter.h"
#include "engine/executor/shared_devices.h"
#include "engine/image/vision.h"
#include "engine/models/model.h"
#include "kvcache/arena.h"
#include "kvcache/groups.h"
#include "scheduler/scheduler.h"

enum {
    RUNNER_BANS_PER_SEQUENCE = 96,
    RUNNER_MAX_BLOCKS = 1 << 20,
};

#define RUNNER_GIB 0x1p30 // Bytes.

// What passes from one stage to the next.
typedef struct {
    float *rows;     // [limits.rows][hidden]
    int32_t *tokens; // [limits.rows]: each names the given row of its own place.
    Status status;   // The first failure of a stage before the last.
    Error error;     // The cause of `status`.
} Handover;

// A batch's block tables, as one stage's backend numbers the blocks.
typedef struct {
    StepSequence *sequences;
    size_t sequence_capacity;
    int32_t *pages;
    size_t page_capacity;
} PagedTables;

// Zeroed, it is closed.
typedef struct {
    // Set before it is opened, if it is to serve in an engine. Or else it has a KV pool of its own.
    SharedDevices *shared;
    Model *model;
    Vision *vision;   // NULL unless the model takes images.
    Drafter *drafter; // NULL unless a draft model or a head drafts for it.
    bool speculates;  // By that, or else by n-grams.
    Stage *stages;    // One for each device named.
    int32_t stage_count;
    Instance *instance; // The first stage's.
    // runner_load sets the remaining fields.
    StepLimits limits;   // The first stage's, whose `sequences` may be more, for rows of drafts.
    int32_t step_rows;   // `limits.rows`, before it was rounded up.
    bool is_shared;      // Among the tenants of a file.
    int32_t weight_rows; // As in SchedulerLimits.
    DraftLimits drafts;  // Likewise. With state, each of its tokens has a slot after `state_slots`.
    int32_t max_model_len;
    CacheGroups groups;
    KvPlace *kv_places;  // By layer.
    int32_t block_count; // For each group, if they all had as many. The null block is besides.
    // Besides the null slot: one for each of `limits.sequences`, and the rest for snapshots. 0 if
    // the model has no state.
    int32_t state_slots;
    size_t state_bytes;  // Of a slot.
    int32_t slab_blocks; // Of the arena, or 0 if it takes nothing from one.
    // By block, as its scheduler has them. While it is NULL, only the null block may be used.
    const BlockPlace *places;
    PagedTables paged;
    size_t host_bytes; // Its part of `shared->host_bytes`.
    int32_t steps_in_flight;
    bool follows; // In the step last planned, the drafter does.
    bool verifies;
    Handover handover;
    uint64_t *slot_adapters; // [1 + limits.adapters]: the id of each slot's, or 0.
} Runner;

// Refuses settings that a model of this shape rules out. runner_open calls it.
Status runner_check_settings(const ModelShape *shape, const Settings *settings, Error *error);

// Reads the description of the model in `path`, and opens the devices.
Status runner_open(Runner *runner, const char *path, const Settings *settings, Error *error);
// Uploads the weights, and sizes and makes the pools. STATUS_TOO_LARGE if they do not fit.
Status runner_load(Runner *runner, const Settings *settings, Error *error);
// Whether or not the other two succeeded.
void runner_close(Runner *runner);

static inline int32_t runner_pool_blocks(const Runner *runner) {
    return runner->block_count * runner->groups.count;
}

// NULL unless the model pools.
static inline const Pooler *runner_pooler(const Runner *runner) {
    const Pooler *pooler = &runner->model->architecture.pooler;
    return pooler->task != POOLER_NONE ? pooler : NULL;
}

// Of the pool, for one token in every layer.
size_t runner_token_bytes(const Runner *runner);

// A step, in this order. Each is the backend's operation of the same name, on every device.
void runner_copy_state(Runner *runner, int32_t from_slot, int32_t to_slot);
void runner_move_blocks(Runner *runner, const BlockMove *moves, int32_t count);
// As runner_move_blocks, for blocks that the arena has given new places.
void runner_relocate(Runner *runner, const Relocation *relocation);
void runner_plan(Runner *runner, const StepBatch *batch);
void runner_set_history(Runner *runner, int32_t slot, const int32_t *tokens, int32_t prompt_count,
                        int32_t count);
void runner_forward(Runner *runner);
void runner_void_draft(Runner *runner, int32_t sample);
// Queues the end of the step: its masks, its samples and its fence.
void runner_sample(Runner *runner, int32_t sample_count, const uint32_t *masks, int32_t mask_count);
Status runner_wait(Runner *runner, const StepResult **results, Error *error);
// Once it has been waited for, the vector of one of its pools.
const float *runner_pooled(const Runner *runner, int32_t pool);

// As device_finish and device_join. Once it has joined, the first waits for every model's work.
Status runner_finish(Runner *runner, Error *error);
void runner_join(Runner *runner, bool joins);

// Runs steps of several shapes, of up to `most_rows`, so that no request waits for a device to load
// or record a kernel.
Status runner_warm_up(Runner *runner, int32_t most_rows, Error *error);
