// What each operation of backend.h means, a row at a time, with float32 activations and sums in
// double. The other backends are tested against this one.
#include <math.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/fp8.h"
#include "kernels/host.h"
#include "kernels/reference/sample.h"

struct Matrix {
    int32_t inputs;
    int32_t outputs; // Of all the parts.
    float rows[];    // [outputs][inputs + 1]: the weights, then the bias.
};

static float *row_of(View view, int32_t row, int32_t width) {
    return (float *)host_address(view) + (size_t)row * width;
}

static size_t row_start(const Matrix *matrix, int32_t output) {
    return (size_t)output * (matrix->inputs + 1);
}

static Status load_matrix(Backend *backend, MatrixKind kind, const MatrixPart *parts,
                          int32_t part_count, Matrix **loaded, Error *error) {
    (void)kind; // Either way, the parts lie one after another.
    Matrix shape = {.inputs = parts[0].weights.columns};
    for (int32_t i = 0; i < part_count; i++) {
        shape.outputs += parts[i].weights.rows;
    }
    void *memory = NULL;
    size_t bytes = sizeof shape + row_start(&shape, shape.outputs) * sizeof(float);
    Status status = host_reserve((Host *)backend, bytes, &memory, error);
    TRY(error_wrap(error, status, "%s", parts[0].weights.name));

    Matrix *matrix = memory;
    *matrix = shape;
    int32_t output = 0;
    for (const MatrixPart *part = parts; part < parts + part_count; part++) {
        for (int32_t i = 0; i < part->weights.rows; i++) {
            float *row = matrix->rows + row_start(matrix, output++);
            fp8_read_weights(part, i, row);
            row[matrix->inputs] = 0;
            if (part->bias.data != NULL) {
                const char *bias =
                    (const char *)part->bias.data + format_bytes(part->bias.format, i);
                format_unpack(part->bias.format, bias, 1, &row[matrix->inputs]);
            }
        }
    }
    *loaded = matrix;
    return STATUS_OK;
}

static double dot(const float *left, const float *right, int32_t count) {
    double sum = 0;
    for (int32_t i = 0; i < count; i++) {
        sum += (double)left[i] * right[i];
    }
    return sum;
}

// One output of the matrix, for one row of the input.
static double project(const Matrix *matrix, int32_t output, View input, int32_t row) {
    const float *weights = matrix->rows + row_start(matrix, output);
    int32_t inputs = matrix->inputs;
    return dot(weights, row_of(input, row, inputs), inputs) + weights[inputs];
}

static void normalize(const Norm *norm, const float *input, int32_t width, float *output) {
    const float *weight = host_address(norm->weight);
    double root = sqrt(dot(input, input, width) / width + norm->epsilon);
    for (int32_t i = 0; i < width; i++) {
        output[i] = (float)(input[i] / root * weight[i]);
    }
}

static void embed(Backend *backend, const Matrix *table, const ResidualUpdate *update) {
    const Host *host = (Host *)backend;
    int32_t hidden = table->inputs;
    for (int32_t row = 0; row < host->row_count; row++) {
        const float *embedding = table->rows + row_start(table, host->rows[row].token);
        float *residual = row_of(update->residual, row, hidden);
        for (int32_t i = 0; i < hidden; i++) {
            residual[i] = update->scale * embedding[i];
        }
        normalize(&update->norm, residual, hidden, row_of(update->normed, row, hidden));
    }
}

static void rotate(const Rotation *rotation, int32_t position, float *head, int32_t head_size) {
    const float *frequencies = host_address(rotation->frequencies);
    int32_t half = head_size / 2;
    for (int32_t i = 0; i < half; i++) {
        double angle = (float)position * frequencies[i];
        double x = head[i];
        double y = head[half + i];
        head[i] = (float)((x * cos(angle) - y * sin(angle)) * rotation->scale);
        head[half + i] = (float)((y * cos(angle) + x * sin(angle)) * rotation->scale);
    }
}

// A tile is [token][head_size].
static void *kv_address(const Host *host, int32_t layer, int32_t row, int32_t position,
                        HostKvPart part, int32_t head) {
    const StepLimits *limits = &host->limits;
    size_t offset = (size_t)(position % limits->block_size) * limits->head_size;
    return host_kv_tile(host, layer, host->rows[row].blocks, position, part, head) +
           format_bytes(limits->kv_format, offset);
}

static void project_qkv_row(const Host *host, View input, const Matrix *matrix,
                            const Attention *attention, int32_t row) {
    const StepLimits *limits = &host->limits;
    int32_t size = limits->head_size;
    int32_t position = host->rows[row].position;
    int32_t first_key = limits->query_heads;
    int32_t first_value = first_key + limits->kv_heads;
    for (int32_t index = 0; index < first_value + limits->kv_heads; index++) {
        float head[BACKEND_MAX_HEAD_SIZE] = {0};
        for (int32_t i = 0; i < size; i++) {
            head[i] = (float)project(matrix, index * size + i, input, row);
        }
        if (index < first_value) {
            const Norm *norm = index < first_key ? &attention->query_norm : &attention->key_norm;
            if (norm->weight.buffer != NULL) {
                normalize(norm, head, size, head);
            }
            rotate(&attention->rotation, position, head, size);
        }
        if (index < first_key) {
            float *query = row_of(attention->queries, row * limits->query_heads + index, size);
            format_pack(FORMAT_F32, head, size, query);
        } else {
            HostKvPart part = index < first_value ? HOST_KEYS : HOST_VALUES;
            int32_t kv_head = (index - first_key) % limits->kv_heads;
            format_pack(limits->kv_format, head, size,
                        kv_address(host, attention->layer, row, position, part, kv_head));
        }
    }
}

