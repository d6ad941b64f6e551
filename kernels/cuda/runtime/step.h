// A step's life on the GPU: one upload, a recorded graph where it can be, and a fence.
#pragma once

#include "kernels/cuda/runtime/gpu.h"

// For the limits in `gpu`.
Status gpu_steps_create(Gpu *gpu, Error *error);
void gpu_steps_destroy(Gpu *gpu);

// Operations of backend.h.
void gpu_plan(Instance *instance, const StepBatch *batch);
void gpu_run(Instance *instance, ForwardPass *pass, void *context);
void gpu_set_masks(Instance *instance, const uint32_t *masks, int32_t count);
const int32_t *gpu_drafts(Instance *instance, int32_t slot);
void gpu_void_draft(Instance *instance, int32_t sample);
void gpu_fence(Instance *instance);
Status gpu_wait(Instance *instance, const StepResult **results, Error *error);
