// Cuts a step's prefills into the chunks of linear attention: once a step, for every layer.
#pragma once

#include "kernels/plan/attention_plan.h"

enum {
    LINEAR_CHUNK_ROWS = 32,
    LINEAR_HEAD_BYTES = 4352, // What is prepared of a chunk for each head.
};

// And for each group.
#define LINEAR_GROUP_BYTES(rule) ((rule) == LINEAR_KDA ? 25088 : 16384)
#define LINEAR_CHUNK_BYTES(rule, shape)                                                            \
    ((size_t)(shape).groups * LINEAR_GROUP_BYTES(rule) + (size_t)(shape).heads * LINEAR_HEAD_BYTES)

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

int32_t delta_chunk_capacity(int32_t rows, int32_t sequences);

// Adds to `plan`, whose counts are 0.
void delta_plan(const AttentionSequence *sequences, int32_t sequence_count, DeltaPlan *plan);
