#include "engine/core/step_loop.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"
#include "engine/core/model_step.h"

static_assert((int)BACKEND_MAX_STEPS_IN_FLIGHT <= SCHEDULER_MAX_STEPS_IN_FLIGHT, "a plan a step");

typedef struct {
    Mailbox *mailbox;
    const Log *log;
    Dispatcher *dispatcher;
    ModelList models;
    MessageList messages;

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

static void add_model(StepLoop *loop, EngineModel *model) {
    model->queue = dispatcher_add(loop->dispatcher, model, &model->limits);
    model->tracker.scheduler = dispatcher_scheduler(model->queue);
    ARRAY_APPEND(&loop->models, model);
}

static void remove_unloaded(StepLoop *loop) {
    for (size_t i = loop->models.count; i-- > 0;) {
        EngineModel *model = loop->models.items[i];
        if ((model->is_unloaded || loop->is_closing) && dispatcher_is_drained(model->queue)) {
            loop->models.items[i] = loop->models.items[--loop->models.count];
            dispatcher_remove(loop->dispatcher, model->queue);
            engine_model_free(model);
        }
    }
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
    case MESSAGE_ADD:
        add_model(loop, message->model);
        break;
    case MESSAGE_REMOVE:
        INVARIANT(LIST_EMPTY(&message->model->tracker.live));
        message->model->is_unloaded = true;
        break;
    case MESSAGE_CLOSE:
        loop->is_closing = true;
        break;
    }
}

static void fail_generations(EngineModel *model) {
    while (!LIST_EMPTY(&model->tracker.live)) {
        tracker_end(&model->tracker, LIST_FIRST(&model->tracker.live), FINISH_FAILED);
    }
}

static void fail(StepLoop *loop, const Error *error) {
    log_error(loop->log, "the device failed: %s", error->message);
    mailbox_report_failure(loop->mailbox, error);
    loop->has_failed = true;
    for (size_t i = 0; i < loop->models.count; i++) {
        fail_generations(loop->models.items[i]);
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

// Launches a step if it can, and waits for the oldest only when it cannot launch another. So a
// device that takes two always has the next one queued. Returns false if there was nothing to do.
static bool advance(StepLoop *loop) {
    bool are_held = serve_held(loop);
    double now = clock_seconds();
    Dispatch next = dispatcher_plan(loop->dispatcher, now);
    publish(loop);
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
    if (steps_in_flight(loop) >= (next.plan != NULL ? model->parts.runner.steps_in_flight : 1)) {
        finish_step(loop);
    }
    remove_unloaded(loop);
    return is_busy;
}

void step_loop_run(Mailbox *mailbox, const Log *log) {
    StepLoop loop = {.mailbox = mailbox, .log = log, .dispatcher = dispatcher_create()};
    for (bool is_busy = false; is_busy || !loop.is_closing; is_busy = advance(&loop)) {
        mailbox_receive(mailbox, !is_busy, &loop.messages);
        for (size_t i = 0; i < loop.messages.count; i++) {
            handle_message(&loop, &loop.messages.items[i]);
        }
    }
    free(loop.messages.items);
    free(loop.models.items);
    dispatcher_free(loop.dispatcher);
}
