// Turns tensors into other formats on all cores, and appends them to a file as they are done.
#pragma once

#include "config/base/log.h"
#include "engine/load/gguf_tensors.h"
#include "engine/load/strides.h"
#include "engine/quantize/output.h"
#include "kernels/linear_attention.h"

// Puts linear attention's heads in the order of LinearLayout.is_tiled.
typedef struct {
    const LinearShape *shape; // NULL if nothing moves.
    int32_t size;             // The last rows or columns are a run of this many for each head.
    bool moves_columns;
} HeadTiling;

typedef struct {
    TensorName name;
    Format format;
    int32_t matrices;  // That its rows make up, one after another.
    int32_t head_size; // Not 0 if pairs of outputs are to be interleaved.
    Strides strides;   // Of every piece, or zeros if they are dense.
    HeadTiling tiling;
    HostTensor *pieces; // Its rows, in order. They are all of one shape.
    size_t piece_count;
    size_t piece_capacity;
    float *computed; // A piece's data, if no file has it.
} PackedTensor;

// Its name, format and shape, with no data.
HostTensor packed_listing(const PackedTensor *tensor);

// Each tensor is padded as a GGUF file wants.
Status pack_tensors(const PackedTensor *tensors, size_t count, int32_t threads, const Log *log,
                    Output *output, Error *error);
