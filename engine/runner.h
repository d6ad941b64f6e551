// A model on its device, with a KV pool: all that a step needs, and no thread or scheduler.
#pragma once

#include "engine/models/model.h"

enum {
    RUNNER_BANS_PER_SEQUENCE = 96,
    RUNNER_MAX_BLOCKS = 1 << 20,
};

#define RUNNER_GIB 0x1p30 // Bytes.

// Zeroed, it is closed.
typedef struct {
    Model *model;
    Backend *backend;
    // These are set by runner_load.
    StepLimits limits;
    int32_t step_rows;   // `limits.rows`, before it was rounded up.
    bool is_shared;      // Among the tenants of a file.
    int32_t weight_rows; // As in SchedulerLimits.
    int32_t max_model_len;
    int32_t block_count; // Besides the null block.
    View pool;
} Runner;

// Reads the description of the model in `path`, and opens the device.
Status runner_open(Runner *runner, const char *path, const Settings *settings, Error *error);
// Uploads the weights, and sizes and makes the pool. STATUS_TOO_LARGE if they do not fit.
Status runner_load(Runner *runner, const Settings *settings, Error *error);
// Whether or not the other two succeeded.
void runner_close(Runner *runner);

// Of the pool, for one token in every layer.
size_t runner_token_bytes(const Runner *runner);

// Queues the end of a step whose forward pass is queued: its masks, its samples and its fence.
void runner_sample(Runner *runner, int32_t sample_count, const uint32_t *masks, int32_t mask_count);

// Runs steps of several shapes, so that no request waits for a device to load or record a kernel.
Status runner_warm_up(Runner *runner, Error *error);
