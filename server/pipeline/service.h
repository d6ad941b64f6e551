// The state that all requests share. Only the loop's thread changes it.
#pragma once

#include <sys/queue.h>

#include "server/base/log_queue.h"
#include "server/http/http.h"
#include "server/metrics/metrics.h"
#include "server/protocols/responses/store.h"
#include "server/request/served_model.h"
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

    // Set when loading ends.
    Engine *engine;
    EngineModel *engine_model;
    ServedModel model;
    Metrics *metrics;

    int32_t preparing_count; // Calls in the work pool, or waiting for it.
    LIST_HEAD(, Job) jobs;
    int32_t generation_count; // Of those jobs, waiting or running.
    int64_t image_bytes;      // That they hold.
} Service;
