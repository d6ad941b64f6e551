// Ranges of addresses that are given memory piece by piece, through the driver's virtual memory
// management. All but the first are operations of backend.h.
#pragma once

#include "kernels/cuda/runtime/gpu.h"

// Finds the driver's functions. The caller frees them.
VirtualMemory *virtual_memory_open(GpuDevice *device);

__typeof__(device_reserve) gpu_reserve;
__typeof__(device_unreserve) gpu_unreserve;
__typeof__(device_commit) gpu_commit;
__typeof__(device_decommit) gpu_decommit;
