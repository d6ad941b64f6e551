#include "engine/core/step_loop.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"
#include "engine/core/model_step.h"
#include "engine/core/mover.h"
#include "engine/core/offloader.h"

static_assert((int)BACKEND_MAX_STEPS_IN_FLIGHT <= SCHEDULER_MAX_STEPS_IN_FLIGHT, "a plan a step");

typedef struct {
    Mailbox *mailbox;
    const Log *log;
    Dispatcher *dispatcher;
    ModelList models;
    MessageList messages;
    Mover mover;
    Offloader *offloader;
    LoadRequest *load; // That has yet to be answered.

    Dispatch steps[BACKEND_MAX_STEPS_IN_FLIGHT]; // A ring of those in flight.
    uint64_t steps_launched;
    uint64_t steps_finished;
    bool has_failed;
    bool is_closing;
} StepLoop;

static int32_t steps_in_flight(const StepLoop *loop) {
    return (int32_t)(loop->steps_launched - loop->steps_finished);
}

static const Dispatch *oldest_step(const StepLoop *loop) {
    return &loop->steps[loop->steps_finished % COUNT_OF(loop->steps)];
}

static void publish(StepLoop *loop) {
    mailbox_publish(loop->mailbox, &loop->models, loop->dispatcher);
}

static void hear_load(StepLoop *loop, LoadRequest *load) {
    EngineModel *model = load->model;
    loop->load = load;
    if (model == NULL) {
        dispatcher_reserve(loop->dispatcher, load->bytes, clock_seconds());
        return;
    }
    model->queue = dispatcher_add(loop->dispatcher, model, &model->limits, model->memory);
    model->tracker.scheduler = dispatcher_scheduler(model->queue);
    model->parts.runner.places = dispatcher_places(model->queue);
    ARRAY_APPEND(&loop->models, model);
}

static void answer_load(StepLoop *loop, Status status) {
    if (status == STATUS_OK && loop->load->model != NULL && loop->models.count > 1) {
        log_info(loop->log, "%zu models share a KV pool of %.2f GiB", loop->models.count,
                 (double)dispatcher_pool_bytes(loop->dispatcher) / RUNNER_GIB);
    }
    loop->load->status = status;
    sem_post(&loop->load->answered);
    loop->load = NULL;
}

// A model is ready once the memory has settled around it.
static bool is_load_met(const StepLoop *loop) {
    return loop->load->model != NULL ? !loop->mover.is_busy
                                     : dispatcher_has_reserved(loop->dispatcher);
}

// A first model is of no use without its pool. Nor is one that would keep others off the device.
static bool fails_load(const StepLoop *loop, const MemoryTransfer *transfer) {
    return transfer->is_for_load || (transfer->kind == TRANSFER_GROW && loop->models.count == 1) ||
           (transfer->kind == TRANSFER_SAVE && loop->load->model != NULL);
}

static void end_transfer(StepLoop *loop) {
    Mover *mover = &loop->mover;
    const MemoryTransfer *transfer = &mover->transfer;
    mover_end(mover);
    dispatcher_end_transfer(loop->dispatcher, mover->status != STATUS_OK, mover->grown,
                            clock_seconds());
    if (mover->status == STATUS_OK) {
        return;
    }
    if (loop->load != NULL && fails_load(loop, transfer)) {
        *loop->load->error = mover->error;
        answer_load(loop, mover->status);
    } else if (transfer->waiter != NULL) {
        tracker_fail_all(&((EngineModel *)transfer->waiter)->tracker, EVENT_NO_MEMORY);
    }
}

static void retire(EngineModel *model) {
    INVARIANT(LIST_EMPTY(&model->tracker.live));
    dispatcher_retire(model->queue);
}

static void end_if_unwanted(const StepLoop *loop, Generation *generation) {
    if (generation->is_live && (loop->has_failed || generation->is_cancelled)) {
        Finish finish = loop->has_failed ? FINISH_FAILED : FINISH_CANCELLED;
        tracker_end(&generation->model->tracker, generation, finish);
    }
    generation_free(generation); // The message's reference.
}

static void handle_message(StepLoop *loop, const Message *message) {
    switch (message->kind) {
    case MESSAGE_SUBMIT:
        tracker_add(&message->generation->model->tracker, message->generation);
        end_if_unwanted(loop, message->generation);
        break;
    case MESSAGE_CANCEL:
        message->generation->is_cancelled = true;
        end_if_unwanted(loop, message->generation);
        break;
    case MESSAGE_SHARE:
        dispatcher_set_share(loop->dispatcher, message->share);
        break;
    case MESSAGE_LOAD:
        hear_load(loop, message->load);
        break;
    case MESSAGE_UNLOAD:
        retire(message->model);
        break;
    case MESSAGE_MOVED:
        end_transfer(loop);
        break;
    case MESSAGE_WAKE:
        break;
    case MESSAGE_CLOSE:
        loop->is_closing = true;
        for (size_t i = 0; i < loop->models.count; i++) {
            retire(loop->models.items[i]);
        }
        break;
    }
}

static void fail(StepLoop *loop, const Error *error) {
    log_error(loop->log, "the device failed: %s", error->message);
    mailbox_report_failure(loop->mailbox, error);
    loop->has_failed = true;
    for (size_t i = 0; i < loop->models.count; i++) {
        tracker_fail_all(&loop->models.items[i]->tracker, EVENT_END);
    }
    // Nothing will run again, so these commits serve only to release the sequences.
    for (; steps_in_flight(loop) > 0; loop->steps_finished++) {
        EngineModel *model = oldest_step(loop)->owner;
        memset(model->outcomes, 0, model->limits.slots * sizeof *model->outcomes);
        dispatcher_commit(loop->dispatcher, model->outcomes, clock_seconds());
    }
}

