// The layers that follow a pooling model's pooled vector.
#pragma once

#include "engine/layers/weight_loader.h"

// All of `head` but its memory between steps.
Status pooling_head_load(WeightLoader *loader, PoolingHead *head);
