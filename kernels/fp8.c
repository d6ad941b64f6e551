#include "kernels/fp8.h"

#include <math.h>

#include "config/base/numbers.h"

void fp8_round_row(float *values, int32_t count) {
    float largest = 0;
    for (int32_t i = 0; i < count; i++) {
        largest = MAX(largest, fabsf(values[i]));
    }
    float scale = largest > 0 ? largest / FORMAT_FP8_MAX : 1;
    for (int32_t i = 0; i < count; i++) {
        float level = values[i] / scale;
        uint8_t code = 0;
        format_pack(FORMAT_FP8, &level, 1, &code);
        format_unpack(FORMAT_FP8, &code, 1, &level);
        values[i] = level * scale;
    }
}

static void apply_scales(const Fp8Scales *scales, int32_t output, int32_t inputs, float *weights) {
    int32_t width = MIN(scales->inputs, inputs);
    const float *scale =
        scales->values + (size_t)(output / scales->outputs) * DIVIDE_UP(inputs, width);
    for (int32_t first = 0; first < inputs; first += width, scale++) {
        for (int32_t i = first; i < MIN(first + width, inputs); i++) {
            weights[i] *= *scale;
        }
    }
}

void fp8_read_weights(const MatrixPart *part, int32_t output, float *weights) {
    const HostTensor *tensor = &part->weights;
    size_t start = format_bytes(tensor->format, (size_t)output * tensor->columns);
    format_unpack(tensor->format, (const char *)tensor->data + start, tensor->columns, weights);
    if (part->to_fp8) {
        fp8_round_row(weights, tensor->columns);
    } else if (part->scales.values != NULL) {
        apply_scales(&part->scales, output, tensor->columns, weights);
    }
}
