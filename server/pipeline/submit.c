// Admits a job, and hands it to the engine.
#include <stdlib.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "server/pipeline/admission.h"
#include "server/pipeline/job.h"
#include "server/pipeline/respond.h"

// The subrequests go together, so that they can share a step.
static void submit(Job *job, double arrived) {
    Generation **generations = memory_allocate(job->request.choice_count, sizeof(Generation *));
    for (size_t i = 0; i < job->request.choice_count; i++) {
        Subrequest *subrequest = &job->subrequests[i];
        subrequest->progress.tenant = &job->caller.tenant->counts;
        subrequest->progress.arrived = arrived;
        subrequest->progress.submitted = job->last_served;
        generations[i] = subrequest->generation;
    }
    engine_submit(job->service->engine, generations, job->request.choice_count);
    free(generations);
}

Status job_start(Job *job, Deployment *deployment, HttpExchange *exchange, double arrived,
                 ApiError *error) {
    Service *service = job->service;
    Tenant *tenant = job->caller.tenant;
    int32_t count = (int32_t)job->request.choice_count;
    if (service->phase == PHASE_STOPPING || service->is_stuck) {
        return jobs_describe_stop(service, error);
    }
    int64_t image_bytes = images_bytes(&job->request.images);
    TRY(admission_check_images(service, tenant, image_bytes, error));
    TRY(respond_reserve(exchange, job->protocol->size(job->reply.renderer), error));
    job->price = tenancy_price(&service->tenancy, job->model->base_name, job->model->adapter_name);
    job->charge.cost = account_most_cost(job->price, job->charge.tokens, job->charge.promised);
    TRY(admission_request(service, &job->caller, deployment, count, job->charge, exchange, error));
    LIST_INSERT_HEAD(&service->jobs, job, link);
    job->deployment = deployment_hold(deployment);
    job->metrics = deployment_model(deployment)->metrics;
    metrics_count_start(job->metrics, count);
    job->exchange = exchange;
    job->entry = request_log_retain(request_log_of(exchange));
    http_set_owner(exchange, (HttpOwner){.context = job, .on_lost = job_on_lost});
    if (job->request.stream) {
        http_stream_begin(exchange, "text/event-stream");
    }
    job->last_served = job->last_sent = clock_seconds();
    job->running_count = job->request.choice_count;
    service->generation_count += count;
    tenant->generation_count += count;
    service->image_bytes += image_bytes;
    tenant->image_bytes += image_bytes;
    submit(job, arrived);
    return STATUS_OK;
}
