// What each primitive of backend.h means, a row at a time, with float32 activations and sums in
// double. The other backends are tested against this one.
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "kernels/fp8.h"
#include "kernels/reference/operations.h"

static Status load_matrix(Instance *instance, MatrixKind kind, const MatrixPart *parts,
                          int32_t part_count, Matrix **loaded, Error *error) {
    (void)kind; // Either way, the parts lie one after another.
    Matrix shape = matrix_of_parts(parts, part_count);
    Matrix *matrix = NULL;
    size_t bytes = sizeof shape + row_start(&shape, shape.outputs) * sizeof(float);
    TRY(instance_reserve(instance, bytes, &matrix, error));
    *matrix = shape;
    int32_t output = 0;
    for (const MatrixPart *part = parts; part < parts + part_count; part++) {
        MatrixPart source = *part;
        void *dummy = host_dummy_weights((Host *)instance, &source);
        for (int32_t i = 0; i < part->weights.rows; i++) {
            float *row = row_weights(matrix, output++);
            fp8_read_weights(&source, i, row);
            row[matrix->inputs] = 0;
            if (part->bias.data != NULL) {
                const char *bias =
                    (const char *)part->bias.data + format_bytes(part->bias.format, i);
                format_unpack(part->bias.format, bias, 1, &row[matrix->inputs]);
            }
        }
        free(dummy);
    }
    *loaded = matrix;
    return STATUS_OK;
}

static void embed(Instance *instance, const Matrix *table, const ResidualUpdate *update) {
    const Host *host = (Host *)instance;
    int32_t hidden = table != NULL ? table->inputs : host->base.limits.hidden;
    for (int32_t row = 0; row < host->row_count; row++) {
        const float *given = host_given_row(host, row);
        float *residual = row_of(update->residual, row, hidden);
        if (given != NULL && !update->pads_given) {
            memcpy(residual, given, hidden * sizeof(float));
        } else {
            const float *embedding = row_weights(table, host_row_token(host, row));
            for (int32_t i = 0; i < hidden; i++) {
                residual[i] = update->scale * embedding[i];
            }
        }
    }
}

static void gemm(Instance *instance, View input, const Matrix *matrix) {
    const Host *host = (Host *)instance;
    INVARIANT(matrix->outputs <= instance->limits.width);
    for (int32_t row = 0; row < host->row_count; row++) {
        row_project_adapted(host, row, matrix, row_of(input, row, matrix->inputs),
                            host->product + (size_t)row * matrix->outputs);
    }
}

static void activate(Instance *instance, const Matrix *matrix, Activation activation, View output) {
    const Host *host = (Host *)instance;
    float *outputs = view_address(output);
    for (size_t i = 0; i < (size_t)host->row_count * matrix->outputs; i++) {
        outputs[i] = (float)row_activation(activation, host->product[i]);
    }
}

static void apply_glu(Instance *instance, const Matrix *matrix, Glu glu, View output) {
    const Host *host = (Host *)instance;
    int32_t width = matrix->outputs / 2;
    for (int32_t row = 0; row < host->row_count; row++) {
        row_glu(glu, host->product + (size_t)row * matrix->outputs, width,
                row_of(output, row, width));
    }
}

static void modulate(Instance *instance, const Matrix *matrix, const LayerEmbedding *embedding,
                     View output) {
    const Host *host = (Host *)instance;
    int32_t width = matrix->outputs;
    for (int32_t row = 0; row < host->row_count; row++) {
        int32_t place = row * embedding->layers + embedding->layer;
        const float *embedded = row_of(embedding->embedded, place, width);
        float *result = row_of(output, row, width);
        row_normalize(&embedding->norm, row_of(embedding->projected, place, width), width, result);
        for (int32_t i = 0; i < width; i++) {
            double gate = host->product[(size_t)row * width + i];
            result[i] =
                (float)(row_activation(ACTIVATION_GELU_TANH, gate) * (embedded[i] + result[i]));
        }
    }
}

static void add_product(Instance *instance, const Matrix *matrix, const ResidualUpdate *update) {
    const Host *host = (Host *)instance;
    for (int32_t row = 0; row < host->row_count; row++) {
        row_update(update, row, host->product + (size_t)row * matrix->outputs, matrix->outputs);
    }
}

static void normalize(Instance *instance, View input, Format format, int32_t width,
                      const Norm *norm, View output) {
    INVARIANT(format == FORMAT_F32);
    const Host *host = (Host *)instance;
    for (int32_t row = 0; row < host->row_count; row++) {
        row_normalize(norm, row_of(input, row, width), width, row_of(output, row, width));
    }
}

static void project_logits(Instance *instance, View input, const Matrix *matrix, float scale,
                           int32_t first, int32_t count, View logits) {
    const Host *host = (Host *)instance;
    double cap = instance->limits.logit_cap;
    for (int32_t i = 0; i < count; i++) {
        int32_t row = host->samples[first + i].row;
        float *own = row_of(logits, i, matrix->outputs);
        row_project_adapted(host, row, matrix, row_of(input, row, matrix->inputs), own);
        for (int32_t token = 0; token < matrix->outputs; token++) {
            double logit = (double)scale * own[token];
            own[token] = (float)(cap != 0 ? cap * tanh(logit / cap) : logit);
        }
    }
}

static Status prepare(Instance *instance, Error *error) {
    size_t floats = (size_t)instance->limits.rows * instance->limits.width;
    ScratchPart product = {&((Host *)instance)->product, floats * sizeof(float)};
    TRY(host_prepare(instance, error));
    return instance_take_scratch(instance, &product, 1, error);
}

static Instance *open_instance(Device *device, Format format) {
    static const InstanceOperations operations = {
        HOST_OPERATIONS,
        .advance = host_advance,
        .load_matrix = load_matrix,
        .prepare = prepare,
        .plan = host_plan,
        .gemm = gemm,
        .activate = activate,
        .glu = apply_glu,
        .modulate = modulate,
        .add_product = add_product,
        .rope_and_store = reference_rope_and_store,
        .attend_encoder = reference_attend_encoder,
        .post_norm = reference_post_norm,
        .store_latents = reference_store_latents,
        .attend_mla = reference_attend_mla,
        .convolve = reference_convolve,
        .normalize = normalize,
        .embed = embed,
        .run_moe = reference_run_moe,
        .sum_experts = reference_sum_experts,
        .attend = reference_attend,
        .attend_linear = reference_attend_linear,
        .project_logits = project_logits,
        .sample = reference_sample,
        .move_blocks = reference_move_blocks,
    };
    (void)device;
    (void)format;
    Host *host = memory_allocate(1, sizeof *host);
    host->base.operations = &operations;
    host->base.activation_format = host->base.default_kv_format = FORMAT_F32;
    return &host->base;
}

static void close_device(Device *device) {
    free(device);
}

Device *device_open_reference(void) {
    static const DeviceOperations operations = {HOST_DEVICE_OPERATIONS, .close = close_device,
                                                .open_instance = open_instance};
    Device device = {
        .operations = &operations,
        .description = "reference",
        .steps_in_flight = 1,
        .default_block_size = 16,
        .default_sequences = 8,
        .default_rows = 64,
    };
    return memory_copy(&device, 1, sizeof device);
}
