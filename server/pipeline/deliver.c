// Sends a job's client its reply, or an error in place of the rest.
#include "server/base/limits.h"
#include "server/pipeline/job.h"
#include "server/pipeline/respond.h"

static void send_output(Job *job) {
    if (job->reply.output.length > 0) {
        http_stream_write(job->exchange, bytes_slice(&job->reply.output));
        bytes_clear(&job->reply.output);
        job->last_sent = job->last_served;
        job->has_streamed = true;
    }
}

void subrequest_deliver(Subrequest *subrequest, const EngineEvent *event) {
    Job *job = subrequest->job;
    if (job->exchange == NULL) {
        return;
    }
    if (job->protocol->pools_with != 0) {
        OutputEvent pooled = {OUTPUT_VECTOR, .choice = (size_t)(subrequest - job->subrequests)};
        pooled.vector = generation_pooled(subrequest->generation, &pooled.width);
        job->protocol->render(job->reply.renderer, &pooled);
        return;
    }
    ApiError error;
    subrequest->finish = choice_add(&job->reply.choices[subrequest - job->subrequests], event);
    job->finished_count += subrequest->finish != FINISH_NONE;
    size_t gathered = job->protocol->size(job->reply.renderer);
    if (respond_reserve(job->exchange, gathered + job->reply.output.length, &error) != STATUS_OK) {
        job_fail(job, OUTCOME_CANCELLED, &error);
        return;
    }
    // No client may hold a whole reply that the ledger lacks.
    if (job->finished_count < job->request.choice_count) {
        send_output(job);
    }
    if (gathered > LIMIT_REPLY_BYTES) {
        api_error_set(&error, 400, "reply_too_large",
                      "the reply is over %d bytes; ask for fewer prompts or logprobs",
                      LIMIT_REPLY_BYTES);
        job_fail(job, OUTCOME_CANCELLED, &error);
    }
}

static void send_last(Job *job, const OutputEvent *event) {
    if (job->protocol->pools_with == 0) {
        job->protocol->render(job->reply.renderer, event);
    }
    if (job->request.stream) {
        send_output(job);
        http_stream_end(job->exchange);
    } else {
        http_respond(job->exchange, 200, RESPOND_JSON, job->reply.output);
        job->reply.output = (Bytes){0};
    }
}

void job_send_end(Job *job) {
    if (job->exchange != NULL) {
        send_last(job, &(OutputEvent){OUTPUT_USAGE, .usage = job->usage});
    }
}

void job_send_error(Job *job, const ApiError *error) {
    if (job->exchange != NULL && job->request.stream) {
        job->entry->error = error->code;
        bytes_clear(&job->reply.output);
        send_last(job, &(OutputEvent){OUTPUT_ERROR, .error = error});
    } else if (job->exchange != NULL) {
        respond_with_error(job->exchange, error);
    }
    job->exchange = NULL;
}

static void abandon(Job *job, Outcome outcome) {
    job->exchange = NULL;
    job->outcome = outcome;
    // From the last, so that no choice starts because the one that it waits for has ended.
    for (size_t i = job->request.choice_count; i-- > 0;) {
        if (job->subrequests[i].generation != NULL) {
            engine_cancel(job->service->engine, job->subrequests[i].generation);
        }
    }
}

void job_on_lost(void *context) {
    Job *job = context;
    abandon(job, job->running_count > 0 ? OUTCOME_CANCELLED : job->outcome);
}

void job_fail(Job *job, Outcome outcome, const ApiError *error) {
    if (job->exchange != NULL && job->running_count > 0) {
        job_send_error(job, error);
        abandon(job, outcome);
    }
}

void job_fail_in_doubt(Job *job, const ApiError *error) {
    job_fail(job, job->has_streamed ? OUTCOME_CANCELLED : OUTCOME_FAILED, error);
}
