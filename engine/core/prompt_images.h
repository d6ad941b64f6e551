// A generation's images: where they stand in its prompt, and which rows of a step they fill.
#pragma once

#include "engine/engine.h"
#include "scheduler/scheduler.h"

// It holds a reference to each. Empty when zeroed.
typedef struct {
    Image **items;
    int32_t count;
    int32_t token;
} PromptImages;

// Fails unless the prompt has a place for each row of the request's images, and no more.
Status prompt_images_check(const GenerationRequest *request, Error *error);
// For a request that has passed. The caller frees the spans, one an image.
ImageSpan *prompt_images_locate(const GenerationRequest *request);

PromptImages prompt_images_retain(const GenerationRequest *request);
void prompt_images_release(PromptImages *images);

// Tells the scheduler which of them have their rows, which may be another generation's doing.
void prompt_images_report(const PromptImages *images, Sequence *sequence);

// Where RoPE takes each of the item's rows to be, its drafts' too, and how far ahead each sees.
void prompt_images_place(const PromptImages *images, const PlanItem *item, StepPlace *places);

// Turns the places among the item's `tokens` into further given rows of `batch`, and copies those
// to `given`, which is [rows][hidden].
void prompt_images_give(const PromptImages *images, const PlanItem *item, int32_t *tokens,
                        float *given, int32_t hidden, StepBatch *batch);
