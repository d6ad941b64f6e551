#include "server/pipeline/call.h"

#include <math.h>
#include <stdlib.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "server/base/body.h"
#include "server/base/limits.h"
#include "server/base/share.h"
#include "server/pipeline/admission.h"
#include "server/pipeline/job.h"
#include "server/pipeline/respond.h"
#include "server/pipeline/usage_route.h"
#include "server/protocols/messages/messages.h"
#include "server/protocols/table.h"

enum {
    SMALL_BODY_BYTES = 64 * 1024,
    MEDIUM_BODY_BYTES = MEBIBYTE,
    BYTES_A_SECOND = 4 * MEBIBYTE, // About what one thread tokenizes.
};

typedef enum {
    STAGE_RECEIVING,
    STAGE_WAITING, // For its turn, or for its tenant's allowance.
    STAGE_IN_POOL,
    STAGE_PARKED, // Until its model has loaded.
} CallStage;

typedef struct Call {
    Service *service;
    HttpExchange *exchange; // NULL once it is lost.
    Caller caller;
    CallKind kind;
    const Protocol *protocol; // NULL unless it is to become a job.
    double arrived;
    CallStage stage;
    size_t body_bytes;
    WorkItem item;
    uv_work_t work;
    // The name that it waits for, or last did, and that name's `next_load` then.
    char *awaited;
    uint64_t awaited_load;
    TAILQ_ENTRY(Call) link;

    // As they were when the call entered the pool. It holds them until its turn is over.
    int32_t tenant_id;
    Viewer viewer;
    ModelListing *listing;

    // While the call is in the pool, these are the pool's.
    Bytes body;
    UsageRequest query;
    TextPool query_strings;
    const Offer *offer; // Of its model, in that listing.
    bool must_wait;     // It was left undone, since that is loading.
    Status status;
    ApiError error;
    Bytes answer;
    size_t text_bytes; // Of the text that /detokenize will give, once that is measured.
    Job *job;
    bool must_grow; // It was left undone, since it is more work than it was taken for.
    double seconds; // Of the thread's time.
} Call;

static void release_listing(Call *call) {
    listing_release(call->listing);
    json_decref(call->viewer.models);
    call->listing = NULL;
    call->viewer = (Viewer){0};
    call->offer = NULL;
}

static void call_free(Call *call) {
    bytes_free(&call->body);
    text_pool_free(&call->query_strings);
    bytes_free(&call->answer);
    job_free(call->job);
    release_listing(call);
    free(call->awaited);
    free(call);
}

// In the work pool.

static bool is_taken_for_small(const Call *call) {
    return call->service->settings->tenants != NULL && call->item.size == WORK_SMALL;
}

// A large text waits until it has its room among the unsent replies.
static Status detokenize(Call *call, const json_t *body) {
    const ServedModel *model = &call->offer->deployment->served;
    if (call->text_bytes == 0) {
        call->text_bytes = served_model_measure_text(model, body);
        call->must_grow = call->text_bytes > MEDIUM_BODY_BYTES;
    }
    return call->must_grow ? STATUS_OK
                           : served_model_detokenize(model, body, &call->answer, &call->error);
}

// Stored items are as much work as a body of their size.
static int32_t stored_bytes_for(const Call *call) {
    const Settings *settings = call->service->settings;
    int32_t most = settings->limits.body_bytes;
    return settings->tenants == NULL || call->item.size == WORK_LARGE
               ? most
               : MIN(most, is_taken_for_small(call) ? SMALL_BODY_BYTES : MEDIUM_BODY_BYTES);
}

