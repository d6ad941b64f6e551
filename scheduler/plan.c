// A step spends one budget of rows: first a row for each sequence that is decoding, then the rest
// on prompts, a tenant at a time. With no prompt to compute, some may go to draft tokens. An
// image that is whole may overrun the budget, though not the limit.
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "scheduler/state.h"

enum {
    // A short step has a quarter of the budget. A large GPU is fully used well before this many
    // rows, so more would only lengthen the gaps between a stream's tokens.
    SHORT_STEP_DIVISOR = 4,
    SHORT_STEP_MAX_ROWS = 1536,
    // A tenant that turns up unannounced waits behind the two steps in flight. An encoder's are
    // brief.
    SHARED_STEP_MAX_ROWS = 2560,
};

// About what those two take in a model of 8 billion parameters. A model that is quicker need not
// cut its steps any shorter for the sake of other models.
#define SHORT_STEP_SECONDS 0.03
#define SHARED_STEP_SECONDS 0.06

static void append_item(Plan *plan, const PlanItem *item) {
    int32_t place = plan->item_count++;
    if (item->end - item->start == 1) {
        plan->items[place] = plan->items[plan->single_row_count];
        place = plan->single_row_count++;
    }
    plan->items[place] = *item;
    plan->row_count += item->end - item->start;
}

// Whether the sequence may go no further than the `length` that it has now.
static bool is_complete(const Sequence *sequence) {
    int32_t share = sequence->tenant->max_extent;
    return sequence->length - sequence->prompt_count == sequence->max_tokens ||
           (sequence_extent(sequence) > share && share < sequence->context);
}

// An item of at most `rows` rows. It has fewer where they could not all be in one step.
static PlanItem make_item(Scheduler *scheduler, Sequence *sequence, int32_t rows, bool admitted) {
    PlanItem item = {
        .sequence = sequence,
        .start = sequence->planned,
        .end = sequence->planned + rows,
        .admitted = admitted || sequence->is_just_restored,
        .lag = sequence->drafts_in_flight,
    };
    if (sequence->dropped > 0 && item.start < sequence->keep) {
        item.end = MIN(item.end, sequence->keep); // An item's tokens have no gap.
    } else {
        item.dropped = sequence->dropped;
    }
    if (sequence->image_count > 0) {
        images_fit_item(scheduler, &item);
    }
    if (scheduler->limits.has_state) {
        recurrence_plan(scheduler, &item);
    }
    item.first_new = MIN(sequence->reached, item.end);
    return item;
}

void plan_end_if_complete(Scheduler *scheduler, PlanItem *item) {
    item->is_last |= is_complete(item->sequence);
    if (item->is_last && item->sequence->state == SEQUENCE_RUNNING) {
        scheduler_retire(scheduler, item->sequence);
    }
}

static void plan_item(Scheduler *scheduler, Plan *plan, PlanItem *item) {
    Sequence *sequence = item->sequence;
    if (item->end == sequence->length) {
        item->chooses = sequence->max_tokens > 0;
        sequence->length += item->chooses;
        item->is_last = is_complete(sequence);
    }
    sequence->planned = sequence_skip_dropped(sequence, item->end);
    sequence->reached = MAX(sequence->reached, item->end);
    sequence->steps_in_flight++;
    sequence->is_just_restored = false;
    append_item(plan, item);
    int32_t new_prompt_rows = MAX(MIN(item->end, sequence->prompt_count) - item->first_new, 0);
    int32_t repeated_rows = sequence->was_displaced ? 0 : item->first_new - item->start;
    fair_share_charge(sequence, new_prompt_rows + repeated_rows, item->chooses);
    if (item->is_last) {
        scheduler_retire(scheduler, sequence);
    }
}

// Of the rows that are due, those that it has blocks for. A window group's come a step at a time.
static int32_t rows_ready(const Scheduler *scheduler, const Sequence *sequence) {
    int32_t covered = groups_covered(&scheduler->groups, &sequence->tables) + sequence->dropped;
    return MIN(sequence->length, covered) - sequence->planned;
}