static void finish_step(StepLoop *loop) {
    EngineModel *model = oldest_step(loop)->owner;
    Error error;
    if (model_step_report(model, oldest_step(loop)->plan, &error) != STATUS_OK) {
        fail(loop, &error);
        return;
    }
    loop->steps_finished++;
    dispatcher_commit(loop->dispatcher, model->outcomes, clock_seconds());
}

static void launch_step(StepLoop *loop, Dispatch step, double now) {
    EngineModel *model = step.owner;
    int32_t sample_count = model_step_forward(model, step.plan, now);
    loop->steps[loop->steps_launched++ % COUNT_OF(loop->steps)] = step;
    // A mask depends on the token before it. The device is busy with this step's forward pass while
    // the host waits for that token and finds the mask, so no sequence is held up.
    while (model->buffers.mask_count > 0 && steps_in_flight(loop) > 1) {
        finish_step(loop);
        publish(loop);
    }
    if (!loop->has_failed) {
        model_step_sample(model, step.plan, sample_count);
    }
}

static void encode(StepLoop *loop, Dispatch next, double now) {
    EngineModel *model = next.owner;
    Error error;
    if (model_step_encode(model, &next.auxiliary->encoding, now, &error) != STATUS_OK) {
        fail(loop, &error);
    } else if (next.plan == NULL) { // Or else the time counts as that step's.
        dispatcher_charge(loop->dispatcher, model->queue, now, clock_seconds());
    }
}

// Returns whether any are still held.
static bool serve_held(StepLoop *loop) {
    bool are_held = false;
    for (size_t i = 0; i < loop->models.count; i++) {
        EngineModel *model = loop->models.items[i];
        if (!LIST_EMPTY(&model->tracker.awaiting)) {
            publish(loop); // The last step's tokens need not wait for these masks.
            mask_finder_serve_held(&model->mask_finder);
            are_held |= !LIST_EMPTY(&model->tracker.awaiting);
        }
    }
    return are_held;
}

static void forget(StepLoop *loop, EngineModel *model) {
    EngineModel **place = loop->models.items;
    while (*place != model) {
        place++;
    }
    *place = loop->models.items[--loop->models.count];
    runner_join(&model->parts.runner, false);
}

// Memory may go only once the queued work is done. If that has failed, the next step will say so.
static void begin_transfer(StepLoop *loop, const MemoryTransfer *transfer) {
    TransferKind kind = transfer->kind;
    if (loop->models.count > 0 &&
        (kind == TRANSFER_EVICT || kind == TRANSFER_FREE || kind == TRANSFER_SHRINK)) {
        runner_finish(&loop->models.items[0]->parts.runner, &(Error){0});
    }
    if (kind == TRANSFER_SHRINK) {
        offloader_make_way(loop->offloader, NULL);
    }
    if (kind == TRANSFER_FREE) {
        forget(loop, transfer->owner);
    }
    mover_begin(&loop->mover, transfer);
}

static void move_memory(StepLoop *loop, const Dispatch *next) {
    for (size_t i = 0; i < next->relocation_count; i++) {
        EngineModel *model = next->relocations[i].owner;
        offloader_make_way(loop->offloader, model);
        runner_relocate(&model->parts.runner, &next->relocations[i]);
    }
    if (next->transfer != NULL) {
        begin_transfer(loop, next->transfer);
    }
}

static void offload(StepLoop *loop) {
    Error error;
    if (offloader_end(loop->offloader, &error) != STATUS_OK && !loop->has_failed) {
        fail(loop, &error);
    }
    offloader_begin(loop->offloader);
}

// Launches a step if it can, and waits for the oldest only when it cannot launch another. So a
// device that takes two always has the next one queued. Returns how long there is nothing to do.
static double advance(StepLoop *loop) {
    offload(loop);
    bool are_held = serve_held(loop);
    double now = clock_seconds();
    Dispatch next = dispatcher_plan(loop->dispatcher, now);
    move_memory(loop, &next);
    publish(loop);
    if (loop->load != NULL && is_load_met(loop)) {
        answer_load(loop, STATUS_OK);
    }
    EngineModel *model = next.owner;
    bool is_busy = model != NULL || steps_in_flight(loop) > 0 || are_held;
    if (model != NULL) {
        model_step_shift(model, next.auxiliary);
    }
    if (next.plan != NULL) {
        launch_step(loop, next, now);
    }
    if (model != NULL && next.auxiliary->encoding.sequence != NULL && !loop->has_failed) {
        encode(loop, next, now);
    }
    offloader_begin(loop->offloader);
    if (steps_in_flight(loop) >= (next.plan != NULL ? model->parts.runner.steps_in_flight : 1)) {
        finish_step(loop);
    }
    return is_busy ? 0 : next.due_at - now;
}

void step_loop_run(Mailbox *mailbox, SharedDevices *shared, const Log *log) {
    StepLoop loop = {
        .mailbox = mailbox,
        .log = log,
        .dispatcher = dispatcher_create(shared->budget),
        .mover = {.shared = shared,
                  .mailbox = mailbox,
                  .log = log,
                  .pinned_bytes = shared->offload_bytes},
    };
    loop.offloader = offloader_open(shared, loop.dispatcher, mailbox, log);
    for (double idle = 0; !loop.is_closing || loop.models.count > 0 || loop.mover.is_busy;
         idle = advance(&loop)) {
        mailbox_receive(mailbox, idle, &loop.messages);
        for (size_t i = 0; i < loop.messages.count; i++) {
            handle_message(&loop, &loop.messages.items[i]);
        }
    }
    offloader_close(loop.offloader);
    mover_close(&loop.mover);
    free(loop.messages.items);
    free(loop.models.items);
    dispatcher_free(loop.dispatcher);
}
