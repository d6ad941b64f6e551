// Carries out on one model what its scheduler has planned. For the engine's thread.
#pragma once

#include "engine/core/model.h"

void model_step_shift(EngineModel *model, const AuxiliaryWork *auxiliary);
// Queues the forward pass. Returns how many samples are to follow it.
int32_t model_step_forward(EngineModel *model, const Plan *plan, double now);
// Queues the rest of that step. If it has masks, every step before it must have been reported.
void model_step_sample(EngineModel *model, const Plan *plan, int32_t sample_count);
// Waits for the model's oldest step, and makes its events and its outcomes.
Status model_step_report(EngineModel *model, const Plan *plan, Error *error);
// Gives the encoder its turn, while the device may be running a step.
Status model_step_encode(EngineModel *model, const EncoderWork *encoding, double now, Error *error);
