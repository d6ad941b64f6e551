#include "engine/core/batch.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/core/constraint.h"
#include "engine/core/pooled.h"
#include "kernels/sampling.h"

BatchBuffers batch_buffers_create(const StepLimits *limits, int32_t first_checkpoint) {
    return (BatchBuffers){
        .tokens = memory_allocate(limits->rows, sizeof(int32_t)),
        .places = memory_allocate(limits->rows, sizeof(StepPlace)),
        .sequences = memory_allocate(limits->sequences, sizeof(StepSequence)),
        .samples = memory_allocate(limits->rows, sizeof(StepSample)),
        .bans = memory_allocate(limits->bans, sizeof(int32_t)),
        .biases = memory_allocate(limits->sequences, STEP_MAX_BIASES * sizeof(TokenBias)),
        .pools = memory_allocate(limits->sequences, sizeof(StepPool)),
        .given = memory_allocate(limits->given_rows, limits->hidden * sizeof(float)),
        .hidden = limits->hidden,
        .masked = memory_allocate(limits->sequences, sizeof(MaskedItem)),
        .speculation =
            limits->speculates ? memory_allocate(limits->sequences, sizeof(StepSpeculation)) : NULL,
        .slots = limits->sequences,
        .first_checkpoint = first_checkpoint,
    };
}

void batch_buffers_free(BatchBuffers *buffers) {
    free(buffers->tokens);
    free(buffers->places);
    free(buffers->sequences);
    free(buffers->samples);
    free(buffers->bans);
    free(buffers->biases);
    free(buffers->pools);
    free(buffers->given);
    free(buffers->masked);
    free(buffers->speculation);
}

int32_t batch_score_count(const PlanItem *item) {
    const Sequence *sequence = item->sequence;
    int32_t end = sequence->score_prompt ? MIN(item->end, sequence->prompt_count - 1) : 0;
    return MAX(end - item->first_new, 0);
}

static void add_scores(const BatchBuffers *buffers, StepBatch *batch, const PlanItem *item) {
    const Generation *generation = item->sequence->owner;
    int32_t end = item->first_new + batch_score_count(item);
    for (int32_t position = item->first_new; position < end; position++) {
        buffers->samples[batch->sample_count++] = (StepSample){
            .row = batch->row_count + position - item->start,
            .scored_token = item->sequence->tokens[position + 1],
            .top_logprobs = MAX(generation->top_logprobs, 0),
        };
    }
}

static int32_t draft_token(const BatchBuffers *buffers, const Sequence *sequence, int32_t index) {
    return sequence->proposer != NULL ? sequence->draft_tokens[index]
                                      : STEP_DRAFTED(buffers->slots, sequence->slot, index);
}

// The item's own choice, and one for each of its draft tokens. They share their bans and biases.
static void add_choices(BatchBuffers *buffers, StepBatch *batch, const PlanItem *item) {
    const Generation *generation = item->sequence->owner;
    int32_t output_index = item->end - item->sequence->prompt_count;
    bool has_mask = constraint_applies(generation);
    bool has_bans = output_index < generation->min_tokens && !has_mask;
    int32_t ban_count = has_bans ? generation->stop_token_count : 0;
    int32_t row = batch->row_count + item->end - item->start - 1;
    for (int32_t i = 0; i <= item->draft_count; i++) {
        buffers->samples[batch->sample_count++] = (StepSample){
            .row = row + i,
            .scored_token = STEP_NO_TOKEN,
            .top_logprobs = generation->top_logprobs,
            .slot = item->sequence->slot,
            .output_index = output_index + i,
            .first_ban = batch->ban_count,
            .ban_count = output_index + i < generation->min_tokens ? ban_count : 0,
            .first_bias = batch->bias_count,
            .bias_count = generation->bias_count,
            .has_mask = has_mask,
            .mask_index = buffers->mask_count + (has_mask ? i : 0),
            .sampling = generation->sampling,
            .round = sampling_has_penalties(&generation->sampling) ? i : 0,
            .draft_token = i < item->draft_count ? draft_token(buffers, item->sequence, i) : 0,
        };
    }
    memcpy(&buffers->bans[batch->ban_count], generation->stop_tokens, ban_count * sizeof(int32_t));
    batch->ban_count += ban_count;
    memcpy(&buffers->biases[batch->bias_count], generation->biases,
           generation->bias_count * sizeof(TokenBias));
    batch->bias_count += generation->bias_count;
    if (has_mask) {
        buffers->masked[buffers->masked_count++] =
            (MaskedItem){item->sequence, buffers->mask_count,
                         batch->sample_count - 1 - item->draft_count, item->draft_count};
        buffers->mask_count += 1 + item->draft_count;
    }
}

