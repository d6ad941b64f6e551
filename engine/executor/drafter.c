// A head's row at a position has the model's hidden state there, and the token after it. So a draft
// begins one position before the step's first row, from the features that op_accept kept.
#include "engine/executor/drafter.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

Status drafter_open(Model *model, Stage *target, const Settings *settings, Drafter **drafter,
                    Error *error) {
    Drafter *opened = memory_allocate(1, sizeof *opened);
    const DraftModel *draft = &opened->draft;
    Status status = draft_open(&opened->draft, model, settings, error);
    if (status != STATUS_OK) {
        drafter_close(opened);
        return status;
    }
    opened->target = target;
    opened->stage = (Stage){
        .architecture = &draft->model->architecture,
        .instance = target->instance,
        .weights = {.first_layer = draft->first_layer, .layer_count = draft->layer_count},
        .keeps_rows = true,
    };
    target->guest = &opened->stage;
    target->guest_bytes = draft->weight_bytes;
    target->keeps_rows = draft_is_head(draft);
    *drafter = opened;
    return STATUS_OK;
}

void drafter_close(Drafter *drafter) {
    if (drafter == NULL) {
        return;
    }
    draft_close(&drafter->draft);
    free(drafter->stage.weights.layers);
    free(drafter->tokens);
    free(drafter->places);
    free(drafter->sequences);
    free(drafter->samples);
    free(drafter->speculation);
    free(drafter);
}

Status drafter_load(Drafter *drafter, Error *error) {
    return draft_load(&drafter->draft, drafter->stage.instance, &drafter->target->weights,
                      &drafter->stage.weights, error);
}

static void tap_features(Drafter *drafter) {
    const DraftHead *head = &drafter->draft.head;
    Stage *target = drafter->target;
    for (int32_t i = 0; i < head->tap_count; i++) {
        drafter->taps[i] = (StageTap){head->taps[i],
                                      {
                                          .input = target->activations.residual,
                                          .input_format = FORMAT_F32,
                                          .width = target->limits.hidden,
                                          .norm = head->tap_norms[i],
                                          .output = drafter->features.rows.view,
                                          .output_format = target->instance->activation_format,
                                          .output_width = drafter->feature_width,
                                          .column = i * target->limits.hidden,
                                      }};
    }
    target->taps = drafter->taps;
    target->tap_count = head->tap_count;
}

static Status prepare_head(Drafter *drafter, Error *error) {
    Instance *instance = drafter->stage.instance;
    const StepLimits *limits = &drafter->target->limits;
    int32_t taps = drafter->draft.head.tap_count;
    drafter->feature_width = MAX(taps, 1) * limits->hidden;
    size_t bytes = format_bytes(instance->activation_format, drafter->feature_width);
    size_t numbers = (size_t)limits->rows * drafter->stage.limits.hidden;
    DraftFeatures *features = &drafter->features;
    features->rows = (ViewRows){drafter->target->activations.normed, bytes};
    TRY(taps > 0 ? instance_allocate(instance, limits->rows * bytes, &features->rows.view, error)
                 : STATUS_OK);
    TRY(instance_allocate(instance, limits->sequences * bytes, &features->by_slot, error));
    TRY(instance_allocate(instance, format_bytes(FORMAT_F32, numbers), &drafter->embedding, error));
    TRY(instance_allocate(instance, format_bytes(instance->activation_format, 2 * numbers),
                          &drafter->pair, error));
    tap_features(drafter);
    return STATUS_OK;
}

Status drafter_prepare(Drafter *drafter, Error *error) {
    int32_t slots = drafter->target->limits.sequences;
    drafter->tokens = memory_allocate(slots, sizeof *drafter->tokens);
    drafter->places = memory_allocate(slots, sizeof *drafter->places);
    drafter->sequences = memory_allocate(slots, sizeof *drafter->sequences);
    drafter->samples = memory_allocate(slots, sizeof *drafter->samples);
    drafter->speculation = memory_allocate(slots, sizeof *drafter->speculation);
    return draft_is_head(&drafter->draft) ? prepare_head(drafter, error) : STATUS_OK;
}

// From activations of the hidden size to the residual.
static void set_residual(const Stage *stage, View input) {
    int32_t hidden = stage->limits.hidden;
    op_copy_rows(stage->instance,
                 &(RowCopy){input, stage->instance->activation_format, hidden,
                            .output = stage->activations.residual, FORMAT_F32, hidden});
}

// Makes the residual a head's first hidden state: of the slots' features, or of the step's rows'.
static void take_features(const Drafter *drafter, bool by_slot) {
    const Stage *stage = &drafter->stage;
    const DraftHead *head = &drafter->draft.head;
    Format format = stage->instance->activation_format;
    View rows = drafter->features.rows.view;
    RowCopy copy = {by_slot ? drafter->features.by_slot : rows,
                    format,
                    drafter->feature_width,
                    by_slot,
                    head->features_norm,
                    rows,
                    format,
                    drafter->feature_width,
                    0};
    if (drafter->draft.method == SPECULATION_MTP) {
        copy.output = stage->activations.residual;
        copy.output_format = FORMAT_F32;
        op_copy_rows(stage->instance, &copy);
        return;
    }
    if (by_slot || head->norms_features) {
        op_copy_rows(stage->instance, &copy);
    }
    op_project(stage->instance, rows, head->projection, ACTIVATION_NONE, stage->activations.normed);
    set_residual(stage, stage->activations.normed);
}

