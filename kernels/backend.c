#include "kernels/backend.h"

static Status open_cuda(const BackendOptions *options, Backend **backend, Error *error) {
#ifdef PAGODA_CUDA
    return backend_open_cuda(options, backend, error);
#else
    (void)options;
    (void)backend;
    return error_set(error, STATUS_NOT_FOUND, "this program was built without CUDA");
#endif
}

Status backend_open(DeviceKind kind, const BackendOptions *options, const Log *log,
                    Backend **backend, Error *error) {
    if (kind == DEVICE_CPU) {
        return backend_open_cpu(options, backend, error);
    }
    Status status = open_cuda(options, backend, error);
    if (kind == DEVICE_AUTO && status == STATUS_NOT_FOUND) {
        log_info(log, "using the CPU: %s", error->message);
        return backend_open_cpu(options, backend, error);
    }
    if (kind == DEVICE_AUTO && status == STATUS_OK) {
        log_info(log, "using the GPU: found %s", (*backend)->description);
    }
    return error_wrap(error, status, "cannot use cuda:%d", options->device_index);
}
