// Cuts a step's prefills into the chunks of delta or linear attention: once a step, for every
// layer.
#pragma once

#include "kernels/plan/attention_plan.h"

enum {
    DELTA_CHUNK_ROWS = 16,
    DELTA_CHUNK_BYTES = 18944, // What is prepared for one head.
    LINEAR_CHUNK_ROWS = 32,
    LINEAR_GROUP_BYTES = 16384, // What is prepared for one group.
    LINEAR_HEAD_BYTES = 4352,   // And for each head.
};

#define LINEAR_CHUNK_BYTES(shape)                                                                  \
    ((size_t)(shape).groups * LINEAR_GROUP_BYTES + (size_t)(shape).heads * LINEAR_HEAD_BYTES)

typedef struct {
    AttentionSequence sequence;
    int32_t offset; // Among its rows.
} DeltaChunk;

typedef struct {
    DeltaChunk *chunks; // [delta_chunk_capacity], each prefill's in order.
    int32_t *prefills;  // The first chunk of each.
    int32_t chunk_count;
    int32_t prefill_count;
} DeltaPlan;

int32_t delta_chunk_capacity(const StepLimits *limits, int32_t rows, int32_t sequences);

// Adds to `plan`, whose counts are 0.
void delta_plan(const StepLimits *limits, const AttentionSequence *sequences,
                int32_t sequence_count, DeltaPlan *plan);
