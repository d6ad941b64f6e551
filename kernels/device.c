#include <uv.h>

#include "config/base/numbers.h"
#include "kernels/backend.h"

static Status open_cuda(const DeviceOptions *options, Device **device, Error *error) {
#ifdef PAGODA_CUDA
    return device_open_cuda(options, device, error);
#else
    (void)options;
    (void)device;
    return error_set(error, STATUS_NOT_FOUND, "this program was built without CUDA");
#endif
}

Status device_open(DeviceKind kind, const DeviceOptions *options, const Log *log, Device **device,
                   Error *error) {
    Status status = kind == DEVICE_CPU ? STATUS_OK : open_cuda(options, device, error);
    if (kind == DEVICE_AUTO && status == STATUS_NOT_FOUND) {
        log_info(log, "using the CPU: %s", error->message);
        kind = DEVICE_CPU;
    }
    if (kind == DEVICE_CPU) {
        *device = device_open_cpu(options);
        (*device)->kind = DEVICE_CPU;
        return STATUS_OK;
    }
    if (status == STATUS_OK) {
        (*device)->kind = DEVICE_CUDA;
    }
    if (kind == DEVICE_AUTO && status == STATUS_OK) {
        log_info(log, "using the GPU: found %s", (*device)->description);
    }
    return error_wrap(error, status, "cannot use cuda:%d", options->index);
}

void device_release(Device *device) {
    device->is_released = true;
    if (device->instance_count > 0) {
        return;
    }
    if (device->movable != NULL) {
        movable_close(device);
    }
    device->operations->close(device);
}

DeviceMemory device_memory(Device *device) {
    return device->operations->memory(device);
}

size_t device_host_total(void) {
    size_t limit = uv_get_constrained_memory();
    return MIN(uv_get_total_memory(), limit > 0 ? limit : SIZE_MAX);
}

Status device_reserve(Device *device, size_t bytes, char **base, Error *error) {
    return device->operations->reserve(device, bytes, base, error);
}

void device_unreserve(Device *device, char *base, size_t bytes) {
    device->operations->unreserve(device, base, bytes);
}

Status device_commit(Device *device, char *address, size_t bytes, Error *error) {
    return device->operations->commit(device, address, bytes, error);
}

void device_decommit(Device *device, char *address, size_t bytes) {
    device->operations->decommit(device, address, bytes);
}

Status device_finish(Device *device, Error *error) {
    return device->operations->finish != NULL ? device->operations->finish(device, error)
                                              : STATUS_OK;
}

void device_join(Device *device, Device *leader) {
    if (device->operations->join != NULL) {
        device->operations->join(device, leader);
    }
}
