// The operations of backend.h that compute.
#pragma once

#include "kernels/backend.h"

void gpu_add_operations(BackendOperations *operations);
