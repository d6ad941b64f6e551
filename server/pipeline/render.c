// Writes the reply of a job that pools. A large one takes its tenant's turn in the work pool.
#include "server/base/limits.h"
#include "server/pipeline/job.h"

enum {
    BYTES_A_SECOND = 256 * MEBIBYTE, // About what one thread writes.
    MEDIUM_REPLY_BYTES = 64 * MEBIBYTE,
    SMALL_REPLY_BYTES = 4 * MEBIBYTE,
};

static void write_reply(Job *job) {
    job->protocol->render(job->reply.renderer, &(OutputEvent){OUTPUT_USAGE, .usage = job->usage});
}

static void run_in_pool(uv_work_t *work) {
    Job *job = work->data;
    double began = thread_seconds();
    write_reply(job);
    job->rendering.seconds = thread_seconds() - began;
}

static void on_written(uv_work_t *work, int cancelled) {
    (void)cancelled;
    Job *job = work->data;
    WorkQueue *queue = &job->service->tenancy.work;
    work_queue_finish(queue, &job->rendering.item, job->rendering.seconds);
    job_record(job);
    work_queue_start(queue);
}

static void take_turn(void *owner) {
    Job *job = owner;
    job->rendering.work.data = job;
    uv_queue_work(&job->service->loop, &job->rendering.work, run_in_pool, on_written);
}

static WorkSize size_of(const Job *job, size_t bytes) {
    if (job->service->settings->tenants == NULL || bytes <= SMALL_REPLY_BYTES) {
        return WORK_SMALL;
    }
    return bytes <= MEDIUM_REPLY_BYTES ? WORK_MEDIUM : WORK_LARGE;
}

void job_render(Job *job) {
    size_t bytes = job->protocol->size(job->reply.renderer);
    if (bytes <= LIMIT_SMALL_REPLY_BYTES) {
        write_reply(job);
        job_record(job);
        return;
    }
    WorkQueue *queue = &job->service->tenancy.work;
    job->rendering.item = (WorkItem){
        .owner = job,
        .start = take_turn,
        .account = &job->caller.tenant->work,
        .size = size_of(job, bytes),
        .expected_seconds = (double)bytes / BYTES_A_SECOND,
    };
    work_queue_add(queue, &job->rendering.item);
    work_queue_start(queue);
}
