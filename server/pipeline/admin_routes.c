#include "server/pipeline/admin_routes.h"

#include <pthread.h>
#include <stdlib.h>

#include "server/pipeline/admin_request.h"
#include "server/pipeline/reload.h"
#include "server/pipeline/respond.h"

typedef struct AdminCall {
    Service *service;
    HttpExchange *exchange; // NULL once it is lost.
    Caller caller;
    bool is_queued; // From when its body has come. The first in the queue has the thread.
    TAILQ_ENTRY(AdminCall) link;
    pthread_t thread;
    uv_async_t done;

    // While it has the thread, these are the thread's.
    AdminRequest request;
    Bytes body;
    Status status;
    Bytes answer;
    ApiError error;
} AdminCall;

static void free_call(AdminCall *call) {
    admin_request_free(&call->request);
    bytes_free(&call->body);
    bytes_free(&call->answer);
    free(call);
}

static void on_closed(uv_handle_t *done) {
    free_call(done->data);
}

static void dequeue(AdminCall *call) {
    TAILQ_REMOVE(&call->service->admin_calls, call, link);
    call->service->preparing_count--;
}

// It is asked again in the call's turn, since a call ahead of it may have revoked its key.
static Status check_admin(const Service *service, const Caller *caller, ApiError *error) {
    TRY(caller_confirm(service, caller, error));
    const Key *key = directory_find_key(service->tenancy.directory, &caller->key.digest);
    return key->role == ROLE_ADMIN
               ? STATUS_OK
               : api_error_set(error, 403, "permission_denied", "/admin needs an admin's key");
}

static void *run_call(void *argument) {
    AdminCall *call = argument;
    if (call->status == STATUS_OK) {
        call->status = admin_request_answer(&call->request, &call->service->tenancy,
                                            bytes_slice(&call->body), &call->answer, &call->error);
    }
    uv_async_send(&call->done);
    return NULL;
}

static void begin_turn(AdminCall *call);

static void on_done(uv_async_t *done) {
    AdminCall *call = done->data;
    Service *service = call->service;
    pthread_join(call->thread, NULL);
    if (call->status == STATUS_OK && admin_request_is_edit(&call->request)) {
        reload_tenants(service, true);
    }
    if (call->exchange != NULL &&
        (call->status != STATUS_OK ||
         respond_if_room(call->exchange, RESPOND_JSON, &call->answer, &call->error) != STATUS_OK)) {
        respond_with_error(call->exchange, &call->error);
    }
    dequeue(call);
    uv_close((uv_handle_t *)done, on_closed);
    if (!TAILQ_EMPTY(&service->admin_calls)) {
        begin_turn(TAILQ_FIRST(&service->admin_calls));
    }
}

static void begin_turn(AdminCall *call) {
    call->status = check_admin(call->service, &call->caller, &call->error);
    INVARIANT(uv_async_init(&call->service->loop, &call->done, on_done) == 0);
    call->done.data = call;
    INVARIANT(pthread_create(&call->thread, NULL, run_call, call) == 0);
}

static void on_body(void *context, Bytes body) {
    AdminCall *call = context;
    Service *service = call->service;
    call->body = body;
    call->is_queued = true;
    TAILQ_INSERT_TAIL(&service->admin_calls, call, link);
    service->preparing_count++;
    if (TAILQ_FIRST(&service->admin_calls) == call) {
        begin_turn(call);
    }
}

static void on_lost(void *context) {
    AdminCall *call = context;
    call->exchange = NULL;
    if (TAILQ_FIRST(&call->service->admin_calls) == call) {
        return;
    }
    if (call->is_queued) {
        dequeue(call);
    }
    free_call(call);
}

Status admin_routes_take(Service *service, HttpExchange *exchange, const Caller *caller,
                         ApiError *error) {
    if (service->settings->tenants == NULL) {
        return api_error_set(error, 404, NULL, "there is no /admin without --tenants");
    }
    TRY(check_admin(service, caller, error));
    AdminCall *call = memory_allocate(1, sizeof *call);
    *call = (AdminCall){.service = service, .exchange = exchange, .caller = *caller};
    Status status = admin_request_read(exchange, caller, &call->request, error);
    if (status != STATUS_OK) {
        free_call(call);
        return status;
    }
    http_add_header(exchange, "Cache-Control", "no-store");
    http_set_owner(exchange, (HttpOwner){call, on_body, on_lost});
    return STATUS_OK;
}
