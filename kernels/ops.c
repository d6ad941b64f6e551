// The operations that are one call to the backend.
#include "kernels/backend.h"
#include "kernels/lora.h"
#include "kernels/profile.h"

void op_load_adapter(Instance *instance, int32_t slot, const void *adapter, size_t bytes) {
    INVARIANT(bytes <= instance->limits.adapter_bytes);
    PROFILE(instance, ACTIVITY_IDLE, (Work){0});
    instance->device->operations->copy(instance->device, lora_slot(instance, slot), adapter, bytes,
                                       true);
    PROFILE(instance, ACTIVITY_LOAD_ADAPTER, work_of_bytes(bytes));
}

void op_copy_state(Instance *instance, int32_t from_slot, int32_t to_slot) {
    size_t size = instance->limits.state_size;
    PROFILE(instance, ACTIVITY_IDLE, (Work){0});
    instance->device->operations->copy(instance->device, instance->state_pool + to_slot * size,
                                       instance->state_pool + from_slot * size,
                                       size * sizeof(float), false);
    PROFILE(instance, ACTIVITY_COPY_STATE, work_of_bytes(2 * size * sizeof(float)));
}

void op_move_blocks(Instance *instance, const BlockMove *moves, int32_t count) {
    PROFILE(instance, ACTIVITY_IDLE, (Work){0});
    instance->operations->move_blocks(instance, moves, count);
    PROFILE(instance, ACTIVITY_MOVE_BLOCKS,
            work_of_moves(moves, count, instance->page_bytes * instance->kv_rows));
}

void op_attend(Instance *instance, const Attention *attention, View output) {
    instance->operations->attend(instance, attention, output);
    PROFILE(instance, ACTIVITY_ATTEND,
            work_of_attention(&instance->limits, profile_batch(instance), attention->layer,
                              attention->is_bidirectional));
}

void op_sum_experts(Instance *instance, View input, const Moe *experts, View output) {
    instance->operations->sum_experts(instance, input, experts, output);
    PROFILE(instance, ACTIVITY_MOE,
            work_of_moe(&instance->limits, *experts->router, experts->gate_up->member,
                        experts->down->member, profile_rows(instance)));
}

void op_add_given(Instance *instance, int32_t offset, View residual) {
    instance->operations->add_given(instance, offset, residual);
    PROFILE(instance, ACTIVITY_EMBED, (Work){0});
}

void op_normalize(Instance *instance, View input, Format format, int32_t width, const Norm *norm,
                  View output) {
    instance->operations->normalize(instance, input, format, width, norm, output);
    PROFILE(instance, ACTIVITY_NORMALIZE,
            work_of_bytes(2 * format_bytes(format, width) * profile_rows(instance)));
}

void op_project_logits(Instance *instance, View input, const Matrix *matrix, float scale,
                       int32_t first, int32_t count, View logits) {
    instance->operations->project_logits(instance, input, matrix, scale, first, count, logits);
    PROFILE(instance, ACTIVITY_LOGITS, work_of_product(*matrix, count));
}

void op_sample(Instance *instance, int32_t first, int32_t count, View logits) {
    instance->operations->sample(instance, first, count, logits);
    PROFILE(instance, ACTIVITY_SAMPLE,
            work_of_bytes(sizeof(float) * instance->limits.vocabulary * count));
}

void op_pool(Instance *instance, View input, const PoolingHead *head) {
    instance->operations->pool(instance, input, head);
    PROFILE(instance, ACTIVITY_POOL, (Work){0});
}

void op_copy_rows(Instance *instance, const RowCopy *copy) {
    instance->operations->copy_rows(instance, copy);
    PROFILE(
        instance, ACTIVITY_NORMALIZE,
        work_of_bytes(2 * format_bytes(copy->input_format, copy->width) * profile_rows(instance)));
}

void op_draft(Instance *instance, View logits, int32_t width, View ids, int32_t index) {
    instance->operations->draft(instance, logits, width, ids, index);
    PROFILE(instance, ACTIVITY_SAMPLE,
            work_of_bytes(sizeof(float) * width * profile_rows(instance)));
}

void op_advance(Instance *instance) {
    instance->operations->advance(instance);
    PROFILE(instance, ACTIVITY_UPLOAD_BATCH, (Work){0});
}

void op_void_draft(Instance *instance, int32_t sample) {
    instance->operations->void_draft(instance, sample);
}

void op_accept(Instance *instance, const DraftFeatures *features) {
    instance->operations->accept(instance, features);
    PROFILE(instance, ACTIVITY_SAMPLE, (Work){0});
}

void op_set_history(Instance *instance, int32_t slot, const int32_t *tokens, int32_t prompt_count,
                    int32_t count) {
    instance->operations->set_history(instance, slot, tokens, prompt_count, count);
    PROFILE(instance, ACTIVITY_UPLOAD_HISTORY, work_of_bytes(sizeof *tokens * count));
}

void op_set_masks(Instance *instance, const uint32_t *masks, int32_t count) {
    INVARIANT(count <= instance->limits.sequences);
    PROFILE(instance, ACTIVITY_IDLE, (Work){0}); // The host has waited for the step before.
    instance->operations->set_masks(instance, masks, count);
    PROFILE(instance, ACTIVITY_UPLOAD_MASKS,
            work_of_bytes(sizeof *masks * STEP_MASK_WORDS(instance->limits.vocabulary) * count));
}
