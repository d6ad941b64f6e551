// Where the numbers of one of transformers' linear modules lie in a matrix as it was loaded. The
// base's files may have fused, parted or reordered what the adapter's have whole.
#pragma once

#include "engine/architecture/architecture.h"
#include "engine/layers/weight_loader.h"

// The role of the module that holds all of a matrix whose first part is `role`. If there can
// be none, that is `role` itself.
TensorRole placement_joined_role(TensorRole role);

// One part of a matrix, in its module.
typedef struct {
    int32_t module_outputs; // That the module must have.
    int32_t *outputs;       // [output_count] The module's that the part has, in the part's order.
    int32_t output_count;
    int32_t *inputs; // [input_count] Likewise. They are all the module's.
    int32_t input_count;
    bool is_transposed; // The part takes those outputs as its inputs, and gives those inputs.
} Placement;

// The module is the part's own, or the joined one.
Placement placement_of(const Architecture *architecture, const NamedMatrix *named, int32_t part,
                       bool is_joined);
void placement_free(Placement *placement);
