#include "server/job.h"

#include <inttypes.h>
#include <stdlib.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "server/limits.h"
#include "server/openai/reply.h"
#include "server/respond.h"

// One prompt of a job. It is the owner that its generation's events name.
typedef struct {
    Job *job;
    Generation *generation; // NULL after its final event.
    Progress progress;
    Finish finish; // A stop string sets this before the engine has finished.
} Strand;

struct Job {
    Service *service;
    Caller caller;
    HttpExchange *exchange; // NULL once the client has left, or has been sent an error.
    LIST_ENTRY(Job) link;
    Request request;
    Reply *reply;
    Bytes output;    // Of a stream: kept only to reuse its memory.
    Strand *strands; // [strand_count]
    size_t strand_count;
    size_t running_count;
    double last_served;
    Usage usage; // Of the strands that have ended.
};

Status job_create(Service *service, const Caller *caller, const json_t *body, bool chat,
                  Job **created, ApiError *error) {
    Job *job = *created = memory_allocate(1, sizeof *job);
    job->service = service;
    job->caller = *caller;
    TRY(request_read(service->model.info, body, chat, &job->request, error));
    job->reply = reply_create(&service->model, &job->request);
    job->strand_count = job->request.prompt_count;
    job->strands = memory_allocate(job->strand_count, sizeof *job->strands);
    for (size_t i = 0; i < job->strand_count; i++) {
        Strand *strand = &job->strands[i];
        GenerationRequest request = request_generation(&job->request, i);
        request.owner = strand;
        request.tenant = caller->share;
        *strand = (Strand){.job = job, .progress.prompt_tokens = request.prompt_count};
        Status status =
            generation_create(service->engine, &request, &strand->generation, &error->cause);
        TRY(api_error_blame(error, request_prompt_field(&job->request), status));
    }
    return STATUS_OK;
}

void job_free(Job *job) {
    if (job == NULL) {
        return;
    }
    for (size_t i = 0; i < job->strand_count; i++) {
        if (job->strands[i].generation != NULL) {
            generation_free(job->strands[i].generation);
        }
    }
    free(job->strands);
    bytes_free(&job->output);
    reply_free(job->reply);
    request_free(&job->request);
    free(job);
}

// Ending early.

static void on_lost(void *context) {
    Job *job = context;
    job->exchange = NULL;
    for (size_t i = 0; i < job->strand_count; i++) {
        if (job->strands[i].generation != NULL) {
            engine_cancel(job->service->engine, job->strands[i].generation);
        }
    }
}

static void send_output(Job *job) {
    if (job->output.length > 0) {
        http_stream_write(job->exchange, bytes_slice(&job->output));
        bytes_consume(&job->output, job->output.length);
    }
}

static void fail(Job *job, const ApiError *error) {
    if (job->exchange == NULL) {
        return;
    }
    if (job->request.stream) {
        reply_end_with_error(error, &job->output);
        send_output(job);
        http_stream_end(job->exchange);
    } else {
        respond_with_error(job->exchange, error);
    }
    on_lost(job);
}

static Status describe_stop(const Service *service, ApiError *error) {
    const char *failure = engine_failure(service->engine);
    if (failure != NULL) {
        return api_error_set(error, 500, "device_failed", "the device failed: %s", failure);
    }
    return api_error_set(error, 503, "shutting_down", "the server is shutting down");
}

void jobs_abort(Service *service) {
    ApiError error;
    describe_stop(service, &error);
    Job *job;
    LIST_FOREACH(job, &service->jobs, link) {
        fail(job, &error);
    }
}

void jobs_expire(Service *service) {
    ApiError error;
    api_error_set(&error, 503, "queue_timeout", "the request waited %d seconds for its turn",
                  LIMIT_QUEUE_SECONDS);
    double now = clock_seconds();
    Job *job;
    LIST_FOREACH(job, &service->jobs, link) {
        if (now - job->last_served > LIMIT_QUEUE_SECONDS) {
            fail(job, &error);
        }
    }
}

// Starting.

