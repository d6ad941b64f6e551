// Records what a job used, in the metrics, the ledger, the quota and the log, and ends it.
#include <stdio.h>

#include "config/base/calendar.h"
#include "config/base/numbers.h"
#include "server/pipeline/job.h"

static void log_job(Job *job) {
    RequestLog *entry = job->entry;
    snprintf(entry->reply_id, sizeof entry->reply_id, "%s", job->reply.id);
    entry->outcome = ledger_outcome_name(job->outcome);
    entry->tokens = job->usage;
    entry->first_token = job->subrequests[0].progress.first_token;
    request_log_release(entry);
}

static void bill_job(Job *job) {
    TokenCounts billed = job->outcome != OUTCOME_FAILED ? job->usage : (TokenCounts){0};
    Money cost = money_for_tokens(job->price, billed.prompt, billed.cached, billed.completion);
    tenancy_settle(&job->service->tenancy, &job->caller.payer, job->charge,
                   (Charge){billed.prompt + billed.completion, .cost = cost});
}

// Every admitted job ends here, once, with its usage final and its reply's last piece unsent.
static void end_job(Job *job, bool recorded) {
    if (!recorded) {
        ApiError error;
        api_error_ledger_failed(&error);
        job_send_error(job, &error);
    }
    bill_job(job);
    job->caller.tenant->outcomes[job->outcome]++;
    log_job(job);
    job_send_end(job);
    int64_t image_bytes = images_bytes(&job->request.images);
    job->service->image_bytes -= image_bytes;
    job->caller.tenant->image_bytes -= image_bytes;
    LIST_REMOVE(job, link);
    Deployment *deployment = job->deployment;
    if (deployment->base != NULL) {
        metrics_count_adapter(deployment->metrics, job->usage);
    }
    job_free(job);
    deployment_release(deployment);
}

void job_record(Job *job) {
    Service *service = job->service;
    Tenant *tenant = job->caller.tenant;
    if (service->tenancy.ledger == NULL) {
        end_job(job, true);
        return;
    }
    LedgerRow row = {
        .id = job->reply.id,
        .time = calendar_seconds(),
        .tenant = tenant->name,
        .key_id = job->caller.key.id,
        .model = job->model->base_name,
        .tokens = job->usage,
        .outcome = job->outcome,
        .adapter = job->model->adapter_name != NULL ? job->model->adapter_name : "",
        .key_tenant = job->caller.key.tenant != tenant ? job->caller.key.tenant->name : "",
        .price = job->price,
    };
    ledger_append(service->tenancy.ledger, &row, job);
}

static void count_choices(const Job *job) {
    int32_t choices = job->request.choices_a_prompt;
    for (size_t first = 0; first < job->request.choice_count; first += (size_t)choices) {
        int32_t most = 0;
        for (size_t i = first; i < first + (size_t)choices; i++) {
            most = MAX(most, job->subrequests[i].progress.output_tokens);
        }
        metrics_count_choices(job->metrics, choices, most);
    }
}

void subrequest_settle(Subrequest *subrequest, double now) {
    Job *job = subrequest->job;
    GenerationUsage usage = generation_usage(subrequest->generation);
    generation_free(subrequest->generation);
    subrequest->generation = NULL;
    if (subrequest->progress.repeats_prompt) {
        usage.prompt_tokens = usage.cached_tokens = 0;
    }
    job->usage.prompt += usage.prompt_tokens;
    job->usage.cached += usage.cached_tokens;
    job->usage.completion += subrequest->progress.output_tokens;
    job->usage.reasoning += job->reply.choices[subrequest - job->subrequests].turn.reasoning_tokens;
    metrics_count_end(job->metrics, &subrequest->progress, subrequest->finish, usage, now);
    job->service->generation_count--;
    job->caller.tenant->generation_count--;
    if (--job->running_count > 0) {
        return;
    }
    count_choices(job);
    if (job->protocol->pools_with != 0 && job->exchange != NULL) {
        job_render(job);
    } else {
        job_record(job);
    }
}

void jobs_take_receipts(Service *service) {
    const LedgerReceipt *receipts = NULL;
    Ledger *ledger = service->tenancy.ledger;
    size_t count = ledger != NULL ? ledger_take_receipts(ledger, &receipts) : 0;
    for (size_t i = 0; i < count; i++) {
        Job *job = receipts[i].owner;
        job->outcome = receipts[i].outcome;
        end_job(job, receipts[i].committed);
    }
}

void jobs_record_stuck(Service *service) {
    Job *job;
    LIST_FOREACH(job, &service->jobs, link) {
        if (job->running_count == 0) {
            continue;
        }
        for (const Subrequest *one = job->subrequests;
             one < job->subrequests + job->request.choice_count; one++) {
            if (one->generation != NULL && one->progress.output_tokens > 0) {
                job->usage.prompt += one->progress.repeats_prompt ? 0 : one->progress.prompt_tokens;
                job->usage.completion += one->progress.output_tokens;
            }
        }
        if (service->tenancy.ledger != NULL) {
            job_record(job);
        } else {
            bill_job(job); // It is not ended, since the engine's thread still points into it.
        }
    }
}
