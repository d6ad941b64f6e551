#include "kernels/reference/rows.h"

#include <string.h>

#include "kernels/lora.h"

double row_activation(Activation activation, double x) {
    switch (activation) {
    case ACTIVATION_GELU:
        return x * (1 + erf(x / sqrt(2))) / 2;
    case ACTIVATION_GELU_TANH:
        return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    case ACTIVATION_RELU2:
        return fmax(x, 0) * x;
    default:
        return x;
    }
}

double row_dot(const float *left, const float *right, int32_t count) {
    double sum = 0;
    for (int32_t i = 0; i < count; i++) {
        sum += (double)left[i] * right[i];
    }
    return sum;
}

double row_project(const Matrix *matrix, int32_t output, const float *input) {
    const float *weights = row_weights(matrix, output);
    return row_dot(weights, input, matrix->inputs) + weights[matrix->inputs];
}

void row_project_all(const Matrix *matrix, const float *input, float *output) {
    for (int32_t i = 0; i < matrix->outputs; i++) {
        output[i] = (float)row_project(matrix, i, input);
    }
}

void row_adapt(const Host *host, int32_t row, Matrix matrix, const float *input, float *output) {
    const char *adapter = lora_slot(&host->base, host->rows[row].sequence->adapter);
    for (int32_t i = 0; adapter != NULL && i < matrix.part_count; i++) {
        const LoraEntry *entry = lora_entry(adapter, &matrix);
        const LoraPart *part = &entry->parts[i];
        const float *a = (const float *)(adapter + entry->a);
        const float *b = (const float *)(adapter + part->b);
        int32_t outputs = matrix.part_outputs[i];
        for (size_t rank = 0; rank < (size_t)part->rank; rank++) {
            double shrunk =
                row_dot(a + (part->first_rank + rank) * matrix.inputs, input, matrix.inputs);
            for (int32_t j = 0; j < outputs; j++) {
                output[j] = (float)(output[j] + shrunk * b[rank * lora_stride(outputs) + j]);
            }
        }
        output += outputs;
    }
}

void row_project_adapted(const Host *host, int32_t row, const Matrix *matrix, const float *input,
                         float *output) {
    row_project_all(matrix, input, output);
    row_adapt(host, row, *matrix, input, output);
}

// A NaN stays one.
static double clamp(double value, double least, double most) {
    return value < least ? least : value > most ? most : value;
}

static double glu_of(Glu glu, double gate, double up) {
    switch (glu) {
    case GLU_GEGLU:
        return row_activation(ACTIVATION_GELU_TANH, gate) * up;
    case GLU_GEGLU_ERF:
        return row_activation(ACTIVATION_GELU, gate) * up;
    case GLU_CLAMPED:
        gate = clamp(gate, -INFINITY, LAYER_GLU_LIMIT);
        return gate * sigmoid(LAYER_GLU_SLOPE * gate) *
               (clamp(up, -LAYER_GLU_LIMIT, LAYER_GLU_LIMIT) + 1);
    default:
        return gate * sigmoid(gate) * up;
    }
}

void row_glu(Glu glu, const float *product, int32_t width, float *output) {
    for (int32_t i = 0; i < width; i++) {
        output[i] = (float)glu_of(glu, product[i], product[width + i]);
    }
}

void row_normalize(const Norm *norm, const float *input, int32_t width, float *output) {
    const float *weight = view_address(norm->weight);
    const float *bias = view_address(norm->bias);
    if (weight == NULL) {
        memmove(output, input, width * sizeof *output);
        return;
    }
    double mean = 0;
    for (int32_t i = 0; bias != NULL && i < width; i++) {
        mean += (double)input[i] / width;
    }
    double squares = 0;
    for (int32_t i = 0; i < width; i++) {
        squares += (input[i] - mean) * (input[i] - mean);
    }
    double root = sqrt(squares / width + norm->epsilon);
    for (int32_t i = 0; i < width; i++) {
        output[i] = (float)((input[i] - mean) / root * weight[i] + (bias != NULL ? bias[i] : 0));
    }
}

void row_update(const ResidualUpdate *update, int32_t row, float *output, int32_t hidden) {
    const float *gain = view_address(update->gain);
    float *residual = row_of(update->residual, row, hidden);
    row_normalize(&update->output_norm, output, hidden, output);
    for (int32_t i = 0; i < hidden; i++) {
        residual[i] = (gain != NULL ? *gain : 1) * (residual[i] + update->scale * output[i]);
    }
}
