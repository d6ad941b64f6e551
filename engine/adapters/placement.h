// Where the numbers of one of transformers' linear modules lie in a matrix as it was loaded. The
// base's files may have fused, parted or reordered what the adapter's have whole.
#pragma once

#include "engine/architecture/architecture.h"
#include "engine/layers/weight_loader.h"

// The role of the module that holds all the parts of a matrix whose first is `role`. If there can
// be none, that is `role` itself.
TensorRole placement_joined_role(TensorRole role);

// One part of a matrix, and the module that it comes from: its own, or the joined one.
typedef struct {
    const Architecture *architecture;
    const NamedMatrix *named;
    int32_t part;
    bool is_joined;
} Placement;

// For each output of the part, and each input, that of the module. The caller frees them.
int32_t *placement_outputs(const Placement *placement);
int32_t *placement_inputs(const Placement *placement);
