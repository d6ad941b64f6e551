#include "engine/core/step_loop.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/core/batch.h"
#include "engine/core/mask_finder.h"
#include "engine/core/tracker.h"
#include "engine/image/vision.h"
#include "kernels/sampling.h"

static_assert((int)BACKEND_MAX_STEPS_IN_FLIGHT <= SCHEDULER_MAX_STEPS_IN_FLIGHT, "a plan a step");
static_assert((int)GROUPS_MAX <= STEP_MAX_GROUPS, "a table a group");
static_assert((int)GENERATION_MAX_STOP_TOKENS <= RUNNER_BANS_PER_SEQUENCE, "each may be banned");

enum {
    // A snapshot of state may cost a prompt one more step, in which a GPU could have computed about
    // this many rows.
    SNAPSHOT_SPACING = 64,
};

typedef struct {
    Runner *runner;
    Mailbox *mailbox;
    const Log *log;
    Scheduler *scheduler;
    GenerationTracker tracker;
    MaskFinder mask_finder;
    BatchBuffers buffers;
    ItemOutcome *outcomes; // [slots], by item of the plan that is being committed.
    MessageList messages;

    const Plan *plans[BACKEND_MAX_STEPS_IN_FLIGHT]; // A ring of those in flight.
    uint64_t steps_launched;
    uint64_t steps_finished;
    bool has_failed;
    bool is_closing;
} StepLoop;

static int32_t steps_in_flight(const StepLoop *loop) {
    return (int32_t)(loop->steps_launched - loop->steps_finished);
}

static void handle_message(StepLoop *loop, const Message *message) {
    Generation *generation = message->generation;
    switch (message->kind) {
    case MESSAGE_SUBMIT:
        tracker_add(&loop->tracker, generation);
        break;
    case MESSAGE_CANCEL:
        generation->is_cancelled = true;
        break;
    case MESSAGE_POLICY:
        scheduler_set_policy(loop->scheduler, message->tenant, &message->policy);
        return;
    case MESSAGE_CLOSE:
        INVARIANT(LIST_EMPTY(&loop->tracker.live));
        loop->is_closing = true;
        return;
    }
    if (generation->is_live && (loop->has_failed || generation->is_cancelled)) {
        Finish finish = loop->has_failed ? FINISH_FAILED : FINISH_CANCELLED;
        tracker_end(&loop->tracker, generation, finish);
    }
    generation_free(generation); // The message's reference.
}

// The sequence has a new slot, which knows nothing of it.
static void welcome(StepLoop *loop, const Sequence *sequence, double now) {
    Generation *generation = sequence->owner;
    tracker_end_wait(generation, now);
    if (sampling_has_penalties(&generation->sampling)) {
        runner_set_history(loop->runner, sequence->slot, sequence->tokens, sequence->prompt_count,
                           sequence->known);
    }
}

static void fail(StepLoop *loop, const Error *error) {
    log_error(loop->log, "the device failed: %s", error->message);
    mailbox_report_failure(loop->mailbox, error);
    loop->has_failed = true;
    while (!LIST_EMPTY(&loop->tracker.live)) {
        tracker_end(&loop->tracker, LIST_FIRST(&loop->tracker.live), FINISH_FAILED);
    }
    // Nothing will run again, so these commits serve only to release the sequences.
    memset(loop->outcomes, 0, loop->runner->limits.sequences * sizeof *loop->outcomes);
    for (; steps_in_flight(loop) > 0; loop->steps_finished++) {
        scheduler_commit(loop->scheduler, loop->outcomes, clock_seconds());
    }
}

static void publish(StepLoop *loop) {
    mailbox_publish(loop->mailbox, &loop->tracker.events, loop->scheduler);
}

static void finish_step(StepLoop *loop) {
    const StepResult *results;
    Error error;
    if (runner_wait(loop->runner, &results, &error) != STATUS_OK) {
        fail(loop, &error);
        return;
    }
    const Plan *plan = loop->plans[loop->steps_finished++ % COUNT_OF(loop->plans)];
    tracker_report(&loop->tracker, plan, results, loop->outcomes);
    scheduler_commit(loop->scheduler, loop->outcomes, clock_seconds());
}

static void move_blocks(Runner *runner, const Shift *shift) {
    BlockMove *moves = memory_allocate(shift->count, sizeof *moves);
    for (int32_t i = 0; i < shift->count; i++) {
        moves[i] = (BlockMove){shift->pairs[i].from, shift->pairs[i].to, shift->distance};
    }
    runner_move_blocks(runner, moves, shift->count);
    free(moves);
}

// Right behind its step, a copy has the state that was planned, whatever becomes of the sequence.
static void save_states(Runner *runner, const Plan *plan) {
    for (const PlanItem *item = plan->items; item < plan->items + plan->item_count; item++) {
        if (item->save_slot > 0) {
            runner_copy_state(runner, item->state_slot, item->save_slot);
        }
    }
}

