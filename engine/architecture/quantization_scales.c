// The scales that a checkpoint keeps beside a matrix in FP8.
#include <math.h>
#include <stdio.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/architecture/quantization.h"
#include "kernels/fp8.h"

enum {
    DEFAULT_BLOCK_SIDE = 128, // As in transformers and ModelOpt.
};

// Finds what one scale covers from how many there are.
static Status read_coverage(const Quantization *quantization, const HostTensor *weights,
                            const HostTensor *stored, Fp8Scales *scales, Error *error) {
    Fp8Scales block = {NULL, quantization->block_outputs, quantization->block_inputs};
    if (block.inputs == 0) {
        block.outputs = block.inputs = DEFAULT_BLOCK_SIDE;
    }
    // ModelOpt gives its rows' scales one dimension, and its blocks' four, the last of size 1.
    bool is_modelopt = quantization->method == QUANT_METHOD_MODELOPT;
    const Fp8Scales coverages[] = {
        {NULL, weights->rows, weights->columns}, {NULL, 1, weights->columns}, block};
    for (const Fp8Scales *each = coverages; each < coverages + COUNT_OF(coverages); each++) {
        int64_t rows = DIVIDE_UP(weights->rows, each->outputs);
        int64_t columns = DIVIDE_UP(weights->columns, each->inputs);
        bool is_by_row = each->outputs == 1;
        bool fits = stored->rows == rows && stored->columns == columns;
        if (is_modelopt) {
            fits = is_by_row ? stored->rows == 1 && stored->columns == rows
                             : fits || (stored->rows == rows * columns && stored->columns == 1);
        }
        if (fits) {
            *scales = *each;
            return STATUS_OK;
        }
    }
    return error_set(error, STATUS_INVALID,
                     "tensor %s is %d x %d, which is not one scale for the matrix of %d x %d, for "
                     "each row, or for each block that the configuration gives",
                     stored->name, stored->rows, stored->columns, weights->rows, weights->columns);
}

static Status read_values(const HostTensor *stored, Fp8Scales *scales, Error *error) {
    size_t count = (size_t)stored->rows * stored->columns;
    float *values = memory_allocate(count, sizeof *values);
    scales->values = values;
    format_unpack(stored->format, stored->data, count, values);
    for (size_t i = 0; i < count; i++) {
        if (!isfinite(values[i]) || values[i] < 0) {
            return error_set(error, STATUS_INVALID, "tensor %s holds %g, which is no scale",
                             stored->name, values[i]);
        }
    }
    return STATUS_OK;
}

Status quantization_scales(const Checkpoint *checkpoint, const Quantization *quantization,
                           const HostTensor *weights, Fp8Scales *scales, Error *error) {
    bool is_fp8 = weights->format == FORMAT_FP8;
    if (quantization->method == QUANT_METHOD_NONE) {
        return is_fp8 ? error_set(error, STATUS_INVALID,
                                  "tensor %s is FP8, but config.json has no quantization_config",
                                  weights->name)
                      : STATUS_OK;
    }
    // Despite its name, a weight_scale_inv multiplies the codes, as a weight_scale does.
    char name[160];
    snprintf(name, sizeof name, "%s_scale_inv", weights->name);
    if (!checkpoint_has(checkpoint, name)) {
        snprintf(name, sizeof name, "%s_scale", weights->name);
    }
    if (!is_fp8) {
        return checkpoint_has(checkpoint, name)
                   ? error_set(error, STATUS_INVALID, "tensor %s has scales, but is %s and not FP8",
                               weights->name, format_name(weights->format))
                   : STATUS_OK;
    }
    HostTensor stored;
    TRY(checkpoint_find(checkpoint, name, &stored, error));
    TRY(read_coverage(quantization, weights, &stored, scales, error));
    return read_values(&stored, scales, error);
}

void quantization_dequantize(const MatrixPart *part, float *values) {
    for (int32_t row = 0; row < part->weights.rows; row++) {
        fp8_read_weights(part, row, values + (size_t)row * part->weights.columns);
    }
}