static void add_rows(const BatchBuffers *buffers, StepBatch *batch, const PlanItem *item) {
    const Sequence *sequence = item->sequence;
    int32_t *tokens = &buffers->tokens[batch->row_count];
    StepSequence *step = &buffers->sequences[batch->sequence_count++];
    *step = (StepSequence){
        .first_row = batch->row_count,
        .row_count = item->end - item->start + item->draft_count,
        .length = item->end + item->draft_count - item->dropped,
        .state_slot = item->state_slot,
        .adapter = sequence->adapter_slot,
        .slack = item->lag,
    };
    for (int32_t group = 0; group < GROUPS_MAX; group++) {
        step->blocks[group] = sequence->tables.of[group].blocks;
    }
    for (int32_t position = item->start; position < item->end; position++) {
        buffers->tokens[batch->row_count++] = position < sequence->known
                                                  ? sequence->tokens[position]
                                                  : STEP_LAST_SAMPLED(sequence->slot);
    }
    for (int32_t i = 0; i < item->draft_count; i++) {
        buffers->tokens[batch->row_count++] = draft_token(buffers, sequence, i);
    }
    const Generation *generation = sequence->owner;
    prompt_images_place(&generation->images, item, &buffers->places[step->first_row]);
    if (pooled_applies(generation)) {
        pooled_place(generation, &buffers->places[step->first_row]);
        buffers->pools[batch->pool_count++] = pooled_rows(generation, item, step->first_row);
    }
    if (sequence->image_count > 0) {
        prompt_images_give(&generation->images, item, tokens, buffers->given, buffers->hidden,
                           batch);
    }
}

// Once the item's choices are in the batch.
static StepSpeculation speculation_of(const StepBatch *batch, const PlanItem *item,
                                      int32_t checkpoint) {
    const Sequence *sequence = item->sequence;
    const Generation *generation = sequence->owner;
    return (StepSpeculation){
        .slot = sequence->slot,
        .draft_count = item->draft_count,
        .first_choice =
            item->chooses ? batch->sample_count - 1 - item->draft_count : STEP_NO_SAMPLE,
        .next_token = item->end < sequence->known ? sequence->tokens[item->end] : 0,
        .checkpoint = checkpoint,
        .lags = item->lag > 0,
        .bans_until = generation->min_tokens,
    };
}

StepBatch batch_build(BatchBuffers *buffers, const Plan *plan) {
    StepBatch batch = {
        .tokens = buffers->tokens,
        .places = buffers->places,
        .sequences = buffers->sequences,
        .samples = buffers->samples,
        .bans = buffers->bans,
        .biases = buffers->biases,
        .given = buffers->given,
        .pools = buffers->pools,
        .speculation = buffers->speculation,
        .verifies = plan->has_drafts,
    };
    int32_t checkpoint = buffers->first_checkpoint;
    buffers->mask_count = buffers->masked_count = 0;
    for (int32_t i = 0; i < plan->item_count; i++) {
        const PlanItem *item = &plan->items[i];
        add_scores(buffers, &batch, item);
        if (item->chooses) {
            add_choices(buffers, &batch, item);
        }
        add_rows(buffers, &batch, item);
        if (buffers->speculation != NULL) {
            buffers->speculation[i] = speculation_of(&batch, item, checkpoint);
            checkpoint += item->draft_count;
        }
    }
    return batch;
}
