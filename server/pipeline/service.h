// The state that all requests share. Only the loop's thread changes it.
#pragma once

#include <sys/queue.h>
#include <time.h>

#include "server/base/log_queue.h"
#include "server/catalog/catalog.h"
#include "server/http/http.h"
#include "server/protocols/responses/store.h"
#include "server/tenants/tenancy.h"

typedef enum {
    PHASE_LOADING,
    PHASE_SERVING,
    PHASE_DRAINING, // Requests that have begun may finish.
    PHASE_STOPPING, // They may not.
} Phase;

typedef struct {
    const Settings *settings;
    LogQueue *log_queue;
    uv_loop_t loop;
    Http *http;
    Tenancy tenancy;
    ResponseStore *store; // It has its own lock, so the work pool may use it.
    Phase phase;
    bool is_stuck; // The engine has work, and its step has outlasted --step-timeout.

    Engine *engine; // NULL until it is open.
    Catalog catalog;
    uint64_t queue_refusals;

    int32_t preparing_count; // Calls in the work pool, or waiting for it or for their model.
    TAILQ_HEAD(, Call) parked_calls;        // Those that wait for their model.
    LIST_HEAD(, AdapterCall) adapter_calls; // That wait for an adapter to load.
    TAILQ_HEAD(, AdminCall) admin_calls;    // In order. They count as preparing too.
    LIST_HEAD(, Job) jobs;
    int32_t generation_count; // Of those jobs, waiting or running.
    int64_t image_bytes;      // That they hold.
} Service;

// The calling thread's own time, which a turn in the work pool is charged by.
static inline double thread_seconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
}
