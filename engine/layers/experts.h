// The experts' matrices, in each of the ways that files hold them.
#pragma once

#include "engine/layers/weight_loader.h"
#include "engine/load/strides.h"

// Both of the groups, with their biases, and the shared expert if it can be a member.
Status experts_load(WeightLoader *loader, Moe *experts);

// Where matrix `index` lies in a stack that is woven, in which each expert has `parts` of them.
HostTensor experts_unweave(const TensorSpec *spec, const HostTensor *stack, int32_t experts,
                           int32_t parts, int32_t index, Strides *strides);
