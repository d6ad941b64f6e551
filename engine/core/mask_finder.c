#include "engine/core/mask_finder.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/core/constraint.h"

// A unit of work takes 20 to 100 ns, by the host.
enum {
    SLICE_WORK = 2000, // Each search brings this much, and is given this much at a time.
    // What the tenants share beyond that: among those that are planned, among those that are held,
    // and among those if no other sequence runs.
    PLANNED_WORK = 400000,
    HELD_WORK = 200000,
    HELD_ALONE_WORK = 1600000,
    DRAFTS_WORK = 40000, // What all the drafts of a step share.
    WORK_A_ROW = 2000,   // Of a prompt, for the fair share.
    CAUTION_MASKS = 64,  // So a sequence is retracted at most once in as many tokens.
};

MaskFinder mask_finder_create(GenerationTracker *tracker, const StepLimits *limits) {
    size_t mask_bytes = STEP_MASK_WORDS(limits->vocabulary) * sizeof(uint32_t);
    return (MaskFinder){tracker, limits->vocabulary,
                        .masks = memory_allocate(limits->sequences, mask_bytes)};
}

void mask_finder_free(MaskFinder *finder) {
    free(finder->masks);
    free(finder->searches);
}

static void add_search(MaskFinder *finder, Generation *generation) {
    MEMORY_APPEND(finder->searches, finder->search_count, finder->search_capacity, generation);
}

// By tenant. Then those that have had least come first, and among them the longest replies, which
// have shown that their masks are quick.
static int compare_searches(const void *left, const void *right) {
    const Generation *one = *(Generation *const *)left;
    const Generation *other = *(Generation *const *)right;
    if (one->tenant != other->tenant) {
        return one->tenant - other->tenant;
    }
    if (one->constraint.work != other->constraint.work) {
        return one->constraint.work < other->constraint.work ? -1 : 1;
    }
    return other->usage.output_tokens - one->usage.output_tokens;
}

// One tenant's searches take slices in turn. Returns the work that is left, which may be negative.
static int64_t take_turns(const MaskFinder *finder, Generation **searches, size_t count,
                          int64_t work) {
    for (bool is_done = false; !is_done;) {
        is_done = true;
        for (size_t i = 0; i < count && work > 0; i++) {
            if (!constraint_has_mask(searches[i])) {
                int64_t spent = constraint_search(searches[i], finder->vocabulary, SLICE_WORK);
                scheduler_charge(searches[i]->sequence, (int32_t)(spent / WORK_A_ROW));
                work -= spent;
                is_done = false;
            }
        }
    }
    return work;
}

static size_t end_of_tenant(const MaskFinder *finder, size_t first) {
    size_t end = first;
    while (end < finder->search_count &&
           finder->searches[end]->tenant == finder->searches[first]->tenant) {
        end++;
    }
    return end;
}

// Each tenant has an equal part of `shared_work`, and leaves what it does not use to the rest.
static void search(MaskFinder *finder, int64_t shared_work) {
    if (finder->search_count == 0) {
        return;
    }
    qsort(finder->searches, finder->search_count, sizeof(Generation *), compare_searches);
    int64_t tenants = 0;
    for (size_t first = 0; first < finder->search_count; first = end_of_tenant(finder, first)) {
        tenants++;
    }
    for (size_t first = 0; tenants > 0; tenants--) {
        size_t count = end_of_tenant(finder, first) - first;
        int64_t part = shared_work / tenants;
        int64_t left =
            take_turns(finder, finder->searches + first, count, part + (int64_t)count * SLICE_WORK);
        shared_work -= part - MIN(MAX(left, 0), part);
        first += count;
    }
}

// Ends a generation whose search has shown that it has no token to choose.
static bool may_go_on(const MaskFinder *finder, Generation *generation) {
    Finish finish = constraint_dead_end(generation, finder->vocabulary);
    if (finish == FINISH_FAILED) {
        tracker_refuse(finder->tracker, generation);
    } else if (finish != FINISH_NONE) {
        tracker_end(finder->tracker, generation, finish);
    }
    return generation->is_live;
}

// The mask that a sequence of the latest plan chooses under, or NULL if its choice will not count.
static const uint32_t *take_mask(const MaskFinder *finder, Sequence *sequence) {
    GenerationTracker *tracker = finder->tracker;
    Generation *generation = sequence->owner;
    if (generation == NULL || !may_go_on(finder, generation)) {
        return NULL;
    }
    if (!constraint_has_mask(generation)) {
        scheduler_retract(tracker->scheduler, sequence);
        tracker_set_awaiting(tracker, generation, true);
        generation->constraint.caution = CAUTION_MASKS;
        return NULL;
    }
    if (generation->constraint.caution > 0) {
        scheduler_hold(sequence);
    }
    return generation->constraint.mask;
}

