#include <uv.h>

#include "config/base/numbers.h"
#include "kernels/backend.h"
#include "kernels/self_test.h"

static Status open_kind(DeviceKind kind, const DeviceOptions *options, Device **device,
                        Error *error) {
    switch (kind) {
    case DEVICE_CPU:
        *device = device_open_cpu(options);
        break;
#ifdef PAGODA_CUDA
    case DEVICE_CUDA:
        TRY(device_open_cuda(options, device, error));
        break;
#endif
#ifdef PAGODA_VULKAN
    case DEVICE_VULKAN:
        TRY(device_open_vulkan(options, device, error));
        break;
#endif
    default:
        return error_set(error, STATUS_NOT_FOUND, "this program was built without %s",
                         kind == DEVICE_CUDA ? "CUDA" : "Vulkan");
    }
    (*device)->kind = kind;
    return STATUS_OK;
}

// Drivers vary too much to be trusted unseen, and an integrated GPU may lose to its own CPU.
static Status open_proven_vulkan(const DeviceOptions *options, Device **device, Error *error) {
    DeviceOptions trial = {options->index, MAX(options->rival_threads, options->threads),
                           .kernel_set = options->kernel_set, .needs_hardware = true};
    TRY(open_kind(DEVICE_VULKAN, &trial, device, error));
    Status status = self_test_results(*device, error);
    if (status == STATUS_OK && (*device)->shares_host_memory) {
        status = self_test_speed(*device, error);
    }
    device_release(*device);
    return status == STATUS_OK ? open_kind(DEVICE_VULKAN, options, device, error) : status;
}

// A CUDA driver that is there and fails is an error, since the user will have meant to use it.
static Status open_best(const DeviceOptions *options, const Log *log, Device **device,
                        Error *error) {
    Status status = open_kind(DEVICE_CUDA, options, device, error);
    if (status == STATUS_OK) {
        log_info(log, "using the GPU: found %s", (*device)->description);
    }
    if (status != STATUS_NOT_FOUND) {
        return error_wrap(error, status, "cannot use cuda:%d", options->index);
    }
    Error no_vulkan = {0};
    if (open_proven_vulkan(options, device, &no_vulkan) == STATUS_OK) {
        log_info(log, "using the GPU: %s, and %s passed its self-test", error->message,
                 (*device)->description);
        return STATUS_OK;
    }
    log_info(log, "using the CPU: %s, and %s", error->message, no_vulkan.message);
    return open_kind(DEVICE_CPU, options, device, error);
}

Status device_open(DeviceKind kind, const DeviceOptions *options, const Log *log, Device **device,
                   Error *error) {
    if (kind == DEVICE_AUTO) {
        return open_best(options, log, device, error);
    }
    return error_wrap(error, open_kind(kind, options, device, error), "cannot use %s:%d",
                      kind == DEVICE_CUDA ? "cuda" : "vulkan", options->index);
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

bool device_can_reserve(const Device *device) {
    return device->operations->reserve != NULL;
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
