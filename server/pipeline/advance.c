// Passes each of the engine's events to the meter, to its client and, if it is final, to be
// settled.
#include "engine/text/grammar/limits.h"
#include "server/pipeline/job.h"

static void fail_subrequest(Subrequest *subrequest, const EngineEvent *event) {
    Job *job = subrequest->job;
    ApiError error;
    if (event->kind == EVENT_TOO_COSTLY) {
        api_error_set(&error, 400, "grammar_too_costly",
                      "the schema or grammar is too ambiguous to follow: it takes over %d steps of "
                      "work for one state, or %d for one token's mask",
                      GRAMMAR_MAX_STATE_WORK, GRAMMAR_MAX_MASK_WORK);
        error.param = job->request.rule_field;
        // The metrics count only the server's failures as such.
        subrequest->finish = FINISH_CANCELLED;
        job_fail(job, OUTCOME_CANCELLED, &error);
    } else if (event->kind == EVENT_NAN) {
        api_error_set(&error, 500, "nan_logits",
                      "the model's logits are NaN: its weights are damaged, or a value overflowed "
                      "--dtype or --kv-cache-dtype");
        job_fail_in_doubt(job, &error);
    } else if (event->kind == EVENT_NO_MEMORY) {
        api_error_set(
            &error, 503, "out_of_memory",
            "no room could be made for the model on the device; the server's log says why");
        job_fail(job, OUTCOME_FAILED, &error);
    } else {
        jobs_describe_stop(job->service, &error);
        job_fail(job, OUTCOME_FAILED, &error);
    }
}

// Of a subrequest that has not finished. A token past a limit is neither sent nor billed.
static void advance_subrequest(Subrequest *subrequest, const EngineEvent *event, Moment now) {
    Service *service = subrequest->job->service;
    if (event->kind == EVENT_TOKEN) {
        if (!subrequest_charge_token(subrequest, now)) {
            return;
        }
        metrics_count_token(subrequest->job->metrics, &subrequest->progress, now.clock);
    }
    subrequest->finish = event->finish;
    if (event->finish == FINISH_FAILED) {
        fail_subrequest(subrequest, event);
        return;
    }
    subrequest_deliver(subrequest, event);
    if (subrequest->finish != event->finish) {
        engine_cancel(service->engine, subrequest->generation);
    }
}

static void take_event(const EngineEvent *event, Moment now) {
    Subrequest *subrequest = event->owner;
    Job *job = subrequest->job;
    job->last_served = now.clock;
    if (event->repeated_tokens > 0) {
        subrequest_charge_repeat(subrequest, event->repeated_tokens, now);
    }
    // Tokens that were on their way when a stop string or a limit ended it are no part of the
    // reply.
    if (subrequest->finish == FINISH_NONE) {
        advance_subrequest(subrequest, event, now);
    }
    if (event->finish != FINISH_NONE) {
        subrequest_settle(subrequest, now.clock);
    }
}

void jobs_advance(Service *service) {
    const EngineEvent *events;
    size_t count = engine_take_events(service->engine, &events);
    Moment now = quota_now();
    for (size_t i = 0; i < count; i++) {
        take_event(&events[i], now);
    }
    jobs_take_receipts(service);
}
