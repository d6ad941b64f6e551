// A step, over one device or several. Only the last stage samples. Those before it run while the
// step is being planned, each waiting for the one before, so the rest of a step is the same as on a
// single device.
#include "config/base/memory.h"
#include "engine/executor/arena_pages.h"

static Stage *last_stage(const Runner *runner) {
    return &runner->stages[runner->stage_count - 1];
}

void runner_copy_state(Runner *runner, int32_t from_slot, int32_t to_slot) {
    for (Stage *stage = runner->stages; stage <= last_stage(runner); stage++) {
        if (stage->limits.state_size > 0) {
            op_copy_state(stage->instance, from_slot, to_slot);
        }
    }
}

void runner_move_blocks(Runner *runner, const BlockMove *moves, int32_t count) {
    AUTO_FREE BlockMove *own = memory_allocate(count, sizeof *own);
    for (Stage *stage = runner->stages; stage <= last_stage(runner); stage++) {
        for (int32_t i = 0; i < count; i++) {
            own[i] = (BlockMove){arena_page_of(runner, stage, moves[i].from),
                                 arena_page_of(runner, stage, moves[i].to), moves[i].distance};
        }
        if (stage->weights.needs.kv_layers > 0) {
            op_move_blocks(stage->instance, own, count);
        }
    }
}

void runner_relocate(Runner *runner, const Relocation *relocation) {
    AUTO_FREE BlockMove *own = memory_allocate(relocation->count, sizeof *own);
    for (Stage *stage = runner->stages; stage <= last_stage(runner); stage++) {
        for (int32_t i = 0; i < relocation->count; i++) {
            PlacePair pair = relocation->pairs[i];
            own[i] = (BlockMove){arena_page_at(stage, pair.from), arena_page_at(stage, pair.to), 0};
        }
        if (stage->weights.needs.kv_layers > 0) {
            op_move_blocks(stage->instance, own, relocation->count);
        }
    }
}

Status runner_finish(Runner *runner, Error *error) {
    for (Stage *stage = runner->stages; stage <= last_stage(runner); stage++) {
        TRY(device_finish(stage->instance->device, error));
    }
    return STATUS_OK;
}

void runner_join(Runner *runner, bool joins) {
    for (int32_t i = 0; runner->shared != NULL && i < runner->stage_count; i++) {
        device_join(runner->stages[i].instance->device,
                    joins ? runner->shared->stages[i].device : NULL);
    }
}

// Runs a stage that is not the last, and makes its residual the rows of `batch`.
static void hand_over(Runner *runner, Stage *stage, StepBatch *batch) {
    Instance *instance = stage->instance;
    Handover *handover = &runner->handover;
    StepBatch unsampled = arena_pages_of_batch(runner, stage, batch);
    unsampled.sample_count = unsampled.ban_count = unsampled.bias_count = unsampled.pool_count = 0;
    instance_plan(instance, &unsampled);
    stage_forward(stage);
    instance_fence(instance);
    size_t bytes = format_bytes(FORMAT_F32, (size_t)batch->row_count * stage->limits.hidden);
    instance_download(instance, stage->activations.residual, handover->rows, bytes);
    const StepResult *none;
    Error error;
    Status status = instance_wait(instance, &none, &error);
    if (status != STATUS_OK && handover->status == STATUS_OK) {
        handover->status = status;
        handover->error = error;
    }
    batch->tokens = handover->tokens;
    batch->given = handover->rows;
    batch->given_count = batch->row_count;
}

void runner_plan(Runner *runner, const StepBatch *batch) {
    StepBatch passed = *batch;
    Stage *stage = runner->stages;
    for (; stage < last_stage(runner); stage++) {
        hand_over(runner, stage, &passed);
    }
    passed = arena_pages_of_batch(runner, stage, &passed);
    runner->verifies = batch->verifies;
    runner->follows = runner->drafter != NULL && batch->speculation != NULL;
    if (runner->follows && batch->verifies) {
        drafter_draft(runner->drafter, &passed);
    }
    instance_plan(stage->instance, &passed);
}

void runner_set_history(Runner *runner, int32_t slot, const int32_t *tokens, int32_t prompt_count,
                        int32_t count) {
    Instance *instance = last_stage(runner)->instance;
    op_set_history(instance, slot, tokens, prompt_count, count);
}

static bool follows_as_head(const Runner *runner) {
    return runner->follows && draft_is_head(&runner->drafter->draft);
}

void runner_forward(Runner *runner) {
    if (runner->follows && !follows_as_head(runner)) {
        drafter_follow(runner->drafter);
    }
    stage_forward(last_stage(runner));
}

void runner_void_draft(Runner *runner, int32_t sample) {
    op_void_draft(last_stage(runner)->instance, sample);
}

void runner_sample(Runner *runner, int32_t sample_count, const uint32_t *masks,
                   int32_t mask_count) {
    Instance *instance = last_stage(runner)->instance;
    if (mask_count > 0) {
        op_set_masks(instance, masks, mask_count);
    }
    stage_sample(last_stage(runner), sample_count);
    if (follows_as_head(runner)) {
        op_accept(instance, &runner->drafter->features);
        drafter_follow(runner->drafter);
    } else if (runner->verifies) {
        op_accept(instance, NULL);
    }
    instance_fence(instance);
}

Status runner_wait(Runner *runner, const StepResult **results, Error *error) {
    Instance *instance = last_stage(runner)->instance;
    Status status = instance_wait(instance, results, error);
    if (runner->handover.status != STATUS_OK) {
        *error = runner->handover.error;
        return runner->handover.status;
    }
    return status;
}

const float *runner_pooled(const Runner *runner, int32_t pool) {
    const Instance *instance = last_stage(runner)->instance;
    return instance->pooled + (size_t)pool * instance->limits.pooled_width;
}
