// Chooses how Hopper's matrix kernel cuts up a product. The choice depends on the shapes alone,
// never on a timing, so equal batches give equal bits.
#pragma once

#include "kernels/cuda/launch.h"

// The numbers that split sums can take, however few rows a step may have.
size_t tiling_split_capacity(const Gpu *gpu);

Tiling tiling_choose(const Gpu *gpu, const Matmul *matmul);

// Of a bank's tiles, where a member has `mean` rows on average and never more than `most`.
int32_t tiling_bank_rows(const Gpu *gpu, double mean, int32_t most);
