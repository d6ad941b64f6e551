#include "engine/core/tracker.h"

#include "config/base/clock.h"
#include "config/base/numbers.h"
#include "engine/core/batch.h"
#include "engine/core/constraint.h"
#include "engine/core/pooled.h"

void tracker_add(GenerationTracker *tracker, Generation *generation) {
    generation->is_live = true;
    generation->constraint.matcher =
        generation->grammar != NULL ? matcher_create(generation->grammar) : NULL;
    LIST_INSERT_HEAD(&tracker->live, generation, in_live);
    // It takes its place in line at once. From the back, it would find the prompt long evicted.
    generation->awaits_leader = generation->leader != NULL && generation->leader->is_live;
    if (generation->awaits_leader) {
        LIST_INSERT_HEAD(&generation->leader->followers, generation, in_followers);
        scheduler_hold(generation->sequence);
    }
    scheduler_add(tracker->scheduler, generation->sequence, generation->tenant);
    prompt_images_report(&generation->images, generation->sequence);
}

void tracker_end_wait(Generation *generation, double now) {
    if (!generation->has_waited) {
        generation->has_waited = true;
        generation->usage.queue_seconds = now - generation->submitted_at;
    }
}

void tracker_set_awaiting(GenerationTracker *tracker, Generation *generation, bool awaits) {
    if (awaits && !generation->awaits_mask) {
        LIST_INSERT_HEAD(&tracker->awaiting, generation, in_awaiting);
    } else if (!awaits && generation->awaits_mask) {
        LIST_REMOVE(generation, in_awaiting);
    }
    generation->awaits_mask = awaits;
}

static void stop_following(GenerationTracker *tracker, Generation *generation) {
    if (generation->awaits_leader) {
        generation->awaits_leader = false;
        LIST_REMOVE(generation, in_followers);
        scheduler_release(tracker->scheduler, generation->sequence);
    }
}

// Closes the generation's books, and lets go of its sequence.
static void settle(GenerationTracker *tracker, Generation *generation) {
    Sequence *sequence = generation->sequence;
    generation->usage.prompt_tokens = MIN(sequence->reached, sequence->prompt_count);
    generation->usage.cached_tokens = sequence->cached;
    tracker_end_wait(generation, clock_seconds());
    stop_following(tracker, generation);
    generation->sequence = NULL;
    generation->is_live = false;
    constraint_free(&generation->constraint);
    tracker_set_awaiting(tracker, generation, false);
    LIST_REMOVE(generation, in_live);
    scheduler_cancel(tracker->scheduler, sequence);
}

static int32_t count_repeated(const Sequence *sequence) {
    int32_t shared = (sequence->prompt_count - 1) / sequence->block_size * sequence->block_size;
    return MIN(sequence->reached, shared) - sequence->cached;
}

static void emit(GenerationTracker *tracker, Generation *generation, EventKind kind, Finish finish,
                 const StepResult *result) {
    EngineEvent event = {.owner = generation->owner, .kind = kind, .finish = finish};
    if (generation->leader != NULL && !generation->has_reported) {
        event.repeated_tokens = count_repeated(generation->sequence);
    }
    generation->has_reported = true;
    if (result != NULL) {
        event.token = result->chosen;
        event.rank = result->rank;
        event.top = result->top;
        event.top_count = MAX(generation->top_logprobs, 0);
    }
    event_list_append(&tracker->events, &event);
    while (kind != EVENT_PROMPT_SCORE && !LIST_EMPTY(&generation->followers)) {
        stop_following(tracker, LIST_FIRST(&generation->followers));
    }
    if (finish != FINISH_NONE) {
        settle(tracker, generation);
    }
}

void tracker_end(GenerationTracker *tracker, Generation *generation, Finish finish) {
    emit(tracker, generation, EVENT_END, finish, NULL);
}

void tracker_refuse(GenerationTracker *tracker, Generation *generation) {
    emit(tracker, generation, EVENT_TOO_COSTLY, FINISH_FAILED, NULL);
}

void tracker_fail_all(GenerationTracker *tracker, EventKind kind) {
    while (!LIST_EMPTY(&tracker->live)) {
        emit(tracker, LIST_FIRST(&tracker->live), kind, FINISH_FAILED, NULL);
    }
}

// `finish` is how the generation ends here if the token gives it no other cause.
static void report_choice(GenerationTracker *tracker, Generation *generation,
                          const StepResult *result, Finish finish) {
    if (result->is_nan) {
        emit(tracker, generation, EVENT_NAN, FINISH_FAILED, NULL);
        return;
    }
    int32_t token = result->chosen.token;
    generation->usage.output_tokens++;
    if (generation_stops_at(generation, token)) {
        emit(tracker, generation, EVENT_TOKEN, FINISH_STOP, result);
        return;
    }
    tracker_set_awaiting(tracker, generation, generation->sequence->is_held);
    Finish ending = constraint_applies(generation)
                        ? constraint_advance(generation, token, finish != FINISH_NONE)
                        : FINISH_NONE;
    emit(tracker, generation, EVENT_TOKEN, ending == FINISH_NONE ? finish : FINISH_NONE, result);
    if (ending != FINISH_NONE) {
        tracker_end(tracker, generation, ending);
    }
}

// Reports the choices that follow accepted draft tokens. Each was drawn just as it would have been
// in a step of its own, so speculation changes no token.
static void report_accepted(GenerationTracker *tracker, const PlanItem *item,
                            const StepResult *choices, ItemOutcome *outcome) {
    for (outcome->accepted = 0; outcome->accepted < item->draft_count && choices->is_accepted;
         choices++) {
        outcome->drafts[outcome->accepted++] = choices->chosen.token;
        if (item->sequence->owner != NULL) {
            report_choice(tracker, item->sequence->owner, choices + 1, FINISH_NONE);
        }
    }
    outcome->token = choices->chosen.token;
}

// `results` are the item's own: its prompt scores, then its choices.
static void report_item(GenerationTracker *tracker, const PlanItem *item, int32_t index,
                        const StepResult *results) {
    Generation *generation = item->sequence->owner;
    if (generation == NULL) {
        return; // It ended while this step was in flight.
    }
    for (int32_t i = batch_score_count(item); i > 0; i--) {
        if (results->is_nan) {
            emit(tracker, generation, EVENT_NAN, FINISH_FAILED, NULL);
            return;
        }
        emit(tracker, generation, EVENT_PROMPT_SCORE, FINISH_NONE, results++);
    }
    if (item->is_retracted) {
        return;
    }
    Finish finish = item->is_last ? FINISH_LENGTH : FINISH_NONE;
    if (item->chooses) {
        report_choice(tracker, generation, results, finish);
    } else if (item->is_last && pooled_applies(generation) && !pooled_finish(generation, index)) {
        emit(tracker, generation, EVENT_NAN, FINISH_FAILED, NULL);
    } else if (item->is_last) {
        tracker_end(tracker, generation, finish);
    }
}

void tracker_report(GenerationTracker *tracker, const Plan *plan, const StepResult *results,
                    ItemOutcome *outcomes) {
    for (int32_t i = 0; i < plan->item_count; i++) {
        const PlanItem *item = &plan->items[i];
        report_item(tracker, item, i, results);
        results += batch_score_count(item);
        if (item->chooses) {
            report_accepted(tracker, item, results, &outcomes[i]);
            results += 1 + item->draft_count;
        }
    }
}
