#include "kernels/matrix.h"

Matrix matrix_of_parts(const MatrixPart *parts, int32_t part_count) {
    Matrix matrix = {.inputs = parts[0].weights.columns};
    for (const MatrixPart *part = parts; part < parts + part_count; part++) {
        Format format = part->to_fp8 ? FORMAT_FP8 : part->weights.format;
        matrix.part_outputs[matrix.part_count++] = part->weights.rows;
        matrix.outputs += part->weights.rows;
        matrix.bytes += format_bytes(format, (size_t)part->weights.rows * matrix.inputs);
    }
    return matrix;
}
