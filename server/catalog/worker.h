// Runs one long task at a time on a thread of its own. libuv's pool is left to the requests, whose
// turns count on all its threads.
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "server/catalog/deployment.h"

typedef void WorkerTask(Deployment *deployment, Engine *engine);

typedef struct {
    EngineWake *wake; // Called when the task has ended.
    void *context;
    Deployment *deployment; // NULL while it is idle.
    WorkerTask *task;
    Engine *engine;
    pthread_t thread;
    atomic_bool has_ended;
} Worker;

// The worker holds the deployment until it has finished.
void worker_start(Worker *worker, WorkerTask *task, Deployment *deployment, Engine *engine);
// Waits for the task, leaves the worker idle, and returns the task's deployment.
Deployment *worker_finish(Worker *worker);