// The last word on whether a job runs. Its prompts and limits are known by now.
static Status admit(const Job *job, ApiError *error) {
    Service *service = job->service;
    if (service->phase == PHASE_STOPPING) {
        return describe_stop(service, error);
    }
    int32_t queued = service->generation_count - service->model.info->max_num_seqs;
    if (queued >= service->settings->max_queued_requests) {
        metrics_count_queue_refusal(service->metrics);
        return api_error_set(error, 429, "queue_full",
                             "the queue is full: max_queued_requests is %d",
                             service->settings->max_queued_requests);
    }
    return STATUS_OK;
}

Status job_start(Job *job, HttpExchange *exchange, double arrived, ApiError *error) {
    TRY(admit(job, error));
    Service *service = job->service;
    LIST_INSERT_HEAD(&service->jobs, job, link);
    job->exchange = exchange;
    http_set_owner(exchange, (HttpOwner){.context = job, .on_lost = on_lost});
    if (job->request.stream) {
        http_stream_begin(exchange, "text/event-stream");
    }
    job->last_served = clock_seconds();
    job->running_count = job->strand_count;
    service->generation_count += (int32_t)job->strand_count;
    for (size_t i = 0; i < job->strand_count; i++) {
        job->strands[i].progress.arrived = arrived;
        job->strands[i].progress.submitted = job->last_served;
        engine_submit(service->engine, job->strands[i].generation);
    }
    return STATUS_OK;
}

// Running.

// Every admitted job ends here, once, with its usage final and its reply's last piece unsent.
static void end_job(Job *job) {
    log_debug(&job->service->settings->log,
              "%s %s: %" PRId64 " prompt tokens, %" PRId64 " cached, %" PRId64 " output",
              reply_id(job->reply), job->exchange != NULL ? "finished" : "was cut short",
              job->usage.prompt_tokens, job->usage.cached_tokens, job->usage.completion_tokens);
    if (job->exchange != NULL) {
        reply_end(job->reply, job->usage, &job->output);
        if (job->request.stream) {
            send_output(job);
            http_stream_end(job->exchange);
        } else {
            respond_with_json(job->exchange, job->output);
            job->output = (Bytes){0};
        }
    }
    LIST_REMOVE(job, link);
    job_free(job);
}

static void end_strand(Strand *strand, double now) {
    Job *job = strand->job;
    GenerationUsage usage = generation_usage(strand->generation);
    generation_free(strand->generation);
    strand->generation = NULL;
    job->usage.prompt_tokens += usage.prompt_tokens;
    job->usage.cached_tokens += usage.cached_tokens;
    job->usage.completion_tokens += strand->progress.output_tokens;
    metrics_count_end(job->service->metrics, &strand->progress, strand->finish, usage, now);
    job->service->generation_count--;
    if (--job->running_count == 0) {
        end_job(job);
    }
}

static void add_to_reply(Strand *strand, const EngineEvent *event) {
    Job *job = strand->job;
    ApiError error;
    if (event->finish == FINISH_FAILED) {
        describe_stop(job->service, &error);
        fail(job, &error);
        return;
    }
    strand->finish = reply_add(job->reply, (size_t)(strand - job->strands), event, &job->output);
    send_output(job);
    if (strand->finish != event->finish) {
        engine_cancel(job->service->engine, strand->generation);
    }
    if (reply_size(job->reply) > LIMIT_REPLY_BYTES) {
        api_error_set(&error, 400, "reply_too_large",
                      "the reply is over %d bytes; ask for fewer prompts or logprobs",
                      LIMIT_REPLY_BYTES);
        fail(job, &error);
    }
}

static void take_event(const EngineEvent *event, double now) {
    Strand *strand = event->owner;
    Job *job = strand->job;
    job->last_served = now;
    // Tokens that were already on their way when a stop string matched are not part of the reply.
    if (strand->finish == FINISH_NONE) {
        if (event->kind == EVENT_TOKEN) {
            metrics_count_token(job->service->metrics, &strand->progress, now);
        }
        strand->finish = event->finish;
        if (job->exchange != NULL) {
            add_to_reply(strand, event);
        }
    }
    if (event->finish != FINISH_NONE) {
        end_strand(strand, now);
    }
}

void jobs_advance(Service *service) {
    const EngineEvent *events;
    size_t count = engine_take_events(service->engine, &events);
    double now = clock_seconds();
    for (size_t i = 0; i < count; i++) {
        take_event(&events[i], now);
    }
}