static Status create_job(Call *call, const json_t *body) {
    Service *service = call->service;
    ParseContext context = {&call->offer->deployment->served, service->store, call->tenant_id,
                            stored_bytes_for(call)};
    ApiError error = {0};
    Status status =
        job_create(service, &call->caller, context, call->protocol, body, &call->job, &error);
    call->must_grow = status == STATUS_OK
                          ? is_taken_for_small(call) && job_is_costly(call->job)
                          : api_error_has_code(&error, PROTOCOL_TOO_MUCH_STORED) &&
                                context.stored_bytes < service->settings->limits.body_bytes;
    if (!call->must_grow) {
        call->error = error;
        return status == STATUS_OK ? job_prepare(call->job, call->tenant_id, &call->error) : status;
    }
    // The body is read again in its next turn: parsed, it would take far more memory meanwhile.
    job_free(call->job);
    call->job = NULL;
    return STATUS_OK;
}

// A call waits for one replacement at most, or a run of them could starve it.
static Status find_model(Call *call, const json_t *body) {
    Slice name = {0};
    TRY(body_string(body, "model", &name, &call->error));
    int kinds = call->protocol != NULL            ? protocol_kinds(call->protocol)
                : call->kind == CALL_COUNT_TOKENS ? MODEL_GENERATOR
                                                  : 0;
    TRY(listing_find(call->listing, call->viewer, name, kinds, &call->offer, &call->error));
    call->must_wait =
        !call->offer->is_ready || (call->offer->next_load != 0 && call->awaited == NULL);
    return STATUS_OK;
}

static Status interpret(Call *call, const json_t *body) {
    const ServedModel *model = &call->offer->deployment->served;
    if (call->kind == CALL_TOKENIZE) {
        return served_model_tokenize(model, body, &call->answer, &call->error);
    }
    if (call->kind == CALL_COUNT_TOKENS) {
        TRY(protocol_check_model(protocols_find("/v1/messages"), model, &call->error));
        return messages_count_tokens(model, body, &call->answer, &call->error);
    }
    return call->kind == CALL_DETOKENIZE ? detokenize(call, body) : create_job(call, body);
}

static Status prepare(Call *call) {
    const Settings *settings = call->service->settings;
    if (call->kind == CALL_USAGE) {
        return usage_route_answer(settings, call->tenant_id, &call->query, &call->answer,
                                  &call->error);
    }
    json_auto_t *body = NULL;
    TRY(body_parse(bytes_slice(&call->body), &settings->limits.json, &body, &call->error));
    TRY(find_model(call, body));
    if (call->must_wait) {
        return STATUS_OK;
    }
    if (call->body_bytes > MEDIUM_BODY_BYTES && call->kind != CALL_DETOKENIZE) {
        bytes_free(&call->body);
    }
    return interpret(call, body);
}

static void run_in_pool(uv_work_t *work) {
    Call *call = work->data;
    double began = thread_seconds();
    call->status = prepare(call);
    call->seconds = thread_seconds() - began;
}

// On the loop.

static Allowance *allowance_of(const Call *call) {
    return call->protocol != NULL ? &call->caller.tenant->wasted : &call->caller.tenant->lookups;
}

// For a call that was prepared, and has not become a job.
static void charge_allowance(const Call *call, size_t bytes) {
    // A 429 has told its client when to come back, which counting it would make untrue.
    bool is_counted = call->kind != CALL_USAGE && call->error.status != 429;
    AllowanceCost cost = {is_counted, fmax((double)bytes, call->seconds * BYTES_A_SECOND)};
    allowance_charge(allowance_of(call), &call->caller.tenant->policy, cost, clock_seconds());
}

// Refuses what can be refused before any work is done.
static Status screen(Call *call) {
    Tenant *tenant = call->caller.tenant;
    TRY(caller_confirm(call->service, &call->caller, &call->error));
    if (call->protocol != NULL) {
        TRY(admission_screen(call->service, &call->caller, call->body_bytes, call->exchange,
                             &call->error));
    } else if (call->kind != CALL_USAGE) {
        TRY(admission_check_budget(&call->caller, call->exchange, &call->error));
    }
    return admission_check_allowance(tenant, allowance_of(call), call->exchange, &call->error);
}

static void count_preparing(Call *call, int32_t change) {
    call->service->preparing_count += change;
    call->caller.tenant->preparing_count += change;
}