static void plan_decodes(Scheduler *scheduler, Plan *plan) {
    for (int32_t slot = 0; slot < scheduler->limits.slots; slot++) {
        Sequence *sequence = scheduler->slots[slot];
        if (sequence != NULL && sequence->state == SEQUENCE_RUNNING && !sequence->is_held &&
            sequence->awaited_restores == 0 &&
            !heap_contains(&sequence->tenant->prefilling, &sequence->rank) &&
            !sequence_is_full(sequence) && rows_ready(scheduler, sequence) > 0) {
            PlanItem item = make_item(scheduler, sequence, 1, false);
            plan_item(scheduler, plan, &item);
        }
    }
}

static void plan_chunk(Scheduler *scheduler, Plan *plan, Sequence *sequence, int32_t budget,
                       bool admitted) {
    int32_t rows = MIN(sequence->length - sequence->planned, budget - plan->row_count);
    int32_t most =
        MIN(rows_ready(scheduler, sequence), MAX(scheduler->limits.rows, budget) - plan->row_count);
    int32_t ready = images_round_rows(sequence, MIN(rows, most), most);
    PlanItem item = ready > 0 ? make_item(scheduler, sequence, ready, admitted) : (PlanItem){0};
    INVARIANT(!scheduler->limits.is_encoder || item.end - item.start == sequence->prompt_count);
    bool stops_short = item.end - item.start < rows;
    if (stops_short) {
        scheduler->paused[scheduler->paused_count++] = sequence; // It has one item a step.
    }
    if (stops_short || item.end == sequence->length) {
        heap_remove(&sequence->tenant->prefilling, &sequence->rank);
    }
    if (ready > 0) {
        plan_item(scheduler, plan, &item);
    }
}

static void resume_paused(Scheduler *scheduler) {
    while (scheduler->paused_count > 0) {
        Sequence *sequence = scheduler->paused[--scheduler->paused_count];
        if (sequence->state == SEQUENCE_RUNNING) {
            heap_insert(&sequence->tenant->prefilling, &sequence->rank);
        }
    }
}

// The encoder takes all the rows that are left, so nothing follows it.
static bool is_spent(const Scheduler *scheduler, const Plan *plan, int32_t budget) {
    return plan->row_count >= budget || scheduler->auxiliary.encoding.sequence != NULL ||
           (scheduler->given_rows > 0 && scheduler->given_rows == scheduler->limits.given_rows);
}

static void plan_prompts(Scheduler *scheduler, Plan *plan, int32_t budget) {
    SchedulerTenant *tenant;
    while ((tenant = fair_share_first(scheduler)) != NULL) {
        if (is_spent(scheduler, plan, budget)) {
            fair_share_keep_waiting(scheduler, tenant);
            return;
        }
        Sequence *sequence = fair_share_next_prompt(scheduler, tenant);
        bool is_waiting = sequence != NULL && sequence->state == SEQUENCE_WAITING;
        if (is_waiting && !adapters_take_slot(scheduler, sequence)) {
            fair_share_end_turn(scheduler, tenant);
            continue;
        }
        if (is_waiting && scheduler->limits.is_encoder &&
            sequence->length > budget - plan->row_count) {
            if (plan->row_count > 0) {
                fair_share_keep_waiting(scheduler, tenant);
                return;
            }
            budget = sequence->length;
        }
        int32_t image = is_waiting ? images_next(scheduler, sequence) : -1;
        if (image >= 0) {
            scheduler->auxiliary.encoding =
                (EncoderWork){sequence, image, budget - plan->row_count};
            continue;
        }
        if (sequence != NULL &&
            !images_have_room(scheduler, sequence, scheduler->limits.rows - plan->row_count)) {
            fair_share_keep_waiting(scheduler, tenant);
            return;
        }
        if (is_waiting && !claims_find_room(scheduler, sequence)) {
            fair_share_refuse(scheduler, tenant);
            continue;
        }
        if (is_waiting) {
            scheduler_admit(scheduler, sequence);
        }
        if (sequence != NULL && sequence->awaited_restores == 0) {
            plan_chunk(scheduler, plan, sequence, budget, is_waiting);
        }
        fair_share_end_turn(scheduler, tenant);
    }
}

