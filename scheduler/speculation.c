// A step that only decodes spends most of its time reading the weights, so a few more rows cost
// little. They go to drafts of the tokens after the one that a sequence is choosing.
//
// With `weight_rows` w and n decodes, a step takes w + n units of time for n tokens. One more row
// takes one unit, so it pays if its chance of giving a token is above n / (w + n).
//
// The n-gram proposer needs the tokens before its own, so no step is planned while it has a draft
// in flight. A drafter on the device needs nothing of the host, and the next step's items then lag.
#include <string.h>

#include "config/base/numbers.h"
#include "scheduler/state.h"

// The next step cannot be planned until the draft tokens are verified, and a device that would have
// had it queued stands idle. It may also be slower at a step of an unusual shape. That stall is
// measured, in decode steps, since it depends on the model and the context.
#define LEAST_STALL 0.2
#define MOST_STALL 8.0 // One hiccup must not end all speculation.
#define TIMING_RATE 0.25
#define FORGETTING_RATE 0.001 // At each decode step, so that a stall is measured again.
// The chances are rough, and the long shots among them are not worth the risk.
#define LEAST_CHANCE 0.15

// The most tokens that the sequence may hold after this step. A draft token never ends a sequence,
// and takes no block that another sequence or the tenant's limit would soon ask back.
static int32_t longest_allowed(const Scheduler *scheduler, const Sequence *sequence) {
    const SchedulerTenant *tenant = sequence->tenant;
    int32_t running = scheduler->limits.slots - scheduler->free_slot_count;
    const CacheGroups *groups = &scheduler->groups;
    int32_t pool_spare =
        scheduler->waiting > 0 ? 0 : pool_available(scheduler->pool) / groups->count - running;
    int32_t tenant_spare =
        (tenant->max_held - pool_account_held(tenant->account)) / groups->count - tenant->running;
    int32_t covered = groups_covered(groups, &sequence->tables) +
                      MAX(MIN(pool_spare, tenant_spare), 0) * sequence->block_size;
    int32_t extent = groups_reach(groups, &sequence->tables,
                                  MIN(covered, MIN(tenant->max_extent, sequence->context)));
    return MIN(sequence->dropped + extent, sequence->prompt_count + sequence->max_tokens - 1);
}

// The most draft tokens that the item may have.
static int32_t room_in(const Scheduler *scheduler, const PlanItem *item) {
    const Sequence *sequence = item->sequence;
    if (!sequence->may_speculate || item->is_last || item->save_slot > 0) {
        return 0;
    }
    return longest_allowed(scheduler, sequence) - sequence->length - item->lag;
}

static int32_t bounded(int32_t count, int32_t bound) {
    return bound > 0 ? MIN(count, bound) : count;
}

static Draft propose(const Scheduler *scheduler, const PlanItem *item, double least_chance,
                     int32_t rows) {
    const Sequence *sequence = item->sequence;
    int32_t room = bounded(MIN(room_in(scheduler, item), rows), scheduler->limits.drafts.depth);
    if (room <= 0) {
        return (Draft){0};
    }
    Draft draft = ngram_proposer_propose(sequence->proposer, sequence->tokens,
                                         item->end - sequence->known, least_chance);
    draft.count = MIN(draft.count, room);
    return draft;
}

// The tokens that all the draft tokens should give, beyond what their rows cost.
static double expected_gain(const Scheduler *scheduler, const Plan *plan, double least_chance,
                            double row_cost, int32_t rows) {
    double gain = 0;
    for (int32_t i = 0; i < plan->item_count; i++) {
        Draft draft = propose(scheduler, &plan->items[i], least_chance, rows);
        rows -= draft.count;
        for (int32_t j = 0; j < draft.count; j++) {
            gain += draft.chances[j] - row_cost;
        }
    }
    return gain;
}

static void add_draft(Scheduler *scheduler, Plan *plan, PlanItem *item, int32_t count) {
    Sequence *sequence = item->sequence;
    INVARIANT(groups_reserve(&scheduler->groups, scheduler->pool, sequence->tenant->account,
                             &sequence->tables, sequence_extent(sequence) + item->lag + count));
    sequence->drafts_in_flight += count;
    item->draft_count = count;
    plan->row_count += count;
    plan->has_drafts = true;

    PlanItem *last_single = &plan->items[--plan->single_row_count];
    PlanItem moved = *last_single;
    *last_single = *item;
    *item = moved;
}

