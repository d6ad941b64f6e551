// Turns the scheduler's plan into the backend's batch.
#pragma once

#include "kernels/ops.h"
#include "scheduler/scheduler.h"

// An item that chooses under masks: one, and one more for each of its draft tokens.
typedef struct {
    Sequence *sequence;
    int32_t first_mask;
    int32_t first_choice; // Among the samples.
    int32_t draft_count;
} MaskedItem;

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
    MaskedItem *masked; // In the last batch.
    int32_t masked_count;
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
