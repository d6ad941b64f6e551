#include "server/call.h"

#include <stdlib.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "server/job.h"
#include "server/limits.h"
#include "server/openai/body.h"
#include "server/respond.h"

typedef struct {
    Service *service;
    HttpExchange *exchange; // NULL once it is lost.
    Caller caller;
    CallKind kind;
    double arrived;
    bool in_pool;
    uv_work_t work;

    // While the call is in the pool, these are the pool's.
    Bytes body;
    Status status;
    ApiError error;
    Bytes answer;
    Job *job;
} Call;

static void call_free(Call *call) {
    bytes_free(&call->body);
    bytes_free(&call->answer);
    job_free(call->job);
    free(call);
}

static Status interpret(Call *call, const json_t *body) {
    const ServedModel *model = &call->service->model;
    TRY(served_model_check_name(model, body, &call->error));
    switch (call->kind) {
    case CALL_TOKENIZE:
        return served_model_tokenize(model, body, &call->answer, &call->error);
    case CALL_DETOKENIZE:
        return served_model_detokenize(model, body, &call->answer, &call->error);
    default:
        return job_create(call->service, &call->caller, body, call->kind == CALL_CHAT, &call->job,
                          &call->error);
    }
}

static void prepare(uv_work_t *work) {
    Call *call = work->data;
    json_t *body;
    call->status = body_parse(bytes_slice(&call->body), &body, &call->error);
    bytes_free(&call->body);
    if (call->status == STATUS_OK) {
        call->status = interpret(call, body);
        json_decref(body);
    }
}

static void conclude(Call *call) {
    if (call->status == STATUS_OK && call->job != NULL) {
        call->status = job_start(call->job, call->exchange, call->arrived, &call->error);
    }
    if (call->status != STATUS_OK) {
        respond_with_error(call->exchange, &call->error);
    } else if (call->job != NULL) {
        call->job = NULL;
    } else {
        respond_with_json(call->exchange, call->answer);
        call->answer = (Bytes){0};
    }
}

static void on_prepared(uv_work_t *work, int cancelled) {
    (void)cancelled; // Only a call whose exchange is lost is ever cancelled.
    Call *call = work->data;
    call->service->preparing_count--;
    if (call->exchange != NULL) {
        conclude(call);
    }
    call_free(call);
}

static void on_body(void *context, Bytes body) {
    Call *call = context;
    Service *service = call->service;
    call->body = body;
    call->arrived = clock_seconds();
    if (service->preparing_count >= LIMIT_PREPARING_REQUESTS) {
        metrics_count_queue_refusal(service->metrics);
        api_error_set(&call->error, 429, "queue_full", "%d requests are waiting to be tokenized",
                      LIMIT_PREPARING_REQUESTS);
        respond_with_error(call->exchange, &call->error);
        call_free(call);
        return;
    }
    service->preparing_count++;
    call->in_pool = true;
    call->work.data = call;
    uv_queue_work(&service->loop, &call->work, prepare, on_prepared);
}

static void on_lost(void *context) {
    Call *call = context;
    call->exchange = NULL;
    if (call->in_pool) {
        uv_cancel((uv_req_t *)&call->work);
    } else {
        call_free(call);
    }
}

void call_begin(Service *service, HttpExchange *exchange, const Caller *caller, CallKind kind) {
    Call *call = memory_allocate(1, sizeof *call);
    *call = (Call){.service = service, .exchange = exchange, .caller = *caller, .kind = kind};
    http_set_owner(exchange, (HttpOwner){.context = call, .on_body = on_body, .on_lost = on_lost});
}
