// Finds the decodes of a step that begin with the same blocks, so that those keys are read once for
// them all. Prefixes nest, and each decode joins the one group that saves most reading.
#pragma once

#include "kernels/batch.h"

typedef struct {
    uint32_t cache_groups; // A bit for each whose block tables must agree.
    int32_t block_size;
    int32_t row_queries;  // That share a KV head.
    int32_t tile_queries; // That share one reading of the keys.
} SharingRules;

typedef struct {
    int32_t first; // In SharedPrefixes.order.
    int32_t count;
    int32_t keys; // Whole blocks, which end before any member's newest token.
} PrefixGroup;

typedef struct {
    int32_t *order; // Of the batch's sequences, with each group's together.
    PrefixGroup *groups;
    int32_t group_count;
    int64_t saved_keys; // What sharing saves, in readings of a key by one decode.
} SharedPrefixes;

SharedPrefixes shared_prefixes_find(const StepBatch *batch, const SharingRules *rules);
void shared_prefixes_free(SharedPrefixes *prefixes);

// The tiles that a group's queries fill.
int32_t shared_prefix_tiles(const SharingRules *rules, int32_t members);
