// A request on its way through the pipeline: one generation for each choice or pooled input, and
// one reply. Its stages follow in order, under the names of their files. Only preparing and
// rendering are off the loop.
#pragma once

#include "server/output/reply.h"
#include "server/pipeline/caller.h"
#include "server/pipeline/request_log.h"

typedef struct Job Job;

// One choice of a job. It is the owner that its generation's events name.
typedef struct Subrequest {
    Job *job;
    struct Subrequest *leader; // Its prompt's first choice, which computes it and pays for it.
    Generation *generation;    // NULL after its final event.
    Progress progress;
    Finish finish;    // A stop string sets this before the engine has finished.
    bool is_promised; // Admission has set its next token aside.
} Subrequest;

struct Job {
    Service *service;
    Caller caller;
    const ServedModel *model;
    Deployment *deployment; // That model's, which the job holds once it has started.
    ModelMetrics *metrics;  // The model's, and not its adapter's.
    const Protocol *protocol;
    HttpExchange *exchange; // NULL once the client has left, or has been sent an error.
    RequestLog *entry;
    LIST_ENTRY(Job) link;
    Request request;
    Reply reply;             // Its last piece waits for the ledger.
    Subrequest *subrequests; // One for each choice, once it is prepared.
    size_t running_count;    // Subrequests that the engine has. At 0, the job awaits its receipt.
    size_t finished_count;   // Subrequests whose part of the reply is complete.
    double last_served;
    double last_sent; // Of a stream.
    Price price;      // As it was when the job was admitted.
    Charge charge;
    TokenCounts usage; // Of the subrequests that have ended.
    Outcome outcome;
    bool has_streamed; // Its client has been sent some of the reply.
    struct {
        WorkItem item;
        uv_work_t work;
        double seconds;
    } rendering;
};

// prepare.c, in the work pool, while the body lasts.

// Whether or not this succeeds, the caller frees the job unless it starts it.
Status job_create(Service *service, const Caller *caller, ParseContext context,
                  const Protocol *protocol, const json_t *body, Job **created, ApiError *error);
// Whether job_prepare may take far longer than the size of the body suggests.
bool job_is_costly(const Job *job);
// Compiles its grammar, hashes its prompts and decodes its images.
Status job_prepare(Job *job, int32_t tenant, ApiError *error);
void job_free(Job *job);

// submit.c

// Admits the job, or refuses it. Once admitted, it owns the exchange, and frees itself at its end.
Status job_start(Job *job, Deployment *deployment, HttpExchange *exchange, double arrived,
                 ApiError *error);

// advance.c

// Takes the engine's events and the ledger's receipts, and sends each client what they add.
void jobs_advance(Service *service);

// meter.c

// Charges one output token. If a limit leaves no room for it, ends the choice and returns false.
bool subrequest_charge_token(Subrequest *subrequest, Moment now);
// Part of the prompt was computed again for this subrequest. That work is done, so it is billed
// even past a limit; the prompt's choices that have not begun are then kept from repeating it.
void subrequest_charge_repeat(Subrequest *subrequest, int32_t tokens, Moment now);

// deliver.c. Nothing is sent once the job has no exchange.

void subrequest_deliver(Subrequest *subrequest, const EngineEvent *event);
void job_send_end(Job *job);
void job_send_error(Job *job, const ApiError *error);
// Sends the error and cancels the job, unless its row is already with the ledger.
void job_fail(Job *job, Outcome outcome, const ApiError *error);
// For an error that may be the server's fault, but that a client could also arrange. What it has
// been sent by then is not free.
void job_fail_in_doubt(Job *job, const ApiError *error);
void job_on_lost(void *context);

// render.c

// Once a job that pools has all its vectors: writes its reply, and then records it.
void job_render(Job *job);

// settle.c

// After its final event. The job's last one sends its row to the ledger, or else ends the job.
void subrequest_settle(Subrequest *subrequest, double now);
void job_record(Job *job);
// Ends the jobs whose rows the ledger has answered for.
void jobs_take_receipts(Service *service);
// Just before the tenancy closes: records the jobs that a stuck engine will never let go of.
void jobs_record_stuck(Service *service);

// sweep.c

// Fails with the reason that no job can run: a failed device, a stuck step or else a shutdown.
Status jobs_describe_stop(const Service *service, ApiError *error);
// Fails every job with that. Each is freed after the engine lets go of it.
void jobs_abort(Service *service);
// Fails the jobs that the engine has not served for too long.
void jobs_expire(Service *service);
// After the tenants file has changed: fails the jobs whose keys it no longer has.
void jobs_follow_tenants(Service *service);
// Sends a comment on each stream that has been silent for --sse-keep-alive-interval.
void jobs_keep_alive(Service *service);
// Of all generations in flight: their prompts, and their output so far.
int64_t jobs_count_tokens(const Service *service);
