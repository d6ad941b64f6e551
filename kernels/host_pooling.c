// op_pool for the backends that work in host memory. It reads each row once, which is nothing
// beside the layers that made the row, so one plain version serves them all.
#include <string.h>

#include "kernels/host.h"

static double activate(DenseActivation activation, double x) {
    switch (activation) {
    case DENSE_TANH:
        return tanh(x);
    case DENSE_GELU:
        return x * (1 + erf(x / sqrt(2))) / 2;
    case DENSE_RELU:
        return x < 0 ? 0 : x;
    case DENSE_SILU:
        return x / (1 + exp(-x));
    default:
        return x;
    }
}

static void layer_norm(const Norm *norm, float *vector, int32_t width) {
    const float *weight = view_address(norm->weight);
    const float *bias = view_address(norm->bias);
    double mean = 0;
    double variance = 0;
    for (int32_t i = 0; i < width; i++) {
        mean += (double)vector[i] / width;
    }
    for (int32_t i = 0; i < width; i++) {
        variance += (vector[i] - mean) * (vector[i] - mean) / width;
    }
    double root = sqrt(variance + norm->epsilon);
    for (int32_t i = 0; i < width; i++) {
        vector[i] = (float)((vector[i] - mean) / root * weight[i] + bias[i]);
    }
}

static void run_dense(const DenseLayer *layer, int32_t inputs, float *vector) {
    const float *weights = view_address(layer->weights);
    const float *bias = view_address(layer->bias);
    float input[POOLING_MAX_WIDTH];
    memcpy(input, vector, inputs * sizeof *input);
    for (int32_t output = 0; output < layer->outputs; output++, weights += inputs) {
        double sum = bias != NULL ? bias[output] : 0;
        for (int32_t i = 0; i < inputs; i++) {
            sum += (double)weights[i] * input[i];
        }
        vector[output] = (float)activate(layer->activation, sum);
    }
    if (layer->norm.weight.buffer != NULL) {
        layer_norm(&layer->norm, vector, layer->outputs);
    }
}

// A NaN stays one.
static void take_in(const Instance *instance, const char *rows, const StepPool *pool,
                    bool takes_max, float *pooled) {
    int32_t hidden = instance->limits.hidden;
    size_t row_bytes = format_bytes(instance->activation_format, hidden);
    float row[POOLING_MAX_WIDTH];
    for (int32_t i = 0; i < pool->row_count; i++) {
        format_unpack(instance->activation_format, rows + (pool->first_row + i) * row_bytes, hidden,
                      row);
        bool is_first = pool->earlier_rows + i == 0;
        for (int32_t j = 0; j < hidden; j++) {
            bool replaces = is_first || (takes_max && (row[j] > pooled[j] || isnan(row[j])));
            pooled[j] = replaces ? row[j] : takes_max ? pooled[j] : pooled[j] + row[j];
        }
    }
}

void host_pool(Instance *instance, View input, const PoolingHead *head) {
    const Host *host = (Host *)instance;
    for (int32_t index = 0; index < host->pool_count; index++) {
        const StepPool *pool = &host->pools[index];
        int32_t width = instance->limits.hidden;
        float *pooled = (float *)view_address(head->earlier) + (size_t)pool->slot * width;
        take_in(instance, view_address(input), pool, head->takes_max, pooled);
        if (!pool->finishes) {
            continue;
        }
        float vector[POOLING_MAX_WIDTH];
        for (int32_t i = 0; i < width; i++) {
            vector[i] =
                pooled[i] / (float)(head->takes_max ? 1 : pool->earlier_rows + pool->row_count);
        }
        for (int32_t i = 0; i < head->layer_count; i++) {
            run_dense(&head->layers[i], width, vector);
            width = head->layers[i].outputs;
        }
        memcpy(host->pooled + (size_t)index * width, vector, width * sizeof *vector);
    }
}
