// From a body to generations that the engine could take.
#include <stdlib.h>

#include "config/base/memory.h"
#include "server/pipeline/job.h"
#include "server/request/structured.h"

enum {
    FEW_CHOICES = 8, // Each choice copies and hashes its prompt.
};

Status job_create(Service *service, const Caller *caller, ParseContext context,
                  const Protocol *protocol, const json_t *body, Job **created, ApiError *error) {
    Job *job = *created = memory_allocate(1, sizeof *job);
    job->service = service;
    job->caller = *caller;
    job->model = context.model;
    job->protocol = protocol;
    TRY(protocol_check_model(protocol, context.model, error));
    return protocol->parse(context, body, &job->request, error);
}

bool job_is_costly(const Job *job) {
    const Request *request = &job->request;
    return request->rule != NULL || request->images.count > 0 ||
           request->choices_a_prompt > FEW_CHOICES;
}

Status job_prepare(Job *job, int32_t tenant, ApiError *error) {
    Service *service = job->service;
    TRY(structured_compile(job->model->info, tenant, &job->request, error));
    reply_open(&job->reply, job->protocol, job->model, &job->request);
    job->subrequests = memory_allocate(job->request.choice_count, sizeof *job->subrequests);
    for (size_t i = 0; i < job->request.choice_count; i++) {
        Subrequest *subrequest = &job->subrequests[i];
        GenerationRequest request = request_generation(&job->request, i);
        request.owner = subrequest;
        request.model = job->model->engine_model;
        request.adapter = job->model->adapter;
        request.tenant = tenant;
        Subrequest *leader = subrequest - i % (size_t)job->request.choices_a_prompt;
        bool follows = subrequest != leader;
        request.has_followers = !follows && job->request.choices_a_prompt > 1;
        request.leader = follows ? leader->generation : NULL;
        *subrequest = (Subrequest){
            .job = job,
            .leader = leader,
            .progress = {.prompt_tokens = request.prompt_count,
                         .max_tokens = request.max_tokens,
                         .repeats_prompt = follows},
            .is_promised = !follows && request.max_tokens > 0,
        };
        job->charge.tokens += follows ? 0 : request.prompt_count;
        job->charge.promised += subrequest->is_promised;
        Status status =
            generation_create(service->engine, &request, &subrequest->generation, &error->cause);
        TRY(api_error_blame(error, job->request.prompt_field, status));
    }
    Status status = images_decode(&job->request.images, &error->cause);
    return api_error_blame(error, job->request.prompt_field, status);
}

void job_free(Job *job) {
    if (job == NULL) {
        return;
    }
    for (size_t i = 0; job->subrequests != NULL && i < job->request.choice_count; i++) {
        if (job->subrequests[i].generation != NULL) {
            generation_free(job->subrequests[i].generation);
        }
    }
    free(job->subrequests);
    reply_close(&job->reply);
    request_free(&job->request);
    free(job);
}
