#include "kernels/cuda/runtime/offload.h"

void gpu_copy_strided(Device *device, const StridedCopy *copy, bool to_host) {
    char *to = to_host ? copy->host : copy->device;
    const char *from = to_host ? copy->device : copy->host;
    if (copy->rows == 1) { // A state may be wider than the widest pitch.
        gpu_copy(device, to, from, copy->width, false);
        return;
    }
    GpuDevice *own = gpu_enter_device(device);
    gpu_check(own,
              cudaMemcpy2DAsync(to, to_host ? copy->width : copy->pitch, from,
                                to_host ? copy->pitch : copy->width, copy->width, copy->rows,
                                cudaMemcpyDefault, own->stream),
              "copy blocks");
}

// An event lasts until it has happened, even once it is destroyed.
void gpu_follow(Device *device, Device *leader) {
    GpuDevice *own = gpu_enter_device(device);
    cudaEvent_t event = NULL;
    gpu_check(own, cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "order its copies");
    gpu_check(own, cudaEventRecord(event, ((GpuDevice *)leader)->joint_stream), "order its copies");
    gpu_check(own, cudaStreamWaitEvent(own->stream, event, 0), "order its copies");
    cudaEventDestroy(event);
}

// A failure does the device no harm.
Status gpu_lock_pages(Device *device, void *memory, size_t bytes, Error *error) {
    gpu_enter_device(device);
    cudaError_t result = cudaHostRegister(memory, bytes, cudaHostRegisterPortable);
    return result == cudaSuccess ? STATUS_OK
                                 : error_set(error, STATUS_SYSTEM, "cannot pin host memory: %s",
                                             cudaGetErrorString(result));
}

void gpu_unlock_pages(Device *device, void *memory) {
    gpu_enter_device(device);
    cudaHostUnregister(memory);
}