// From a head's hidden state in the residual, and the rows' tokens. Returns its first layer's
// input.
static View begin_head(const Drafter *drafter) {
    const Stage *stage = &drafter->stage;
    const DraftHead *head = &drafter->draft.head;
    Instance *instance = stage->instance;
    View residual = stage->activations.residual;
    View normed = stage->activations.normed;
    int32_t hidden = stage->limits.hidden;
    op_embed(
        instance, stage->weights.embedding,
        &(ResidualUpdate){drafter->embedding, 1, .pads_given = hidden != instance->limits.hidden});
    RowCopy copy = {drafter->embedding,
                    FORMAT_F32,
                    hidden,
                    .norm = head->embedding_norm,
                    drafter->pair,
                    instance->activation_format,
                    2 * hidden};
    op_copy_rows(instance, &copy);
    copy.input = residual;
    copy.norm = head->hidden_norm;
    copy.column = hidden;
    op_copy_rows(instance, &copy);
    if (head->norms_residual) {
        op_copy_rows(instance, &(RowCopy){residual, FORMAT_F32, hidden, .norm = head->hidden_norm,
                                          residual, FORMAT_F32, hidden});
    }
    if (drafter->draft.method == SPECULATION_EAGLE3) {
        return drafter->pair;
    }
    op_project(instance, drafter->pair, head->projection, ACTIVATION_NONE, normed);
    set_residual(stage, normed);
    op_normalize(instance, residual, FORMAT_F32, hidden, &stage->weights.layers[0].mixer_norm,
                 normed);
    return normed;
}

// A draft model has no use for the model's pictures.
static View begin_model(const Stage *stage) {
    const Activations *activations = &stage->activations;
    op_embed(stage->instance, stage->weights.embedding,
             &(ResidualUpdate){activations->residual, (float)stage->architecture->embedding_scale,
                               stage->weights.layers[0].mixer_norm, activations->normed,
                               .pads_given = true});
    return activations->normed;
}

static View begin_pass(const Drafter *drafter) {
    return draft_is_head(&drafter->draft) ? begin_head(drafter) : begin_model(&drafter->stage);
}

static void drafting_pass(void *context) {
    const Drafter *drafter = context;
    stage_run_layers(&drafter->stage, begin_pass(drafter), false);
    if (drafter->draft.head.passes_normed) {
        set_residual(&drafter->stage, drafter->stage.activations.normed);
    }
}

static void following_pass(void *context) {
    const Drafter *drafter = context;
    if (draft_is_head(&drafter->draft)) {
        take_features(drafter, false);
    }
    stage_run_layers(&drafter->stage, begin_pass(drafter), true);
}

void drafter_follow(Drafter *drafter) {
    instance_run(drafter->stage.instance, following_pass, drafter);
}

// Adds a row for the sequence at `index` of the step's batch.
static void add_row(Drafter *drafter, const StepBatch *batch, int32_t index, StepBatch *own) {
    const StepSequence *sequence = &batch->sequences[index];
    const StepSpeculation *speculation = &batch->speculation[index];
    int32_t row = own->row_count++;
    int32_t back = draft_is_head(&drafter->draft);
    int32_t position = sequence->length - sequence->row_count;
    drafter->tokens[row] = batch->tokens[sequence->first_row];
    drafter->places[row] =
        step_text_place(step_place(batch, sequence->first_row, position).time - back);
    StepSequence *first = &drafter->sequences[row];
    *first = *sequence;
    first->first_row = row;
    first->row_count = 1;
    first->length = position + 1 - back;
    first->slack += speculation->draft_count - 1;
    first->adapter = STEP_NO_ADAPTER;
    drafter->samples[row] = (StepSample){.row = row};
    drafter->speculation[row] = (StepSpeculation){speculation->slot, .first_choice = STEP_NO_SAMPLE,
                                                  .lags = speculation->lags};
}

void drafter_draft(Drafter *drafter, const StepBatch *batch) {
    StepBatch own = {drafter->tokens,
                     drafter->places,
                     drafter->sequences,
                     drafter->samples,
                     .speculation = drafter->speculation,
                     .is_draft = true};
    int32_t depth = 0;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        if (batch->speculation[i].draft_count > 0) {
            depth = batch->speculation[i].draft_count;
            add_row(drafter, batch, i, &own);
        }
    }
    own.sequence_count = own.sample_count = own.row_count;
    const Stage *stage = &drafter->stage;
    Instance *instance = stage->instance;
    View logits = drafter->target->logits;
    instance_plan(instance, &own);
    if (draft_is_head(&drafter->draft)) {
        take_features(drafter, true);
    }
    for (int32_t i = 0; i < depth; i++) {
        if (i > 0) {
            op_advance(instance);
        }
        instance_run(instance, drafting_pass, drafter);
        op_project_logits(instance, stage->activations.normed, stage->weights.head, 1, 0,
                          own.row_count, logits);
        op_draft(instance, logits, drafter->draft.vocabulary, drafter->draft.head.ids, i);
    }
}
