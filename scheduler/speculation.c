// A step that only decodes spends most of its time reading the weights, so a few more rows cost
// little. They go to guesses at the tokens after the one that a sequence is choosing.
//
// With `weight_rows` w and n decodes, a step takes w + n units of time for n tokens. One more row
// takes one unit, so it pays if its chance of giving a token is above n / (w + n).
#include <string.h>

#include "config/base/numbers.h"
#include "scheduler/state.h"

// The next step cannot be planned until the guesses are checked, and a device that would have had
// it queued stands idle. It may also be slower at a step of an unusual shape. That stall is
// measured, in decode steps, since it depends on the model and the context.
#define LEAST_STALL 0.2
#define MOST_STALL 8.0 // One hiccup must not end all guessing.
#define TIMING_RATE 0.25
#define FORGETTING_RATE 0.001 // At each decode step, so that a stall is measured again.
// The chances are rough, and the long shots among them are not worth the risk.
#define LEAST_CHANCE 0.15

// The most tokens that the sequence may hold after this step. A guess never ends a sequence, and
// takes no block that another sequence or the tenant's limit would soon ask back.
static int32_t longest_allowed(const Scheduler *scheduler, const Sequence *sequence) {
    const SchedulerTenant *tenant = sequence->tenant;
    int32_t running = scheduler->limits.slots - scheduler->free_slot_count;
    int32_t pool_spare = scheduler->waiting > 0 ? 0 : pool_available(scheduler->pool) - running;
    int32_t tenant_spare =
        tenant->policy.max_blocks - pool_account_held(tenant->account) - tenant->running;
    int32_t blocks = sequence->table.count + MAX(MIN(pool_spare, tenant_spare), 0);
    int32_t extent =
        MIN(MIN(blocks, tenant->policy.max_blocks) * sequence->block_size, sequence->context);
    return MIN(sequence->dropped + extent, sequence->prompt_count + sequence->max_tokens - 1);
}

static Guesses guess(const Scheduler *scheduler, const PlanItem *item, double least_chance,
                     int32_t rows) {
    const Sequence *sequence = item->sequence;
    if (sequence->guesser == NULL || item->is_last) {
        return (Guesses){0};
    }
    Guesses guesses = guesser_guess(sequence->guesser, sequence->tokens,
                                    item->end - sequence->known, least_chance);
    int32_t room = MIN(longest_allowed(scheduler, sequence) - sequence->length, rows);
    guesses.count = MAX(MIN(guesses.count, room), 0);
    return guesses;
}

// The tokens that all the guesses should give, beyond what their rows cost.
static double expected_gain(const Scheduler *scheduler, const Plan *plan, double least_chance,
                            double row_cost, int32_t rows) {
    double gain = 0;
    for (int32_t i = 0; i < plan->item_count; i++) {
        Guesses guesses = guess(scheduler, &plan->items[i], least_chance, rows);
        rows -= guesses.count;
        for (int32_t j = 0; j < guesses.count; j++) {
            gain += guesses.chances[j] - row_cost;
        }
    }
    return gain;
}

static void add_guesses(Scheduler *scheduler, Plan *plan, PlanItem *item, const Guesses *guesses) {
    Sequence *sequence = item->sequence;
    int32_t blocks = DIVIDE_UP(sequence_extent(sequence) + guesses->count, sequence->block_size);
    if (blocks > sequence->table.count) {
        INVARIANT(
            pool_reserve(scheduler->pool, sequence->tenant->account, &sequence->table, blocks));
    }
    memcpy(sequence->guesses, guesses->tokens, sizeof sequence->guesses);
    item->guess_count = guesses->count;
    plan->row_count += guesses->count;
    plan->has_guesses = true;

    PlanItem *last_single = &plan->items[--plan->single_row_count];
    PlanItem moved = *last_single;
    *last_single = *item;
    *item = moved;
}

void speculation_plan(Scheduler *scheduler, Plan *plan, int32_t budget) {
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
        Guesses guesses = guess(scheduler, item, least_chance, budget - plan->row_count);
        if (guesses.count > 0) {
            add_guesses(scheduler, plan, item, &guesses);
        }
    }
}

void speculation_commit(Scheduler *scheduler, const PlanItem *item, int32_t accepted) {
    INVARIANT(accepted <= item->guess_count);
    Sequence *sequence = item->sequence;
    GuessStats *stats = &scheduler->stats.guesses;
    stats->drafts++;
    stats->guessed_tokens += item->guess_count;
    for (int32_t i = 0; i < accepted; i++) {
        sequence_append(sequence, sequence->guesses[i]);
        stats->accepted_at[i]++;
    }
    sequence->length += accepted;
    sequence->planned += accepted;
    sequence->reached = MAX(sequence->reached, sequence->planned);
    fair_share_charge(sequence, 0, accepted);
}

void speculation_time_step(Scheduler *scheduler, const Plan *plan, double seconds) {
    double units = scheduler->limits.weight_rows + plan->row_count;
    if (plan->has_guesses && scheduler->unit_seconds > 0) {
        double decode_units = scheduler->limits.weight_rows + plan->item_count;
        double stall = (seconds / scheduler->unit_seconds - units) / decode_units;
        scheduler->stall += TIMING_RATE * (MIN(stall, MOST_STALL) - scheduler->stall);
    } else if (plan->row_count == plan->item_count) {
        double rate = scheduler->unit_seconds > 0 ? TIMING_RATE : 1;
        scheduler->unit_seconds += rate * (seconds / units - scheduler->unit_seconds);
        scheduler->stall -= FORGETTING_RATE * scheduler->stall;
    }
}
