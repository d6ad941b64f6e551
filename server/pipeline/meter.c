// Charges a job's tokens to its tenant's and its key's limits as they come.
#include "server/pipeline/job.h"

// Ends an unfinished subrequest with `length`, since a limit leaves it no room.
static void cut_subrequest(Subrequest *subrequest, Limit limit) {
    subrequest->job->entry->limit = tenants_limit_name(limit);
    subrequest->finish = FINISH_LENGTH;
    subrequest_deliver(subrequest, &(EngineEvent){.kind = EVENT_END, .finish = FINISH_LENGTH});
    engine_cancel(subrequest->job->service->engine, subrequest->generation);
}

void subrequest_charge_repeat(Subrequest *subrequest, int32_t tokens, Moment now) {
    Job *job = subrequest->job;
    job->usage.prompt += tokens;
    Charge more = {tokens, .cost = account_most_cost(job->price, tokens, 0)};
    Limit limit;
    bool fits = payer_fits_more(&job->caller.payer, more, now, &limit);
    payer_add(&job->caller.payer, &job->charge, more, now);
    if (fits) {
        return;
    }
    Subrequest *leader = subrequest->leader;
    for (Subrequest *one = leader + 1; one < leader + job->request.choices_a_prompt; one++) {
        if (one->finish == FINISH_NONE && one->progress.output_tokens == 0) {
            cut_subrequest(one, limit);
        }
    }
}

bool subrequest_charge_token(Subrequest *subrequest, Moment now) {
    Job *job = subrequest->job;
    Charge more = {1, .cost = job->price.output};
    Limit limit;
    if (subrequest->is_promised) {
        subrequest->is_promised = false;
        more = (Charge){1, .promised = -1};
    } else if (!payer_fits_more(&job->caller.payer, more, now, &limit)) {
        cut_subrequest(subrequest, limit);
        return false;
    }
    payer_add(&job->caller.payer, &job->charge, more, now);
    return true;
}
