// What a timer, a reload or a shutdown does to all jobs.
#include "config/base/clock.h"
#include "server/pipeline/job.h"

Status jobs_describe_stop(const Service *service, ApiError *error) {
    const char *failure = engine_failure(service->engine);
    if (failure != NULL) {
        return api_error_set(error, 500, "device_failed", "the device failed: %s", failure);
    }
    if (service->is_stuck) {
        return api_error_set(error, 503, "engine_stuck", "a step has taken over %g seconds",
                             service->settings->step_timeout);
    }
    return api_error_set(error, 503, "shutting_down", "the server is shutting down");
}

void jobs_abort(Service *service) {
    ApiError error;
    jobs_describe_stop(service, &error);
    Job *job;
    LIST_FOREACH(job, &service->jobs, link) {
        job_fail(job, OUTCOME_FAILED, &error);
    }
}

void jobs_expire(Service *service) {
    ApiError error;
    double most = service->settings->limits.queue_seconds;
    api_error_set(&error, 503, "queue_timeout", "the request waited %g seconds for its turn", most);
    double now = clock_seconds();
    Job *job;
    LIST_FOREACH(job, &service->jobs, link) {
        if (now - job->last_served > most) {
            job_fail_in_doubt(job, &error);
        }
    }
}

void jobs_follow_tenants(Service *service) {
    Job *job;
    LIST_FOREACH(job, &service->jobs, link) {
        ApiError error;
        if (caller_confirm(service, &job->caller, &error) != STATUS_OK) {
            job_fail(job, OUTCOME_REVOKED, &error);
        }
    }
}

void jobs_keep_alive(Service *service) {
    double interval = service->settings->sse_keep_alive_interval;
    double now = clock_seconds();
    Job *job;
    LIST_FOREACH(job, &service->jobs, link) {
        if (interval > 0 && job->exchange != NULL && job->request.stream &&
            now - job->last_sent >= interval) {
            http_stream_write(job->exchange, slice_of(": keep-alive\n\n"));
            job->last_sent = now;
        }
    }
}

int64_t jobs_count_tokens(const Service *service) {
    int64_t tokens = 0;
    const Job *job;
    LIST_FOREACH(job, &service->jobs, link) {
        for (const Subrequest *one = job->subrequests;
             one < job->subrequests + job->request.choice_count; one++) {
            if (one->generation != NULL) {
                tokens += one->progress.prompt_tokens + one->progress.output_tokens;
            }
        }
    }
    return tokens;
}
