#pragma once

#include "kernels/backend.h"

// The `sample` operation of the reference backend.
void reference_sample(Backend *backend, int32_t first, int32_t count, View logits);
