#include "server/call.h"

#include <stdlib.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "server/job.h"
#include "server/limits.h"
#include "server/openai/body.h"
#include "server/respond.h"
#include "server/share.h"
#include "server/usage_route.h"

typedef enum {
    STAGE_RECEIVING,
    STAGE_WAITING, // Its tenant has all the threads that it may.
    STAGE_IN_POOL,
} Stage;

typedef struct Call {
    Service *service;
    HttpExchange *exchange; // NULL once it is lost.
    Caller caller;
    CallKind kind;
    double arrived;
    Stage stage;
    TAILQ_ENTRY(Call) link; // While it waits.
    uv_work_t work;

    // While the call is in the pool, these are the pool's.
    Bytes body;
    UsageQuery query;
    TextPool query_strings;
    Status status;
    ApiError error;
    Bytes answer;
    Job *job;
} Call;

static void call_free(Call *call) {
    bytes_free(&call->body);
    text_pool_free(&call->query_strings);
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
    if (call->kind == CALL_USAGE) {
        call->status =
            usage_route_answer(call->service->settings, &call->query, &call->answer, &call->error);
        return;
    }
    json_t *body;
    call->status = body_parse(bytes_slice(&call->body), &call->service->settings->limits.json,
                              &body, &call->error);
    bytes_free(&call->body);
    if (call->status == STATUS_OK) {
        call->status = interpret(call, body);
        json_decref(body);
    }
}

static void conclude(Call *call) {
    if (call->status == STATUS_OK) {
        call->status = caller_confirm(call->service, &call->caller, &call->error);
    }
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

static void count_preparing(Call *call, int32_t change) {
    call->service->preparing_count += change;
    call->caller.tenant->preparing_count += change;
}

static void on_prepared(uv_work_t *work, int cancelled);

// The pool is first come, first served, so tenants take turns if each keeps only a few calls in it.
static void fill_pool(Service *service, Tenant *tenant) {
    while (!TAILQ_EMPTY(&tenant->waiting_calls) &&
           (service->settings->tenants == NULL || tenant->pooled_count < LIMIT_TENANT_THREADS)) {
        Call *call = TAILQ_FIRST(&tenant->waiting_calls);
        TAILQ_REMOVE(&tenant->waiting_calls, call, link);
        tenant->pooled_count++;
        call->stage = STAGE_IN_POOL;
        call->work.data = call;
        uv_queue_work(&service->loop, &call->work, prepare, on_prepared);
    }
}

static void on_prepared(uv_work_t *work, int cancelled) {
    (void)cancelled; // Only a call whose exchange is lost is ever cancelled.
    Call *call = work->data;
    count_preparing(call, -1);
    call->caller.tenant->pooled_count--;
    fill_pool(call->service, call->caller.tenant);
    if (call->exchange != NULL) {
        conclude(call);
    }
    call_free(call);
}

static Status accept_call(Call *call) {
    Service *service = call->service;
    Tenant *tenant = call->caller.tenant;
    int32_t held = service->settings->tenants != NULL ? tenant->preparing_count + 1 : 0;
    if (share_is_exceeded(held, service->preparing_count + 1, LIMIT_PREPARING_REQUESTS)) {
        metrics_count_queue_refusal(service->metrics);
        return api_error_set(&call->error, 429, "queue_full",
                             "too many requests are waiting to be tokenized");
    }
    if (call->kind != CALL_USAGE) {
        return STATUS_OK;
    }
    return usage_route_read(service, call->exchange, &call->caller, &call->query,
                            &call->query_strings, &call->error);
}

static void on_body(void *context, Bytes body) {
    Call *call = context;
    call->body = body;
    call->arrived = clock_seconds();
    if (accept_call(call) != STATUS_OK) {
        respond_with_error(call->exchange, &call->error);
        call_free(call);
        return;
    }
    count_preparing(call, 1);
    call->stage = STAGE_WAITING;
    TAILQ_INSERT_TAIL(&call->caller.tenant->waiting_calls, call, link);
    fill_pool(call->service, call->caller.tenant);
}

static void on_lost(void *context) {
    Call *call = context;
    call->exchange = NULL;
    if (call->stage == STAGE_IN_POOL) {
        uv_cancel((uv_req_t *)&call->work);
        return;
    }
    if (call->stage == STAGE_WAITING) {
        TAILQ_REMOVE(&call->caller.tenant->waiting_calls, call, link);
        count_preparing(call, -1);
    }
    call_free(call);
}

void call_begin(Service *service, HttpExchange *exchange, const Caller *caller, CallKind kind) {
    Call *call = memory_allocate(1, sizeof *call);
    *call = (Call){.service = service, .exchange = exchange, .caller = *caller, .kind = kind};
    http_set_owner(exchange, (HttpOwner){.context = call, .on_body = on_body, .on_lost = on_lost});
}
