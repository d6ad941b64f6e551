// Runs a draft model or a head. Its layers are guests of the model's one stage: they have rows of
// the same KV pool, and so share the model's blocks, prefix cache and place in memory.
//
// A step that has drafts begins with a pass of the drafter for each of their tokens. In every step
// the drafter also *follows*: it stores the KV of the step's own rows.
#pragma once

#include "engine/executor/stage.h"
#include "engine/spec_decode/draft.h"

typedef struct {
    DraftModel draft;
    Stage stage;
    Stage *target;

    // A head's.
    DraftFeatures features;
    int32_t feature_width;
    StageTap taps[DRAFT_MAX_TAPS];
    View embedding; // [rows][hidden] float32
    View pair;      // [rows][2 * hidden] activations

    // For a batch of its own.
    int32_t *tokens;
    StepPlace *places;
    StepSequence *sequences;
    StepSample *samples;
    StepSpeculation *speculation;
} Drafter;

// In this order. `target` is the model's stage, and the last two follow its own loading and
// preparing.
Status drafter_open(Model *model, Stage *target, const Settings *settings, Drafter **drafter,
                    Error *error);
Status drafter_load(Drafter *drafter, Error *error);
Status drafter_prepare(Drafter *drafter, Error *error);
void drafter_close(Drafter *drafter);

// Before `batch`, which verifies, is planned. Every draft in it has the same count of tokens.
void drafter_draft(Drafter *drafter, const StepBatch *batch);
// A draft model follows before the model's forward pass, and a head after op_accept.
void drafter_follow(Drafter *drafter);
