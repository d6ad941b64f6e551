// Shares the engine thread's time among the searches for masks, so that a costly grammar delays
// only the replies that follow it.
//
// A sequence is planned before its mask is known, since nearly every mask is quick. If one is not
// found in the step's time, that choice is retracted. For a while the sequence is then held after
// each token, and sits out the steps until its next mask is ready.
#pragma once

#include "engine/core/batch.h"
#include "engine/core/tracker.h"

typedef struct {
    GenerationTracker *tracker;
    int32_t vocabulary;
    uint32_t *masks; // Of the last step.
    Generation **searches;
    size_t search_count;
    size_t search_capacity;
} MaskFinder;

MaskFinder mask_finder_create(GenerationTracker *tracker, const StepLimits *limits);
void mask_finder_free(MaskFinder *finder);

// Writes the first mask of each of these items of the latest plan. Every step before it has been
// reported.
void mask_finder_fill(MaskFinder *finder, const MaskedItem *masked, int32_t count);
// After that, writes the item's further masks, as they would be if its `drafts` stood. Returns how
// many of those may: the rest are not allowed, or their masks take too long. `item_count` share the
// time.
int32_t mask_finder_look_ahead(MaskFinder *finder, const MaskedItem *item, const int32_t *drafts,
                               int32_t item_count);
// Gives those that are held their time, and releases each whose mask is found.
void mask_finder_serve_held(MaskFinder *finder);
