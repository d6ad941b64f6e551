#include "engine/core/model_step.h"

#include <stdlib.h>

#include "engine/executor/adapters.h"
#include "engine/image/vision.h"
#include "kernels/sampling.h"

void model_step_shift(EngineModel *model, const AuxiliaryWork *auxiliary) {
    for (const Shift *shift = auxiliary->shifts; shift < auxiliary->shifts + auxiliary->shift_count;
         shift++) {
        BlockMove *moves = memory_allocate(shift->count, sizeof *moves);
        for (int32_t i = 0; i < shift->count; i++) {
            moves[i] = (BlockMove){shift->pairs[i].from, shift->pairs[i].to, shift->distance};
        }
        runner_move_blocks(&model->parts.runner, moves, shift->count);
        free(moves);
    }
}

// The sequence has a new slot, which knows nothing of it.
static void welcome(Runner *runner, const Sequence *sequence, double now) {
    Generation *generation = sequence->owner;
    tracker_end_wait(generation, now);
    if (sampling_has_penalties(&generation->sampling)) {
        runner_set_history(runner, sequence->slot, sequence->tokens, sequence->prompt_count,
                           sequence->known);
    }
}

static void load_adapters(Runner *runner, const Plan *plan) {
    for (const PlanItem *item = plan->items; item < plan->items + plan->item_count; item++) {
        const Generation *generation = item->sequence->owner;
        if (generation->adapter != NULL) {
            runner_load_adapter(runner, item->sequence->adapter_slot, generation->adapter);
        }
    }
}

int32_t model_step_forward(EngineModel *model, const Plan *plan, double now) {
    Runner *runner = &model->parts.runner;
    StepBatch batch = batch_build(&model->buffers, plan);
    for (int32_t i = 0; i < plan->restore_count; i++) {
        runner_copy_state(runner, plan->restores[i].from, plan->restores[i].to);
    }
    load_adapters(runner, plan);
    runner_plan(runner, &batch);
    for (int32_t i = 0; i < plan->item_count; i++) {
        if (plan->items[i].admitted) {
            welcome(runner, plan->items[i].sequence, now);
        }
    }
    runner_forward(runner);
    return batch.sample_count;
}

// Right behind its step, a copy has the state that was planned, whatever becomes of the sequence.
static void save_states(Runner *runner, const Plan *plan) {
    for (const PlanItem *item = plan->items; item < plan->items + plan->item_count; item++) {
        if (item->save_slot > 0) {
            runner_copy_state(runner, item->state_slot, item->save_slot);
        }
    }
}

static void mask_drafts(EngineModel *model, const MaskedItem *item) {
    Runner *runner = &model->parts.runner;
    const Sequence *sequence = item->sequence;
    const int32_t *drafts = runner->drafter != NULL
                                ? instance_drafts(runner->instance, sequence->slot)
                                : sequence->draft_tokens;
    int32_t count =
        mask_finder_look_ahead(&model->mask_finder, item, drafts, model->buffers.masked_count);
    if (count < item->draft_count) {
        runner_void_draft(runner, item->first_choice + count);
    }
}

void model_step_sample(EngineModel *model, const Plan *plan, int32_t sample_count) {
    const BatchBuffers *buffers = &model->buffers;
    mask_finder_fill(&model->mask_finder, buffers->masked, buffers->masked_count);
    for (int32_t i = 0; i < buffers->masked_count; i++) {
        if (buffers->masked[i].draft_count > 0) {
            mask_drafts(model, &buffers->masked[i]);
        }
    }
    runner_sample(&model->parts.runner, sample_count, model->mask_finder.masks,
                  buffers->mask_count);
    save_states(&model->parts.runner, plan);
}

Status model_step_report(EngineModel *model, const Plan *plan, Error *error) {
    const StepResult *results;
    TRY(runner_wait(&model->parts.runner, &results, error));
    tracker_report(&model->tracker, plan, results, model->outcomes);
    return STATUS_OK;
}

Status model_step_encode(EngineModel *model, const EncoderWork *encoding, double now,
                         Error *error) {
    Generation *generation = encoding->sequence->owner;
    Image *image = generation->images.items[encoding->image];
    tracker_end_wait(generation, now);
    if (image_rows(image) == NULL) { // Or else another choice of its request has seen to it.
        int32_t spent = 0;
        TRY(vision_advance(model->parts.runner.vision, image, encoding->rows, &spent, error));
        scheduler_charge(encoding->sequence, spent);
    }
    prompt_images_report(&generation->images, generation->sequence);
    return STATUS_OK;
}
