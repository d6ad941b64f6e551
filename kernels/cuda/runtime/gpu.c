#include "kernels/cuda/runtime/gpu.h"

void gpu_fail(GpuDevice *device, const char *action, const char *cause) {
    if (device->status == STATUS_OK) {
        device->status =
            error_set(&device->error, STATUS_SYSTEM, "the GPU failed to %s: %s", action, cause);
    }
}

void gpu_check(GpuDevice *device, cudaError_t result, const char *action) {
    if (result != cudaSuccess) {
        gpu_fail(device, action, cudaGetErrorString(result));
    }
}

Status gpu_status(const GpuDevice *device, Error *error) {
    if (device->status != STATUS_OK) {
        *error = device->error;
    }
    return device->status;
}

GpuDevice *gpu_enter_device(Device *device) {
    gpu_check((GpuDevice *)device, cudaSetDevice(device->options.index), "start");
    return (GpuDevice *)device;
}

Gpu *gpu_enter(Instance *instance) {
    gpu_enter_device(instance->device);
    return (Gpu *)instance;
}

DeviceMemory gpu_memory(Device *device) {
    GpuDevice *own = gpu_enter_device(device);
    DeviceMemory memory = {0};
    gpu_check(own, cudaMemGetInfo(&memory.free, &memory.total), "report its memory");
    return memory;
}

Status gpu_lacks_memory(Device *device, size_t bytes, Error *error) {
    return error_set(error, STATUS_TOO_LARGE, "%s has %zu MiB free, and %zu MiB are needed",
                     device->description, gpu_memory(device).free >> 20, (bytes >> 20) + 1);
}

Status gpu_allocate(Device *device, size_t bytes, void **memory, Error *error) {
    GpuDevice *own = gpu_enter_device(device);
    cudaError_t result = cudaMalloc(memory, bytes);
    if (result == cudaErrorMemoryAllocation) {
        return gpu_lacks_memory(device, bytes, error);
    }
    gpu_check(own, result, "allocate memory");
    return gpu_status(own, error);
}

void gpu_free(Device *device, void *memory) {
    gpu_enter_device(device);
    cudaFree(memory);
}

void gpu_copy(Device *device, void *to, const void *from, size_t bytes, bool waits) {
    GpuDevice *own = gpu_enter_device(device);
    gpu_check(own, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, own->stream), "copy");
    if (waits) {
        gpu_check(own, cudaStreamSynchronize(own->stream), "finish its work");
    }
}

Status gpu_pin(Device *device, size_t bytes, void **memory, Error *error) {
    gpu_enter_device(device);
    cudaError_t result = cudaMallocHost(memory, bytes);
    if (result != cudaSuccess) {
        *memory = NULL;
        return error_set(error, STATUS_SYSTEM, "cannot pin host memory: %s",
                         cudaGetErrorString(result));
    }
    return STATUS_OK;
}

void gpu_unpin(Device *device, void *memory) {
    gpu_enter_device(device);
    cudaFreeHost(memory);
}

Status gpu_finish(Device *device, Error *error) {
    GpuDevice *own = gpu_enter_device(device);
    gpu_check(own, cudaStreamSynchronize(own->stream), "finish its work");
    return gpu_status(own, error);
}