static void launch_step(StepLoop *loop, const Plan *plan, double now) {
    BatchBuffers *buffers = &loop->buffers;
    StepBatch batch = batch_build(buffers, plan);
    for (int32_t i = 0; i < plan->restore_count; i++) {
        runner_copy_state(loop->runner, plan->restores[i].from, plan->restores[i].to);
    }
    runner_plan(loop->runner, &batch);
    for (int32_t i = 0; i < plan->item_count; i++) {
        if (plan->items[i].admitted) {
            welcome(loop, plan->items[i].sequence, now);
        }
    }
    runner_forward(loop->runner);
    loop->plans[loop->steps_launched++ % COUNT_OF(loop->plans)] = plan;
    // A mask depends on the token before it. The device is busy with this step's forward pass while
    // the host waits for that token and finds the mask, so no sequence is held up.
    while (buffers->mask_count > 0 && steps_in_flight(loop) > 1) {
        finish_step(loop);
        publish(loop);
    }
    if (!loop->has_failed) {
        mask_finder_fill(&loop->mask_finder, buffers->masked, buffers->mask_count);
        runner_sample(loop->runner, batch.sample_count, loop->mask_finder.masks,
                      buffers->mask_count);
        save_states(loop->runner, plan);
    }
}

// Gives the encoder its turn, while the device may be running a step.
static void encode(StepLoop *loop, const EncoderWork *encoding, double now) {
    Generation *generation = encoding->sequence->owner;
    Image *image = generation->images.items[encoding->image];
    tracker_end_wait(generation, now);
    if (image_rows(image) == NULL) { // Or else another choice of its request has seen to it.
        int32_t spent = 0;
        Error error;
        if (vision_advance(loop->runner->vision, image, encoding->rows, &spent, &error) !=
            STATUS_OK) {
            fail(loop, &error);
            return;
        }
        scheduler_charge(encoding->sequence, spent);
    }
    prompt_images_report(&generation->images, generation->sequence);
}

// Launches a step if it can, and waits for the oldest only when it cannot launch another. So a
// device that takes two always has the next one queued. Returns false if there was nothing to do.
static bool advance(StepLoop *loop) {
    if (!LIST_EMPTY(&loop->tracker.awaiting)) {
        publish(loop); // The last step's tokens need not wait for these masks.
        mask_finder_serve_held(&loop->mask_finder);
    }
    double now = clock_seconds();
    const Plan *plan = scheduler_plan(loop->scheduler, now);
    publish(loop);
    const AuxiliaryWork *auxiliary = scheduler_auxiliary_work(loop->scheduler);
    bool encodes = auxiliary->encoding.sequence != NULL;
    bool is_busy = plan != NULL || encodes || steps_in_flight(loop) > 0 ||
                   !LIST_EMPTY(&loop->tracker.awaiting);
    for (int32_t i = 0; i < auxiliary->shift_count; i++) {
        move_blocks(loop->runner, &auxiliary->shifts[i]);
    }
    if (plan != NULL) {
        launch_step(loop, plan, now);
    }
    if (encodes && !loop->has_failed) {
        encode(loop, &auxiliary->encoding, now);
    }
    if (steps_in_flight(loop) >= (plan != NULL ? loop->runner->steps_in_flight : 1)) {
        finish_step(loop);
    }
    return is_busy;
}

static SchedulerLimits choose_limits(const Runner *runner, const Settings *settings) {
    SchedulerLimits limits = {
        .rows = runner->step_rows,
        .slots = runner->limits.sequences,
        .block_size = runner->limits.block_size,
        .block_count = runner_pool_blocks(runner),
        .more_groups = runner->groups.count - 1,
        .is_shared = runner->is_shared,
        .weight_rows = runner->weight_rows,
        .is_pipelined = runner->steps_in_flight > 1,
        .recomputes_shifts = settings->deterministic,
        .given_rows = runner->limits.given_rows / (1 + runner->stages[0].inner_rows),
        .has_state = runner->state_slots > 0,
        .snapshot_count = MAX(runner->state_slots - runner->limits.sequences, 0),
        .snapshot_spacing = SNAPSHOT_SPACING,
    };
    memcpy(limits.windows, runner->groups.windows, sizeof limits.windows);
    return limits;
}

void step_loop_run(Runner *runner, Mailbox *mailbox, const Settings *settings) {
    SchedulerLimits limits = choose_limits(runner, settings);
    Scheduler *scheduler = scheduler_create(&limits);
    StepLoop loop = {
        .runner = runner,
        .mailbox = mailbox,
        .log = &settings->log,
        .scheduler = scheduler,
        .tracker = {.scheduler = scheduler},
        .buffers = batch_buffers_create(&runner->limits),
        .outcomes = memory_allocate(limits.slots, sizeof *loop.outcomes),
    };
    loop.mask_finder = mask_finder_create(&loop.tracker, &runner->limits);
    for (bool is_busy = false; is_busy || !loop.is_closing; is_busy = advance(&loop)) {
        mailbox_receive(mailbox, !is_busy, &loop.messages);
        for (size_t i = 0; i < loop.messages.count; i++) {
            handle_message(&loop, &loop.messages.items[i]);
        }
    }
    event_list_free(&loop.tracker.events);
    free(loop.messages.items);
    free(loop.outcomes);
    mask_finder_free(&loop.mask_finder);
    batch_buffers_free(&loop.buffers);
    scheduler_free(scheduler);
}
