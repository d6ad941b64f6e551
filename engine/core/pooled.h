// An input of a pooling model: which of its rows are pooled, and what becomes of its vector.
#pragma once

#include "engine/core/generation.h"

bool pooled_applies(const Generation *generation);

// In an encoder with learned positions, gives all the rows of the input their places.
void pooled_place(const Generation *generation, StepPlace *places);
// The part of the item that is pooled. Its first row is the batch's `first_row`.
StepPool pooled_rows(const Generation *generation, const PlanItem *item, int32_t first_row);

// Gives the generation its result, from one of the pools of the step last waited for. Returns
// false, and gives it none, unless that is finite.
bool pooled_finish(Generation *generation, int32_t pool);