static void project_qkv(Backend *backend, View input, const Matrix *matrix,
                        const Attention *attention) {
    const Host *host = (Host *)backend;
    for (int32_t row = 0; row < host->row_count; row++) {
        project_qkv_row(host, input, matrix, attention, row);
    }
}

static void attend_head(const Host *host, const Attention *attention, int32_t row, int32_t head,
                        View output) {
    const StepLimits *limits = &host->limits;
    int32_t size = limits->head_size;
    int32_t kv_head = head / (limits->query_heads / limits->kv_heads);
    int32_t end = host->rows[row].position + 1;
    int32_t begin = attention->window > 0 ? MAX(end - attention->window, 0) : 0;
    const float *query = row_of(attention->queries, row * limits->query_heads + head, size);
    float stored[BACKEND_MAX_HEAD_SIZE];

    double *scores = memory_allocate(end, sizeof *scores);
    double best = -INFINITY;
    for (int32_t token = begin; token < end; token++) {
        const void *key = kv_address(host, attention->layer, row, token, HOST_KEYS, kv_head);
        format_unpack(limits->kv_format, key, size, stored);
        scores[token] = attention->scale * dot(query, stored, size);
        best = fmax(best, scores[token]);
    }

    double sums[BACKEND_MAX_HEAD_SIZE] = {0};
    double total = 0;
    for (int32_t token = begin; token < end; token++) {
        const void *value = kv_address(host, attention->layer, row, token, HOST_VALUES, kv_head);
        format_unpack(limits->kv_format, value, size, stored);
        double weight = exp(scores[token] - best);
        total += weight;
        for (int32_t i = 0; i < size; i++) {
            sums[i] += weight * stored[i];
        }
    }
    free(scores);

    float *result = row_of(output, row * limits->query_heads + head, size);
    for (int32_t i = 0; i < size; i++) {
        result[i] = (float)(sums[i] / total);
    }
}

static void attend(Backend *backend, const Attention *attention, View output) {
    const Host *host = (Host *)backend;
    for (int32_t row = 0; row < host->row_count; row++) {
        for (int32_t head = 0; head < host->limits.query_heads; head++) {
            attend_head(host, attention, row, head, output);
        }
    }
}

static void project_gated(Backend *backend, View input, const Matrix *matrix, View output) {
    const Host *host = (Host *)backend;
    int32_t width = matrix->outputs / 2;
    for (int32_t row = 0; row < host->row_count; row++) {
        for (int32_t i = 0; i < width; i++) {
            double gate = project(matrix, i, input, row);
            double up = project(matrix, width + i, input, row);
            row_of(output, row, width)[i] = (float)(gate / (1 + exp(-gate)) * up);
        }
    }
}

static void project_residual(Backend *backend, View input, const Matrix *matrix,
                             const ResidualUpdate *update) {
    const Host *host = (Host *)backend;
    int32_t hidden = matrix->outputs;
    for (int32_t row = 0; row < host->row_count; row++) {
        float *residual = row_of(update->residual, row, hidden);
        for (int32_t i = 0; i < hidden; i++) {
            residual[i] += (float)(update->scale * project(matrix, i, input, row));
        }
        normalize(&update->norm, residual, hidden, row_of(update->normed, row, hidden));
    }
}

// Every row is kept, so that the tests show that dropping some changes nothing.
static void keep_sampled_rows(Backend *backend, const ViewRows *views, int32_t count) {
    (void)backend;
    (void)views;
    (void)count;
}

static void project_logits(Backend *backend, View input, const Matrix *matrix, float scale,
                           int32_t first, int32_t count, View logits) {
    const Host *host = (Host *)backend;
    for (int32_t i = 0; i < count; i++) {
        for (int32_t token = 0; token < matrix->outputs; token++) {
            double product = project(matrix, token, input, host->samples[first + i].row);
            row_of(logits, i, matrix->outputs)[token] = (float)(scale * product);
        }
    }
}

Status backend_open_reference(const BackendOptions *options, Backend **backend, Error *error) {
    static const BackendOperations operations = {
        HOST_OPERATIONS,
        .close = host_close,
        .load_matrix = load_matrix,
        .prepare = host_prepare,
        .plan = host_plan,
        .embed = embed,
        .project_qkv = project_qkv,
        .attend = attend,
        .project_gated = project_gated,
        .project_residual = project_residual,
        .keep_sampled_rows = keep_sampled_rows,
        .project_logits = project_logits,
        .sample = reference_sample,
    };
    (void)options;
    (void)error;
    Host *host = memory_allocate(1, sizeof *host);
    host->backend = (Backend){
        .operations = &operations,
        .description = "reference",
        .activation_format = FORMAT_F32,
        .steps_in_flight = 1,
        .default_kv_format = FORMAT_F32,
        .default_block_size = 16,
        .default_sequences = 8,
        .default_rows = 64,
    };
    *backend = &host->backend;
    return STATUS_OK;
}
