#include "kernels/cuda/staging.h"

#include <math.h>

#include "config/base/numbers.h"
#include "kernels/cuda/packing.h"

enum {
    CHUNK = 1024,
};

static const char *find_weight(const HostTensor *tensor, int32_t row, size_t column) {
    return (const char *)tensor->data +
           format_bytes(tensor->format, (size_t)row * tensor->columns + column);
}

// Copies `count` weights from `column` on. If their format changes, each is divided by `divisor`.
static void convert(const HostTensor *tensor, int32_t row, size_t column, size_t count,
                    Format format, float divisor, char *destination) {
    if (tensor->format == format) {
        memcpy(destination, find_weight(tensor, row, column), format_bytes(format, count));
        return;
    }
    float values[CHUNK];
    for (size_t done = 0; done < count; done += CHUNK) {
        size_t size = MIN(CHUNK, count - done);
        format_unpack(tensor->format, find_weight(tensor, row, column + done), size, values);
        for (size_t i = 0; i < size; i++) {
            values[i] /= divisor;
        }
        format_pack(format, values, size, destination + format_bytes(format, done));
    }
}

static float choose_scale(const HostTensor *tensor, int32_t row) {
    float values[CHUNK];
    float largest = 0;
    for (int32_t done = 0; done < tensor->columns; done += CHUNK) {
        int32_t size = MIN(CHUNK, tensor->columns - done);
        format_unpack(tensor->format, find_weight(tensor, row, done), size, values);
        for (int32_t i = 0; i < size; i++) {
            largest = MAX(largest, fabsf(values[i]));
        }
    }
    return largest > 0 ? largest / FORMAT_FP8_MAX : 1;
}

static float stored_scale(const MatrixPart *part, int32_t row, int32_t column) {
    const Fp8Scales *scales = &part->scales;
    if (scales->values == NULL) {
        return 1;
    }
    size_t row_blocks = DIVIDE_UP((size_t)part->weights.columns, scales->inputs);
    return scales->values[row / scales->outputs * row_blocks + column / scales->inputs];
}

float stage_fp8_row(const MatrixPart *part, int32_t row, char *destination) {
    float scale = part->to_fp8 ? choose_scale(&part->weights, row) : stored_scale(part, row, 0);
    convert(&part->weights, row, 0, part->weights.columns, FORMAT_FP8, scale, destination);
    return scale;
}

size_t staged_row_bytes(Format format, int32_t inputs) {
    BlockLayout layout = packing_source(format);
    return (size_t)DIVIDE_UP(inputs, layout.size) * layout.bytes;
}

void stage_row(const MatrixPart *part, int32_t row, Format format, char *destination) {
    const HostTensor *tensor = &part->weights;
    if (format != FORMAT_FP8) {
        convert(tensor, row, 0, tensor->columns, format, 1, destination);
        return;
    }
    float chosen = part->to_fp8 ? choose_scale(tensor, row) : 0;
    for (int32_t column = 0; column < tensor->columns; column += PANEL_INPUTS) {
        float scale = part->to_fp8 ? chosen : stored_scale(part, row, column);
        memcpy(destination, &scale, sizeof scale);
        convert(tensor, row, column, MIN(PANEL_INPUTS, tensor->columns - column), format, scale,
                destination + sizeof scale);
        destination += sizeof scale + PANEL_INPUTS;
    }
}
