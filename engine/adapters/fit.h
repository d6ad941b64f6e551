// Fits an adapter's modules to a model's matrices, by the names in its family's tables.
#pragma once

#include "engine/adapters/peft.h"
#include "engine/models/weights.h"

// A run of a model's layers, and the instance that has them.
typedef struct {
    const Architecture *architecture;
    const Instance *instance;
    const Weights *weights;
} AdapterBase;

// The size of a slot that holds any adapter of at most that rank.
size_t fit_slot_bytes(const AdapterBase *base, int32_t rank);

// Fills the empty `adapter`, as kernels/lora.h lays it out, and marks the modules that it takes.
Status fit_adapter(const AdapterBase *base, Peft *peft, Bytes *adapter, Error *error);

// Once every run has had its own: refuses a tensor that none took, if it would change a result.
Status fit_check_rest(const Peft *peft, bool takes_images, Error *error);
