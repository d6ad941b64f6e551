#include "kernels/backend.h"

Status backend_open_cpu(const BackendOptions *options, Backend **backend, Error *error) {
    return backend_open_reference(options, backend, error);
}
