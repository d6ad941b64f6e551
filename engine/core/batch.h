// Turns the scheduler's plan into the backend's batch.
#pragma once

#include "kernels/ops.h"
#include "scheduler/scheduler.h"

// Room for the largest batch.
typedef struct {
    int32_t *tokens;
    StepPlace *places;
    StepSequence *sequences;
    StepSample *samples;
    int32_t *bans;
    TokenBias *biases;
    StepPool *pools;
    float *given;
    int32_t hidden;
    Sequence **masked; // Whose each mask of the last batch is.
    int32_t mask_count;
    StepSpeculation *speculation; // NULL unless the model speculates.
    int32_t slots;                // The sampler's.
    int32_t first_checkpoint;
} BatchBuffers;

// The slots of state from `first_checkpoint` on are for draft tokens.
BatchBuffers batch_buffers_create(const StepLimits *limits, int32_t first_checkpoint);
void batch_buffers_free(BatchBuffers *buffers);

// The samples follow the order of the items: each one's prompt scores, then its choices. The batch
// lasts until the buffers or the scheduler are next used.
StepBatch batch_build(BatchBuffers *buffers, const Plan *plan);

// How many of the item's rows, from `first_new` on, score the prompt's next token.
int32_t batch_score_count(const PlanItem *item);
