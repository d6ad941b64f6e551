#include "kernels/cuda/runtime/virtual_memory.h"

#include <cuda.h>
#include <string.h>

#include "config/base/memory.h"

#define FOR_EACH_FUNCTION(X)                                                                       \
    X(cuGetErrorString)                                                                            \
    X(cuMemAddressReserve)                                                                         \
    X(cuMemAddressFree)                                                                            \
    X(cuMemCreate)                                                                                 \
    X(cuMemRelease)                                                                                \
    X(cuMemMap)                                                                                    \
    X(cuMemUnmap)                                                                                  \
    X(cuMemSetAccess)

struct VirtualMemory {
#define DECLARE(name) __typeof__(name) *(name);
    FOR_EACH_FUNCTION(DECLARE)
};

VirtualMemory *virtual_memory_open(GpuDevice *device) {
    VirtualMemory *driver = memory_allocate(1, sizeof *driver);
#define FIND(name)                                                                                 \
    gpu_check(device,                                                                              \
              cudaGetDriverEntryPointByVersion(#name, (void **)&driver->name, 12000,               \
                                               cudaEnableDefault, NULL),                           \
              "find " #name);
    FOR_EACH_FUNCTION(FIND)
    return driver;
}

// Unlike a failure of queued work, this does the device no harm.
static Status check(GpuDevice *device, CUresult result, size_t bytes, Error *error) {
    if (result == CUDA_SUCCESS) {
        return STATUS_OK;
    }
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        return gpu_lacks_memory(&device->base, bytes, error);
    }
    const char *cause = "an unknown error";
    device->virtual_memory->cuGetErrorString(result, &cause);
    return error_set(error, STATUS_SYSTEM, "the GPU failed to map memory: %s", cause);
}

Status gpu_reserve(Device *device, size_t bytes, char **base, Error *error) {
    GpuDevice *own = gpu_enter_device(device);
    CUdeviceptr address = 0;
    CUresult result =
        own->virtual_memory->cuMemAddressReserve(&address, bytes, BACKEND_GRANULE, 0, 0);
    memcpy(base, &address, sizeof *base);
    return check(own, result, bytes, error);
}

void gpu_unreserve(Device *device, char *base, size_t bytes) {
    gpu_enter_device(device)->virtual_memory->cuMemAddressFree((CUdeviceptr)base, bytes);
}

Status gpu_commit(Device *device, char *address, size_t bytes, Error *error) {
    GpuDevice *own = gpu_enter_device(device);
    const VirtualMemory *driver = own->virtual_memory;
    CUmemLocation card = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->options.index};
    CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = card};
    CUmemGenericAllocationHandle handle;
    TRY(check(own, driver->cuMemCreate(&handle, bytes, &kind, 0), bytes, error));
    CUresult result = driver->cuMemMap((CUdeviceptr)address, bytes, 0, handle, 0);
    if (result == CUDA_SUCCESS) {
        CUmemAccessDesc access = {card, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        result = driver->cuMemSetAccess((CUdeviceptr)address, bytes, &access, 1);
        if (result != CUDA_SUCCESS) {
            driver->cuMemUnmap((CUdeviceptr)address, bytes);
        }
    }
    driver->cuMemRelease(handle); // The memory lasts as long as it is mapped.
    return check(own, result, bytes, error);
}

void gpu_decommit(Device *device, char *address, size_t bytes) {
    gpu_enter_device(device)->virtual_memory->cuMemUnmap((CUdeviceptr)address, bytes);
}
