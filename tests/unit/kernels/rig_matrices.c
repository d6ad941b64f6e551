// The rig's random matrices, and how closely a backend can multiply by them.
#include <math.h>

#include "kernels/fp8.h"
#include "kernels/quant/block.h"
#include "tests/unit/kernels/rig.h"

// At an odd address, as a file may hold it.
static HostTensor tensor_of(Format format, const float *values, int32_t rows, int32_t columns) {
    size_t count = (size_t)rows * columns;
    char *memory = memory_allocate(format_bytes(format, count) + 1, 1);
    format_pack(format, values, count, memory + 1);
    return (HostTensor){"tensor", format, rows, columns, memory + 1};
}

static void tensor_free(const HostTensor *tensor) {
    if (tensor->data != NULL) {
        free((char *)tensor->data - 1);
    }
}

// Gives a block of random bits the scale at which its weights' deviation is near `deviation`.
static void scale_block(const BlockLayout *layout, float deviation, uint8_t *packed) {
    float weights[BLOCK_MAX_SIZE];
    Block block;
    block_write_scale(layout->scale_kind, 1, packed);
    block_decode(layout, packed, &block);
    block_dequantize(layout, &block, weights);
    float squares = 1;
    for (int i = 0; i < layout->size; i++) {
        squares += weights[i] * weights[i];
    }
    block_write_scale(layout->scale_kind, deviation / sqrtf(squares / layout->size), packed);
}

// Every bit is random, but that the scales keep the weights' variance near that of numbers between
// -size and size. They have both signs.
static void random_block(Rig *rig, const BlockLayout *layout, float size, uint8_t *packed) {
    for (int i = 0; i < layout->bytes; i++) {
        packed[i] = (uint8_t)rig_random(rig, 256);
    }
    float unit = size * (float)(512 + rig_random(rig, 512)) / (rig_random(rig, 2) ? 768 : -768);
    if (layout->scale_kind == SCALE_POWER || layout->zero_point_offset > 0 ||
        block_has_lattice(layout)) {
        if (layout->zero_point_offset > 0) {
            int zero = layout->codes.zero;
            packed[layout->zero_point_offset] = (uint8_t)((int)rig_random(rig, 2 * zero) - zero);
        }
        scale_block(layout,
                    (layout->scale_kind == SCALE_POWER ? M_SQRT2 * fabsf(unit) : unit) / sqrtf(3),
                    packed);
        return;
    }
    Block block;
    block_decode(layout, packed, &block);
    if (layout->has_fp8_subs) {
        block.scale = size / 12;
        for (int group = 0; group < block_groups(layout); group++) {
            block.sub_scales[group] =
                (int8_t)(group == 0 ? rig_random(rig, 0x40) : 0x30 + rig_random(rig, 0x14));
        }
        block_encode(layout, &block, packed);
        return;
    }
    float highest = (float)block_level(layout, (1 << bit_array_width(&layout->codes)) - 1);
    if (block_has_subs(layout)) {
        unit *= sqrtf(3) / (float)((1 << bit_array_width(&layout->subs)) - 1 - layout->subs.zero);
    }
    block.scale = unit / highest;
    block.min_scale = block_has_subs(layout) ? unit / 2 : -unit / 2;
    block_encode(layout, &block, packed);
}

static HostTensor random_tensor(Rig *rig, Format format, int32_t rows, int32_t columns,
                                float size) {
    if (format_is_quantized(format)) {
        const BlockLayout *layout = block_layout(format);
        size_t bytes = format_bytes(format, (size_t)rows * columns);
        uint8_t *memory = memory_allocate(bytes + 1, 1);
        for (size_t done = 0; done < bytes; done += layout->bytes) {
            random_block(rig, layout, size, memory + 1 + done);
        }
        return (HostTensor){"tensor", format, rows, columns, memory + 1};
    }
    float *values = rig_uniform(rig, (size_t)rows * columns, -size, size);
    HostTensor tensor = tensor_of(format, values, rows, columns);
    free(values);
    return tensor;
}