static void refuse(Call *call) {
    respond_with_error(call->exchange, &call->error);
    call_free(call);
}

// Starts the call's job, or sends its answer.
static Status deliver(Call *call) {
    TRY(call->status);
    TRY(caller_confirm(call->service, &call->caller, &call->error));
    if (call->job != NULL) {
        TRY(job_start(call->job, call->offer->deployment, call->exchange, call->arrived,
                      &call->error));
        call->job = NULL;
        return STATUS_OK;
    }
    return respond_if_room(call->exchange, usage_route_content_type(&call->query), &call->answer,
                           &call->error);
}

static void conclude(Call *call) {
    size_t bytes = MAX(call->body_bytes, call->answer.length);
    if (call->exchange != NULL && call->offer != NULL && call->offer->is_ready) {
        request_log_name_model(request_log_of(call->exchange), &call->offer->deployment->served);
    }
    bool is_delivered = call->exchange != NULL && deliver(call) == STATUS_OK;
    if (!is_delivered && call->exchange != NULL) {
        respond_with_error(call->exchange, &call->error);
    }
    if (!is_delivered || call->protocol == NULL) {
        charge_allowance(call, bytes);
    }
}

static void take_turn(void *owner);

static void await_turn(Call *call, WorkSize size) {
    size_t expected_bytes =
        size == WORK_SMALL ? call->body_bytes : MAX(call->body_bytes, SMALL_BODY_BYTES);
    call->item = (WorkItem){
        .owner = call,
        .start = take_turn,
        .account = &call->caller.tenant->work,
        .size = size,
        .expected_seconds = (double)expected_bytes / BYTES_A_SECOND,
    };
    call->stage = STAGE_WAITING;
    work_queue_add(&call->service->tenancy.work, &call->item);
}

static void on_prepared(uv_work_t *work, int cancelled);

// A call is screened again in its turn, since those ahead of it may have used up a limit.
static void take_turn(void *owner) {
    Call *call = owner;
    WorkQueue *queue = &call->service->tenancy.work;
    Tenant *tenant = call->caller.tenant;
    if (screen(call) != STATUS_OK) {
        work_queue_finish(queue, &call->item, 0);
        count_preparing(call, -1);
        refuse(call);
    } else if (allowance_wait(allowance_of(call), &tenant->policy, clock_seconds()) > 0) {
        work_queue_finish(queue, &call->item, 0);
        work_queue_defer(queue, &call->item);
    } else {
        call->stage = STAGE_IN_POOL;
        call->tenant_id = tenant->id;
        call->viewer = caller_viewer(&call->caller);
        json_incref(call->viewer.models);
        call->listing = listing_hold(call->service->catalog.listing);
        call->work.data = call;
        uv_queue_work(&call->service->loop, &call->work, run_in_pool, on_prepared);
    }
}

static void fill_pool(Service *service) {
    work_queue_start(&service->tenancy.work);
}

static Status check_patience(Call *call) {
    double most = call->service->settings->limits.queue_seconds;
    if (call->service->phase == PHASE_STOPPING) {
        return jobs_describe_stop(call->service, &call->error);
    }
    return clock_seconds() - call->arrived <= most
               ? STATUS_OK
               : api_error_set(&call->error, 503, "queue_timeout",
                               "the request waited %g seconds for its model to load", most);
}

// If the name has gone, its next turn says so.
static void unpark_if_due(Call *call) {
    Service *service = call->service;
    const Offer *offer = listing_get(service->catalog.listing, call->awaited);
    if (offer == NULL ||
        (offer->is_ready && (offer->next_load == 0 || offer->next_load != call->awaited_load))) {
        TAILQ_REMOVE(&service->parked_calls, call, link);
        await_turn(call, call->item.size);
    } else if (check_patience(call) != STATUS_OK) {
        TAILQ_REMOVE(&service->parked_calls, call, link);
        count_preparing(call, -1);
        refuse(call);
    }
}

