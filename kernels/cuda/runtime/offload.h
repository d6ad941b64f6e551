// The operations of backend.h that a host tier needs.
#pragma once

#include "kernels/cuda/runtime/gpu.h"

void gpu_copy_strided(Device *device, const StridedCopy *copy, bool to_host);
void gpu_follow(Device *device, Device *leader);
Status gpu_lock_pages(Device *device, void *memory, size_t bytes, Error *error);
void gpu_unlock_pages(Device *device, void *memory);