static int32_t short_rows(const SchedulerLimits *limits) {
    return MIN(DIVIDE_UP(limits->rows, SHORT_STEP_DIVISOR), SHORT_STEP_MAX_ROWS);
}

void plan_time_step(Scheduler *scheduler, const Plan *plan, double seconds) {
    if (2 * plan->row_count >= short_rows(&scheduler->limits) &&
        plan->row_count > plan->item_count) {
        scheduler->row_seconds = seconds / plan->row_count;
    }
}

// The most rows that other models should have to wait for.
static int32_t rows_in_company(const Scheduler *scheduler) {
    if (scheduler->company == COMPANY_NONE) {
        return INT32_MAX;
    }
    bool is_short = scheduler->company == COMPANY_LIGHT;
    double seconds = is_short ? SHORT_STEP_SECONDS : SHARED_STEP_SECONDS;
    double rows = scheduler->row_seconds > 0 ? seconds / scheduler->row_seconds : 0;
    return MAX(is_short ? short_rows(&scheduler->limits) : SHARED_STEP_MAX_ROWS,
               (int32_t)MIN(rows, scheduler->limits.rows));
}

static int32_t step_rows(const Scheduler *scheduler, bool is_short, int32_t decodes) {
    const SchedulerLimits *limits = &scheduler->limits;
    int32_t rows = limits->is_shared && !limits->is_encoder ? SHARED_STEP_MAX_ROWS : limits->rows;
    if (is_short) {
        rows = short_rows(limits);
    }
    rows = MIN(rows, rows_in_company(scheduler));
    // However many sequences are decoding, prompts keep moving.
    int32_t least = decodes + DIVIDE_UP(rows, 2);
    return MIN(MAX(rows, least), limits->rows);
}

const Plan *scheduler_plan(Scheduler *scheduler, double now) {
    INVARIANT(scheduler->plans_made - scheduler->plans_committed < COUNT_OF(scheduler->plans));
    EncoderWork *encoding = &scheduler->auxiliary.encoding;
    *encoding = (EncoderWork){0};
    shift_clear(&scheduler->auxiliary);
    const Plan *last = &scheduler->plans[(scheduler->plans_made - 1) % COUNT_OF(scheduler->plans)];
    if (scheduler->plans_committed < scheduler->plans_made && last->has_drafts &&
        last->depth == 0) {
        return NULL; // Where those sequences go on from is not yet known.
    }
    Plan *plan = &scheduler->plans[scheduler->plans_made % COUNT_OF(scheduler->plans)];
    *plan = (Plan){.items = plan->items, .restores = plan->restores, .made_at = now};
    scheduler->given_rows = 0;

    // These preempt before any row is planned, so that this step does not hold a victim back.
    preemption_grow_sequences(scheduler);
    adapters_begin_step(scheduler);
    bool is_short = fair_share_begin_step(scheduler, now);
    claims_begin_step(scheduler);

    plan_decodes(scheduler, plan);
    int32_t decodes = plan->row_count;
    int32_t budget = step_rows(scheduler, is_short, decodes);
    plan_prompts(scheduler, plan, budget);
    resume_paused(scheduler);
    if (encoding->sequence != NULL && decodes > 0) {
        // Unlike a prompt, an image takes no longer in small pieces, so streams need not wait.
        int32_t rows = step_rows(scheduler, true, decodes) - decodes;
        encoding->rows = MIN(encoding->rows, rows);
    }

    if (plan->item_count == 0) {
        scheduler->stats.steps += encoding->sequence != NULL;
        return NULL;
    }
    if (scheduler->limits.weight_rows > 0 && plan->row_count == decodes &&
        encoding->sequence == NULL) {
        speculation_plan(scheduler, plan, budget);
    }
    scheduler->plans_made++;
    return plan;
}
