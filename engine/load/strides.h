// Matrices whose numbers lie apart: every other row of a tensor, or its transpose.
#pragma once

#include "kernels/quant/format.h"

// In numbers. The columns are 1 apart unless the format is float32 or of 16 bits.
typedef struct {
    size_t row;
    size_t column;
} Strides;

// Copies `count` numbers of a row, from `column` on, to lie together in the same format.
void strides_gather(const HostTensor *matrix, Strides strides, size_t row, size_t column,
                    size_t count, void *together);