// Outputs differ in size, and the fourth is all zero.
static HostTensor tensor_to_round(Rig *rig, Format format, int32_t rows, int32_t columns,
                                  float size) {
    float *values = rig_uniform(rig, (size_t)rows * columns, -size, size);
    for (size_t i = 0; i < (size_t)rows * columns; i++) {
        size_t row = i / columns;
        values[i] *= row == 3 ? 0 : row % 3 == 1 ? 0.25f : 1;
    }
    HostTensor tensor = tensor_of(format, values, rows, columns);
    free(values);
    return tensor;
}

static Fp8Scales random_scales(Rig *rig, Fp8Kind kind, int32_t outputs, int32_t inputs,
                               float size) {
    const Fp8Scales blocks[FP8_ON_LOADING + 1] = {
        [FP8_BY_TENSOR] = {NULL, outputs, inputs},
        [FP8_BY_OUTPUT] = {NULL, 1, inputs},
        [FP8_BY_BLOCK] = {NULL, 128, 128},
        [FP8_BY_FLAT_BLOCK] = {NULL, 24, 256},
    };
    Fp8Scales scales = blocks[kind];
    if (scales.outputs == 0) {
        return scales;
    }
    int32_t count = DIVIDE_UP(outputs, scales.outputs) * DIVIDE_UP(inputs, scales.inputs);
    float *values = rig_uniform(rig, count, 0.5f, 1.25f);
    for (int32_t i = 0; i < count; i++) {
        values[i] *= size / FORMAT_FP8_MAX;
    }
    values[count / 2] *= count < 6; // A block of zeros may have this scale.
    scales.values = values;
    return scales;
}

static Format part_format(const MatrixShape *shape, int32_t part) {
    return shape->formats[part] != 0 ? shape->formats[part] : shape->formats[0];
}

static float weight_size(const MatrixShape *shape) {
    return 3 / sqrtf((float)shape->inputs);
}

static HostTensor random_weights(Rig *rig, const MatrixShape *shape, int32_t part, int32_t rows) {
    float size = weight_size(shape);
    switch (shape->fp8[part]) {
    case FP8_NONE:
        return random_tensor(rig, part_format(shape, part), rows, shape->inputs, size);
    case FP8_ON_LOADING:
        return tensor_to_round(rig, part_format(shape, part), rows, shape->inputs, size);
    case FP8_UNSCALED:
        return random_tensor(rig, FORMAT_FP8, rows, shape->inputs, size);
    default:
        return random_tensor(rig, FORMAT_FP8, rows, shape->inputs, FORMAT_FP8_MAX);
    }
}

// Of the rows of `weights` from `first_row` on.
static MatrixPart part_of(Rig *rig, const MatrixShape *shape, int32_t part, HostTensor weights,
                          size_t first_row) {
    weights.rows = shape->outputs[part];
    weights.data =
        (const char *)weights.data + format_bytes(weights.format, first_row * weights.columns);
    return (MatrixPart){
        .weights = weights,
        .scales =
            random_scales(rig, shape->fp8[part], weights.rows, shape->inputs, weight_size(shape)),
        .to_fp8 = shape->fp8[part] == FP8_ON_LOADING,
    };
}