void mask_finder_fill(MaskFinder *finder, const MaskedItem *masked, int32_t count) {
    finder->search_count = 0;
    for (int32_t i = 0; i < count; i++) {
        Generation *generation = masked[i].sequence->owner;
        if (generation != NULL && !constraint_has_mask(generation)) {
            add_search(finder, generation);
        }
    }
    search(finder, PLANNED_WORK);
    size_t words = STEP_MASK_WORDS(finder->vocabulary);
    for (int32_t i = 0; i < count; i++) {
        const uint32_t *mask = take_mask(finder, masked[i].sequence);
        uint32_t *first = finder->masks + masked[i].first_mask * words;
        if (mask != NULL) {
            memcpy(first, mask, words * sizeof *mask);
        } else {
            token_trie_allow(first, 0); // Any token will do.
        }
    }
}

// Moves `ahead`, a copy of a generation, past a draft token, and puts its next mask after the last.
// Whatever would end the generation is left to a step of its own.
static bool pass_draft(const MaskFinder *finder, Generation *ahead, int32_t token, int64_t *work) {
    MaskState *constraint = &ahead->constraint;
    if (*work <= 0 || !STEP_MASK_ALLOWS(constraint->mask, token) ||
        generation_stops_at(ahead, token) ||
        constraint_advance(ahead, token, false) != FINISH_NONE) {
        return false;
    }
    ahead->usage.output_tokens++;
    constraint->mask += STEP_MASK_WORDS(finder->vocabulary);
    int64_t spent = constraint_search(ahead, finder->vocabulary, *work);
    scheduler_charge(ahead->sequence, (int32_t)(spent / WORK_A_ROW));
    *work -= spent;
    return constraint_has_mask(ahead) &&
           constraint_dead_end(ahead, finder->vocabulary) == FINISH_NONE;
}

static int32_t pass_drafts(const MaskFinder *finder, const MaskedItem *item, const int32_t *drafts,
                           int64_t work) {
    Generation ahead = *(Generation *)item->sequence->owner;
    Matcher *matcher = ahead.constraint.matcher;
    ahead.constraint.matcher = matcher != NULL ? matcher_copy(matcher) : NULL;
    ahead.constraint.mask = finder->masks + item->first_mask * STEP_MASK_WORDS(finder->vocabulary);
    ahead.filter = ahead.filter != NULL ? token_filter_copy(ahead.filter) : NULL;
    int32_t count = 0;
    while (count < item->draft_count && pass_draft(finder, &ahead, drafts[count], &work)) {
        count++;
    }
    ahead.constraint.mask = NULL;
    constraint_free(&ahead.constraint);
    token_filter_free(ahead.filter);
    return count;
}

int32_t mask_finder_look_ahead(MaskFinder *finder, const MaskedItem *item, const int32_t *drafts,
                               int32_t item_count) {
    const Sequence *sequence = item->sequence;
    int32_t count = sequence->owner == NULL || sequence->is_held
                        ? 0
                        : pass_drafts(finder, item, drafts, SLICE_WORK + DRAFTS_WORK / item_count);
    for (int32_t i = count + 1; i <= item->draft_count; i++) { // Any token will do.
        token_trie_allow(
            finder->masks + (item->first_mask + i) * STEP_MASK_WORDS(finder->vocabulary), 0);
    }
    return count;
}

void mask_finder_serve_held(MaskFinder *finder) {
    GenerationTracker *tracker = finder->tracker;
    int32_t others = scheduler_stats(tracker->scheduler).load.running;
    finder->search_count = 0;
    Generation *generation;
    LIST_FOREACH(generation, &tracker->awaiting, in_awaiting) {
        add_search(finder, generation);
        others -= generation->sequence->state != SEQUENCE_PARKED;
    }
    search(finder, others > 0 ? HELD_WORK : HELD_ALONE_WORK);
    for (size_t i = 0; i < finder->search_count; i++) {
        generation = finder->searches[i];
        MaskState *constraint = &generation->constraint;
        if (constraint_has_mask(generation) && may_go_on(finder, generation)) {
            constraint->caution =
                constraint->work > HELD_WORK / 2 ? CAUTION_MASKS : constraint->caution - 1;
            tracker_set_awaiting(tracker, generation, false);
            scheduler_release(tracker->scheduler, generation->sequence);
        }
    }
}