static void plan_ngrams(Scheduler *scheduler, Plan *plan, int32_t budget) {
    const SchedulerLimits *limits = &scheduler->limits;
    int32_t decodes = plan->item_count;
    double row_cost = (double)decodes / (limits->weight_rows + decodes);
    double least_chance = MAX(row_cost, LEAST_CHANCE);
    double gain = expected_gain(scheduler, plan, least_chance, row_cost, budget - decodes);
    double stall = limits->is_pipelined ? MAX(scheduler->stall, LEAST_STALL) : 0;
    if (gain <= stall * decodes) {
        return;
    }
    for (int32_t i = decodes - 1; i >= 0; i--) {
        PlanItem *item = &plan->items[i];
        Draft draft = propose(scheduler, item, least_chance, budget - plan->row_count);
        if (draft.count > 0) {
            memcpy(item->sequence->draft_tokens, draft.tokens, sizeof draft.tokens);
            add_draft(scheduler, plan, item, draft.count);
        }
    }
}

// A drafter's passes take all their sequences together, so each has the same depth, or none.
static void plan_drafter(Scheduler *scheduler, Plan *plan, int32_t budget) {
    int32_t decodes = plan->item_count;
    int32_t drafted = 0;
    int32_t most = 0;
    for (int32_t i = 0; i < decodes; i++) {
        int32_t room = room_in(scheduler, &plan->items[i]);
        drafted += room > 0;
        most = MAX(most, room);
    }
    most = drafted > 0 ? MIN(most, (budget - decodes) / drafted) : 0;
    int32_t fixed = scheduler->limits.drafts.depth;
    int32_t depth = fixed > 0 ? MIN(fixed, most)
                              : draft_depth_choose(&scheduler->draft_depth, decodes, drafted, most);
    for (int32_t i = decodes - 1; i >= 0 && depth > 0; i--) {
        if (room_in(scheduler, &plan->items[i]) >= depth) {
            add_draft(scheduler, plan, &plan->items[i], depth);
            plan->depth = depth;
        }
    }
}

void speculation_plan(Scheduler *scheduler, Plan *plan, int32_t budget) {
    const DraftLimits *limits = &scheduler->limits.drafts;
    budget =
        plan->row_count + bounded(bounded(budget, limits->rows) - plan->row_count, limits->tokens);
    (limits->drafter_cost > 0 ? plan_drafter : plan_ngrams)(scheduler, plan, budget);
}

void speculation_commit(Scheduler *scheduler, const PlanItem *item, const ItemOutcome *outcome) {
    int32_t accepted = outcome->accepted;
    INVARIANT(accepted <= item->draft_count);
    Sequence *sequence = item->sequence;
    SchedulerStats *stats = &scheduler->stats;
    stats->drafts++;
    stats->draft_tokens += item->draft_count;
    for (int32_t i = 0; i < accepted; i++) {
        sequence_append(sequence, outcome->drafts[i]);
        stats->accepted_at[i]++;
    }
    sequence->length += accepted;
    sequence->planned += accepted;
    sequence->reached = MAX(sequence->reached, sequence->planned);
    sequence->drafts_in_flight -= item->draft_count;
    fair_share_charge(sequence, 0, accepted);
    draft_depth_observe(&scheduler->draft_depth, item->draft_count, accepted);
}

void speculation_catch_up(Scheduler *scheduler) {
    if (scheduler->plans_committed == scheduler->plans_made) {
        return;
    }
    Plan *plan = &scheduler->plans[scheduler->plans_committed % COUNT_OF(scheduler->plans)];
    for (PlanItem *item = plan->items; item < plan->items + plan->item_count; item++) {
        if (item->lag > 0) {
            item->end = item->sequence->known;
            item->start = item->first_new = item->end - 1;
            item->lag = 0;
            plan_end_if_complete(scheduler, item);
        }
    }
}

void speculation_time_step(Scheduler *scheduler, const Plan *plan, double seconds) {
    if (plan->has_drafts || plan->row_count == plan->item_count) {
        draft_depth_time(&scheduler->draft_depth, plan->item_count, plan->depth, seconds);
    }
    double units = scheduler->limits.weight_rows + plan->row_count;
    if (plan->has_drafts && scheduler->unit_seconds > 0) {
        double decode_units = scheduler->limits.weight_rows + plan->item_count;
        double stall = (seconds / scheduler->unit_seconds - units) / decode_units;
        scheduler->stall += TIMING_RATE * (MIN(stall, MOST_STALL) - scheduler->stall);
    } else if (plan->row_count == plan->item_count) {
        double rate = scheduler->unit_seconds > 0 ? TIMING_RATE : 1;
        scheduler->unit_seconds += rate * (seconds / units - scheduler->unit_seconds);
        scheduler->stall -= FORGETTING_RATE * scheduler->stall;
    }
}
