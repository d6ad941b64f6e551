#include "kernels/cuda/staging.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/cuda/packing.h"
#include "kernels/fp8.h"

// Returns the scale that the row was divided by, which is 1 unless it is rounded to FP8.
static float convert_row(const HostTensor *tensor, int32_t row, Format format, char *destination) {
    size_t count = tensor->columns;
    const char *source = (const char *)tensor->data + format_bytes(tensor->format, row * count);
    if (tensor->format == format) {
        memcpy(destination, source, format_bytes(format, count));
        return 1;
    }
    float *values = memory_allocate(count, sizeof *values);
    format_unpack(tensor->format, source, count, values);
    float scale = format == FORMAT_FP8 ? fp8_choose_scale(values, tensor->columns) : 1;
    for (size_t i = 0; scale != 1 && i < count; i++) {
        values[i] /= scale;
    }
    format_pack(format, values, count, destination);
    free(values);
    return scale;
}

float stage_fp8_row(const MatrixPart *part, int32_t row, char *destination) {
    float chosen = convert_row(&part->weights, row, FORMAT_FP8, destination);
    return part->to_fp8 ? chosen : fp8_stored_scale(part, row, 0);
}

size_t staged_row_bytes(Format format, int32_t inputs) {
    BlockLayout layout = packing_source(format);
    return (size_t)DIVIDE_UP(inputs, layout.size) * layout.bytes;
}

void stage_row(const MatrixPart *part, int32_t row, Format format, char *destination) {
    float chosen = convert_row(&part->weights, row, format, destination);
    if (format != FORMAT_FP8) {
        return;
    }
    // The codes move apart, last block first, to make room for each block's scale.
    int32_t inputs = part->weights.columns;
    for (int32_t first = (inputs - 1) / PANEL_INPUTS * PANEL_INPUTS; first >= 0;
         first -= PANEL_INPUTS) {
        float scale = part->to_fp8 ? chosen : fp8_stored_scale(part, row, first);
        char *block = destination + staged_row_bytes(format, first);
        memmove(block + sizeof scale, destination + first, MIN(PANEL_INPUTS, inputs - first));
        memcpy(block, &scale, sizeof scale);
    }
}