static void park(Call *call) {
    free(call->awaited);
    call->awaited = memory_format("%s", call->offer->name);
    call->awaited_load = call->offer->next_load;
    call->must_wait = false;
    call->stage = STAGE_PARKED;
    release_listing(call);
    TAILQ_INSERT_TAIL(&call->service->parked_calls, call, link);
    unpark_if_due(call);
}

static void on_prepared(uv_work_t *work, int cancelled) {
    (void)cancelled;
    Call *call = work->data;
    Service *service = call->service;
    work_queue_finish(&service->tenancy.work, &call->item, call->seconds);
    bool goes_on = call->must_grow && call->exchange != NULL;
    if (goes_on && call->text_bytes > 0) {
        call->status = respond_reserve(call->exchange, call->text_bytes, &call->error);
    }
    if (call->must_wait && call->exchange != NULL) {
        park(call);
    } else if (goes_on && call->status == STATUS_OK) {
        call->must_grow = false;
        release_listing(call);
        await_turn(call, call->text_bytes > 0 ? WORK_LARGE : call->item.size + 1);
    } else {
        count_preparing(call, -1);
        conclude(call);
        call_free(call);
    }
    fill_pool(service);
}

void calls_resume(Service *service) {
    for (Call *call = TAILQ_FIRST(&service->parked_calls), *next; call != NULL; call = next) {
        next = TAILQ_NEXT(call, link);
        unpark_if_due(call);
    }
    work_queue_resume(&service->tenancy.work);
    fill_pool(service);
}

static Status accept_call(Call *call) {
    Service *service = call->service;
    Tenant *tenant = call->caller.tenant;
    TRY(screen(call));
    int32_t held = service->settings->tenants != NULL ? tenant->preparing_count + 1 : 0;
    if (share_is_exceeded(held, service->preparing_count + 1, LIMIT_PREPARING_REQUESTS)) {
        return admission_refuse_full(service, "preparing_requests",
                                     "too many requests are waiting to be tokenized", &call->error);
    }
    if (call->kind != CALL_USAGE) {
        return STATUS_OK;
    }
    return usage_route_read(service, call->exchange, &call->caller, &call->query,
                            &call->query_strings, &call->error);
}

// With no tenants file there is nobody to keep a thread for, so all work counts as small.
static WorkSize size_of(const Call *call) {
    if (call->service->settings->tenants == NULL) {
        return WORK_SMALL;
    }
    if (call->body_bytes > MEDIUM_BODY_BYTES) {
        return WORK_LARGE;
    }
    return call->body_bytes > SMALL_BODY_BYTES || call->kind == CALL_USAGE ? WORK_MEDIUM
                                                                           : WORK_SMALL;
}

static void on_body(void *context, Bytes body) {
    Call *call = context;
    call->body = body;
    call->body_bytes = body.length;
    call->arrived = clock_seconds();
    if (accept_call(call) != STATUS_OK) {
        refuse(call);
        return;
    }
    count_preparing(call, 1);
    await_turn(call, size_of(call));
    fill_pool(call->service);
}

static void on_lost(void *context) {
    Call *call = context;
    call->exchange = NULL;
    if (call->stage == STAGE_IN_POOL) {
        return;
    }
    if (call->stage == STAGE_WAITING) {
        work_queue_remove(&call->service->tenancy.work, &call->item);
        count_preparing(call, -1);
    } else if (call->stage == STAGE_PARKED) {
        TAILQ_REMOVE(&call->service->parked_calls, call, link);
        count_preparing(call, -1);
    }
    call_free(call);
}

void call_begin(Service *service, HttpExchange *exchange, const Caller *caller, CallKind kind) {
    Call *call = memory_allocate(1, sizeof *call);
    *call = (Call){.service = service, .exchange = exchange, .caller = *caller, .kind = kind};
    call->protocol = protocols_find(http_path(exchange));
    http_set_owner(exchange, (HttpOwner){.context = call, .on_body = on_body, .on_lost = on_lost});
}