// Gives the quantised parts of one matrix the same random order. The caller frees it.
static int32_t *reorder(Rig *rig, const MatrixShape *shape, MatrixPart *parts, int32_t count) {
    int32_t *order = rig->reorders_inputs ? memory_allocate(shape->inputs, sizeof *order) : NULL;
    for (int32_t i = 0; order != NULL && i < shape->inputs; i++) {
        uint32_t other = rig_random(rig, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    for (int32_t i = 0; i < count; i++) {
        parts[i].input_order = format_is_quantized(parts[i].weights.format) ? order : NULL;
    }
    return order;
}

static Matrix *load_and_free(Rig *rig, MatrixKind kind, const MatrixPart *parts, int32_t count) {
    Error error = {0};
    Matrix *matrix = NULL;
    MUST(rig, instance_load_matrix(rig->instance, kind, parts, count, &matrix, &error), error);
    for (int32_t i = 0; i < count; i++) {
        tensor_free(&parts[i].weights);
        tensor_free(&parts[i].bias);
        free((float *)parts[i].scales.values);
    }
    return matrix;
}

Matrix *rig_random_matrix(Rig *rig, const MatrixShape *shape) {
    MatrixPart parts[COUNT_OF(shape->outputs)] = {0};
    int32_t count = 0;
    for (; count < (int32_t)COUNT_OF(parts) && shape->outputs[count] > 0; count++) {
        int32_t outputs = shape->outputs[count];
        Format format = part_format(shape, count);
        parts[count] = part_of(rig, shape, count, random_weights(rig, shape, count, outputs), 0);
        if (shape->biased[count]) {
            Format bias_format = format_is_quantized(format) ? FORMAT_F32 : format;
            parts[count].bias = random_tensor(rig, bias_format, 1, outputs, 0.5f);
        }
    }
    int32_t *order = reorder(rig, shape, parts, count);
    Matrix *matrix = load_and_free(rig, shape->kind, parts, count);
    free(order);
    return matrix;
}

// Each matrix begins one row further down the same tensor. That makes every output of one differ
// from the same output of another, without drawing billions of numbers.
MatrixGroup *rig_random_group(Rig *rig, const MatrixShape *shape, int32_t count) {
    int32_t part_count = shape->kind == MATRIX_GATE_UP ? 2 : 1;
    HostTensor tensors[2] = {0};
    HostTensor biases[2] = {0};
    for (int32_t part = 0; part < part_count; part++) {
        tensors[part] = random_weights(rig, shape, part, shape->outputs[part] + count - 1);
        if (shape->biased[part]) {
            biases[part] = random_tensor(rig, FORMAT_BF16, count, shape->outputs[part], 0.5f);
        }
    }
    int32_t total = count * part_count;
    MatrixPart *parts = memory_allocate(total, sizeof *parts);
    for (int32_t i = 0; i < total; i++) {
        parts[i] = part_of(rig, shape, i % part_count, tensors[i % part_count], i / part_count);
        HostTensor bias = biases[i % part_count];
        if (bias.data != NULL) {
            size_t offset = format_bytes(bias.format, (size_t)i / part_count * bias.columns);
            parts[i].bias = (HostTensor){bias.name, bias.format, 1, bias.columns,
                                         (const char *)bias.data + offset};
        }
    }
    for (int32_t i = 0; i < total; i += part_count) {
        reorder(rig, shape, parts + i, part_count);
    }
    Error error = {0};
    MatrixGroup *group = NULL;
    MUST(rig,
         instance_load_matrix_group(rig->instance, shape->kind, parts, part_count, count, &group,
                                    &error),
         error);
    for (int32_t i = 0; i < total; i++) {
        free((float *)parts[i].scales.values);
        free(i % part_count == 0 ? (int32_t *)parts[i].input_order : NULL);
    }
    free(parts);
    for (int32_t part = 0; part < part_count; part++) {
        tensor_free(&tensors[part]);
        tensor_free(&biases[part]);
    }
    return group;
}

static bool is_quantized(const MatrixShape *shape) {
    return format_is_quantized(shape->formats[0]) || format_is_quantized(shape->formats[1]) ||
           format_is_quantized(shape->formats[2]);
}

static bool has_fp8(const MatrixShape *shape) {
    return shape->fp8[0] != FP8_NONE || shape->fp8[1] != FP8_NONE || shape->fp8[2] != FP8_NONE;
}

static bool has_blocks(const MatrixShape *shape, size_t part) {
    return (shape->fp8[part] == FP8_BY_BLOCK && shape->inputs > 128) ||
           (shape->fp8[part] == FP8_BY_FLAT_BLOCK && shape->inputs > 256);
}

bool rig_rounds_inputs(const Rig *rig, const MatrixShape *shape) {
    bool rounds = rig->instance->device->rounds_inputs_to_fp8 && shape->inputs % 16 == 0;
    for (size_t i = 0; i < COUNT_OF(shape->outputs) && shape->outputs[i] > 0; i++) {
        rounds =
            rounds && shape->fp8[i] != FP8_NONE && has_blocks(shape, i) == has_blocks(shape, 0);
    }
    return rounds;
}

// Each row is FP8 codes, the largest among them, times a scale of its own that has at most four
// bits.
static float *fp8_inputs(Rig *rig, int32_t rows, int32_t width) {
    float *values = rig_uniform(rig, (size_t)rows * width, -FORMAT_FP8_MAX, FORMAT_FP8_MAX);
    for (float *row = values; row < values + (size_t)rows * width; row += width) {
        float scale = (float)(5 + rig_random(rig, 5)) * 0x1p-12f;
        float largest = rig_random(rig, 2) ? FORMAT_FP8_MAX : -FORMAT_FP8_MAX;
        row[rig_random(rig, width)] = largest;
        fp8_round_row(row, width);
        for (int32_t i = 0; i < width; i++) {
            row[i] *= scale;
        }
    }
    return values;
}

// For quantised weights, the CPU rounds each 32 inputs to 127ths of the largest.
float *rig_inputs(Rig *rig, const MatrixShape *shape, int32_t rows) {
    size_t count = (size_t)rows * shape->inputs;
    if (has_fp8(shape)) {
        return fp8_inputs(rig, rows, shape->inputs);
    }
    if (!is_quantized(shape)) {
        return rig_uniform(rig, count, -1, 1);
    }
    float *values = memory_allocate(count, sizeof *values);
    if (rig->reorders_inputs) { // Any 32 of these will do.
        for (size_t i = 0; i < count; i++) {
            values[i] = 0.75f * ((float)rig_random(rig, 3) - 1);
        }
        return values;
    }
    for (float *slice = values; slice < values + count; slice += 32) {
        float unit = rig_random(rig, 4) > 0 ? 0x1p-7f : 0x1p-9f;
        for (int i = 0; i < 32; i++) {
            slice[i] = unit * ((float)rig_random(rig, 255) - 127);
        }
        float largest = rig_random(rig, 2) ? 127 : -127;
        slice[rig_random(rig, 32)] = unit * largest;
    }
    return values;
}

Matrix *rig_matrix_of(Rig *rig, Format format, const float *weights, int32_t outputs,
                      int32_t inputs) {
    MatrixPart part = {.weights = tensor_of(format, weights, outputs, inputs)};
    return load_and_free(rig, MATRIX_STACKED, &part, 1);
}

// An accelerator may round a step, a min and then the weight.
float rig_grouped_roundoff(const Rig *rig, const MatrixShape *shape) {
    float roundoff = rig_roundoff(rig->instance->activation_format);
    if (!rig->instance->device->is_accelerator) {
        return has_fp8(shape) ? rig_roundoff(rig->format) : roundoff; // The CPU widens FP8 to that.
    }
    return is_quantized(shape) || has_fp8(shape) ? 3 * roundoff : roundoff;
}

float rig_product_roundoff(const Rig *rig, const MatrixShape *shape) {
    if (rig_rounds_inputs(rig, shape)) {
        // Each term is cut to 14 bits of the sum.
        return rig_roundoff(rig->instance->activation_format) +
               0x1p-13f * sqrtf((float)shape->inputs);
    }
    return rig_grouped_roundoff(rig, shape);
}

// The CPU rounds them by up to a 254th of the largest. FP8 rounds each by a 32nd, on average.
float rig_inner_roundoff(const Rig *rig, const MatrixShape *shape, float largest) {
    if (rig_rounds_inputs(rig, shape) && has_blocks(shape, 0)) {
        return 0x1p-5f;
    }
    bool has_8_bit_inputs = !rig->instance->device->is_accelerator && is_quantized(shape);
    return fmaxf(rig_grouped_roundoff(rig, shape), has_8_bit_inputs ? largest / 254 : 0);
}
