// Puts matrices on the device, in the layout that gpu.h describes.
#pragma once

#include "kernels/cuda/gpu.h"

Uploader *uploader_create(Gpu *gpu, int32_t threads);
// Frees the matrices' descriptions too.
void uploader_destroy(Uploader *uploader);

// The operation of backend.h.
Status gpu_load_matrix(Backend *backend, MatrixKind kind, const MatrixPart *parts,
                       int32_t part_count, Matrix **matrix, Error *error);
