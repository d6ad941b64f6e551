#include "kernels/fp8.h"

#include <math.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

float fp8_choose_scale(const float *values, int32_t count) {
    float largest = 0;
    for (int32_t i = 0; i < count; i++) {
        largest = MAX(largest, fabsf(values[i]));
    }
    return largest > 0 ? largest / FORMAT_FP8_MAX : 1;
}

float fp8_stored_scale(const MatrixPart *part, int32_t output, int32_t input) {
    const Fp8Scales *scales = &part->scales;
    if (scales->values == NULL) {
        return 1;
    }
    size_t row_blocks = DIVIDE_UP((size_t)part->weights.columns, scales->inputs);
    return scales->values[output / scales->outputs * row_blocks + input / scales->inputs];
}

void fp8_round_row(float *values, int32_t count) {
    float scale = fp8_choose_scale(values, count);
    for (int32_t i = 0; i < count; i++) {
        float level = values[i] / scale;
        uint8_t code = 0;
        format_pack(FORMAT_FP8, &level, 1, &code);
        format_unpack(FORMAT_FP8, &code, 1, &level);
        values[i] = level * scale;
    }
}

static void apply_scales(const MatrixPart *part, int32_t output, float *weights) {
    int32_t inputs = part->weights.columns;
    for (int32_t first = 0; first < inputs; first += BACKEND_FP8_BLOCK_UNIT) {
        float scale = fp8_stored_scale(part, output, first);
        for (int32_t i = first; i < MIN(first + BACKEND_FP8_BLOCK_UNIT, inputs); i++) {
            weights[i] *= scale;
        }
    }
}

static void restore_order(const int32_t *order, size_t count, float *weights) {
    float *stored = memory_copy(weights, count, sizeof *weights);
    for (size_t i = 0; i < count; i++) {
        weights[order[i]] = stored[i];
    }
    free(stored);
}

void fp8_read_weights(const MatrixPart *part, int32_t output, float *weights) {
    const HostTensor *tensor = &part->weights;
    size_t count = tensor->columns;
    format_unpack(tensor->format, tensor_address(tensor, output * count), count, weights);
    if (part->to_fp8) {
        fp8_round_row(weights, tensor->columns);
    } else if (part->scales.values != NULL) {
        apply_scales(part, output, weights);
    } else if (part->input_order != NULL) {
        restore_order(part->input_order, count, weights);
    }
}
