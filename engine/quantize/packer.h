// Turns tensors into other formats on all cores, and appends them to a file as they are done.
#pragma once

#include "config/base/log.h"
#include "engine/quantize/output.h"
#include "kernels/format.h"

typedef struct {
    HostTensor source;
    Format format;
    int32_t head_size; // Not 0 if pairs of outputs are to be interleaved.
} PackedTensor;

// Each tensor is padded as a GGUF file wants.
Status pack_tensors(const PackedTensor *tensors, size_t count, int32_t threads, const Log *log,
                    Output *output, Error *error);
