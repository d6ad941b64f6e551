#include "kernels/cuda/load/staging.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/cuda/layout/packing.h"
#include "kernels/fp8.h"

// Returns the scale that the row was divided by, which is 1 unless it is rounded to FP8.
static float convert_row(const HostTensor *tensor, int32_t row, Format format, char *destination) {
    size_t count = tensor->columns;
    const char *source = tensor_address(tensor, row * count);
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

int32_t staged_block_size(RowForm form) {
    return form.is_bare ? 1 : packing_source(form.format).size;
}

size_t staged_row_bytes(RowForm form, int32_t inputs) {
    BlockLayout layout = packing_source(form.format);
    return form.is_bare ? (size_t)inputs : (size_t)DIVIDE_UP(inputs, layout.size) * layout.bytes;
}

float stage_row(const MatrixPart *part, int32_t row, RowForm form, char *destination) {
    float chosen = convert_row(&part->weights, row, form.format, destination);
    if (form.format != FORMAT_FP8 || form.is_bare) {
        return part->to_fp8 ? chosen : fp8_stored_scale(part, row, 0);
    }
    // The codes move apart, last block first, to make room for each block's scale.
    int32_t inputs = part->weights.columns;
    size_t block_bytes = staged_row_bytes(form, PANEL_INPUTS);
    for (int32_t index = (inputs - 1) / PANEL_INPUTS; index >= 0; index--) {
        int32_t first = index * PANEL_INPUTS;
        float scale = part->to_fp8 ? chosen : fp8_stored_scale(part, row, first);
        char *block = destination + index * block_bytes;
        memmove(block + sizeof scale, destination + first, MIN(PANEL_INPUTS, inputs - first));
        memcpy(block, &scale, sizeof scale);
    }
    return 1;
}
