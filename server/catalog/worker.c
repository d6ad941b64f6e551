#include "server/catalog/worker.h"

static void *run(void *argument) {
    Worker *worker = argument;
    worker->task(worker->deployment, worker->engine);
    worker->has_ended = true;
    worker->wake(worker->context);
    return NULL;
}

void worker_start(Worker *worker, WorkerTask *task, Deployment *deployment, Engine *engine) {
    worker->task = task;
    worker->deployment = deployment_hold(deployment);
    worker->engine = engine;
    INVARIANT(pthread_create(&worker->thread, NULL, run, worker) == 0);
}

Deployment *worker_finish(Worker *worker) {
    pthread_join(worker->thread, NULL);
    Deployment *deployment = worker->deployment;
    deployment_release(deployment);
    worker->deployment = NULL;
    worker->has_ended = false;
    return deployment;
}
