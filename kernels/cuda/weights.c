// Reading a mapped file is the slow half of loading, since each page must be faulted in. So a team
// of threads fills one pinned buffer while the other crosses the bus.
#include "kernels/cuda/weights.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/staging.h"
#include "kernels/thread_pool.h"

enum {
    STAGE_BYTES = 32 << 20,
    TASK_BYTES = 1 << 20,
    MOST_THREADS = 12, // These fill the bus.
};

typedef struct {
    char *memory;
    cudaEvent_t sent;
} Stage;

struct Uploader {
    ThreadPool *threads;
    Stage stages[2];
    size_t stages_sent;
    void *unpacked; // On the device: a stage's rows, before they become panels.
    Matrix **matrices;
    size_t matrix_count;
    size_t matrix_capacity;
};

// Rows of a matrix on their way to a stage.
typedef struct {
    const Matrix *matrix;
    const MatrixPart *parts;
    Format format;
    size_t row_bytes;
    int32_t task_rows;
    int32_t first;
    int32_t end;
    char *memory;
    float *fp8_scales; // [outputs], if the matrix keeps them apart.
} Transfer;

Uploader *uploader_create(Gpu *gpu, int32_t threads) {
    Uploader *uploader = memory_allocate(1, sizeof *uploader);
    uploader->threads = thread_pool_create(MAX(1, MIN(threads, MOST_THREADS)));
    for (size_t i = 0; i < COUNT_OF(uploader->stages); i++) {
        Stage *stage = &uploader->stages[i];
        gpu_check(gpu, cudaMallocHost((void **)&stage->memory, STAGE_BYTES), "pin memory");
        gpu_check(gpu, cudaEventCreateWithFlags(&stage->sent, cudaEventDisableTiming),
                  "create an event");
    }
    return uploader;
}

void uploader_destroy(Uploader *uploader) {
    for (size_t i = 0; i < COUNT_OF(uploader->stages); i++) {
        cudaFreeHost(uploader->stages[i].memory);
        if (uploader->stages[i].sent != NULL) {
            cudaEventDestroy(uploader->stages[i].sent);
        }
    }
    for (size_t i = 0; i < uploader->matrix_count; i++) {
        free(uploader->matrices[i]);
    }
    free(uploader->matrices);
    thread_pool_destroy(uploader->threads);
    free(uploader);
}

// Turns a row of the device's matrix into a part, and a row of that part.
static const MatrixPart *find_source(const Matrix *matrix, const MatrixPart *parts, int32_t *row) {
    if (matrix->is_interleaved) {
        int32_t run = *row / GATE_INTERLEAVE;
        *row = run / 2 * GATE_INTERLEAVE + *row % GATE_INTERLEAVE;
        return &parts[run % 2];
    }
    while (*row >= parts->weights.rows) {
        *row -= parts->weights.rows;
        parts++;
    }
    return parts;
}

static void stage_rows(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const Transfer *transfer = context;
    int32_t first = transfer->first + index * transfer->task_rows;
    for (int32_t row = first; row < MIN(transfer->end, first + transfer->task_rows); row++) {
        int32_t part_row = row;
        const MatrixPart *part = find_source(transfer->matrix, transfer->parts, &part_row);
        char *destination = transfer->memory + (row - transfer->first) * transfer->row_bytes;
        if (transfer->fp8_scales != NULL) {
            transfer->fp8_scales[row] = stage_fp8_row(part, part_row, destination);
        } else {
            stage_row(part, part_row, transfer->format, destination);
        }
    }
}

// Sends the transfer's rows to `destination` as they are.
static void send_rows(Gpu *gpu, Transfer *transfer, void *destination) {
    Uploader *uploader = gpu->uploader;
    Stage *stage = &uploader->stages[uploader->stages_sent++ % COUNT_OF(uploader->stages)];
    const char *action = "upload weights";
    gpu_check(gpu, cudaEventSynchronize(stage->sent), action);
    int32_t rows = transfer->end - transfer->first;
    transfer->memory = stage->memory;
    thread_pool_run(uploader->threads, DIVIDE_UP(rows, transfer->task_rows), stage_rows, transfer);
    gpu_check(gpu,
              cudaMemcpyAsync(destination, stage->memory, rows * transfer->row_bytes,
                              cudaMemcpyHostToDevice, gpu->stream),
              action);
    gpu_check(gpu, cudaEventRecord(stage->sent, gpu->stream), action);
}

// Of the first `outputs` of a segment, on the device.
static size_t stored_bytes(const Transfer *transfer, const Segment *segment, size_t outputs) {
    const Matrix *matrix = transfer->matrix;
    if (!matrix->is_packed) {
        return outputs * transfer->row_bytes;
    }
    return DIVIDE_UP(outputs, PANEL_OUTPUTS) * DIVIDE_UP(matrix->inputs, PANEL_INPUTS) *
           segment->packing.bytes;
}

static Status upload_segment(Gpu *gpu, Transfer transfer, Segment *segment, Error *error) {
    const Matrix *matrix = transfer.matrix;
    transfer.row_bytes = transfer.fp8_scales != NULL
                             ? (size_t)matrix->inputs
                             : staged_row_bytes(transfer.format, matrix->inputs);
    transfer.task_rows = (int32_t)DIVIDE_UP(TASK_BYTES, transfer.row_bytes);
    int32_t stage_outputs = STAGE_BYTES / PANEL_OUTPUTS / transfer.row_bytes * PANEL_OUTPUTS;
    if (stage_outputs == 0) {
        return error_set(error, STATUS_TOO_LARGE, "a row is over %d bytes",
                         STAGE_BYTES / PANEL_OUTPUTS);
    }
    void **unpacked = &gpu->uploader->unpacked;
    if (matrix->is_packed && *unpacked == NULL) {
        TRY(gpu_allocate(gpu, STAGE_BYTES, unpacked, error));
    }
    TRY(gpu_allocate(gpu, stored_bytes(&transfer, segment, segment->outputs), &segment->weights,
                     error));
    for (int32_t done = 0; done < segment->outputs; done += stage_outputs) {
        int32_t outputs = MIN(segment->outputs - done, stage_outputs);
        transfer.first = segment->first_output + done;
        transfer.end = transfer.first + outputs;
        char *destination = (char *)segment->weights + stored_bytes(&transfer, segment, done);
        send_rows(gpu, &transfer, matrix->is_packed ? *unpacked : destination);
        if (matrix->is_packed) {
            launch_pack(gpu, transfer.format, *unpacked, outputs, matrix->inputs, destination);
        }
    }
    return gpu_status(gpu, error);
}

static Format stored_format(const Gpu *gpu, const MatrixPart *part) {
    Format format = part->to_fp8 ? FORMAT_FP8 : part->weights.format;
    return format == FORMAT_FP8 || format_is_quantized(format) ? format
                                                               : gpu->backend.activation_format;
}

// Whether the product can be all in FP8, as backend.h describes.
static bool suits_fp8(const Gpu *gpu, const MatrixPart *parts, int32_t part_count) {
    int32_t inputs = parts[0].weights.columns;
    bool suits = gpu->backend.rounds_inputs_to_fp8 && inputs % 16 == 0;
    for (const MatrixPart *part = parts; part < parts + part_count; part++) {
        bool has_blocks = part->scales.values != NULL && part->scales.inputs < inputs;
        suits = suits && stored_format(gpu, part) == FORMAT_FP8 && !has_blocks;
    }
    return suits;
}

// Neighbouring parts that are stored alike share a segment. Gives each segment's format.
static void divide(const Gpu *gpu, const MatrixPart *parts, int32_t part_count, Matrix *matrix,
                   Format *formats) {
    INVARIANT(part_count <= MATRIX_MOST_SEGMENTS);
    matrix->inputs = parts[0].weights.columns;
    // cuBLASLt orders its sums by the size of the batch, and our own kernel needs panels.
    matrix->is_packed = gpu->deterministic && !gpu->hopper;
    for (int32_t i = 0; i < part_count; i++) {
        Format format = stored_format(gpu, &parts[i]);
        if (i == 0 || format != formats[matrix->segment_count - 1]) {
            formats[matrix->segment_count] = format;
            matrix->segments[matrix->segment_count++] =
                (Segment){.packing = packing_of(format), .first_output = matrix->outputs};
        }
        matrix->segments[matrix->segment_count - 1].outputs += parts[i].weights.rows;
        matrix->outputs += parts[i].weights.rows;
        matrix->is_packed = matrix->is_packed || format != gpu->backend.activation_format;
        if (packing_source(format).is_curved) {
            matrix->has_curve = true;
            memcpy(matrix->curve, block_layout(format)->curve, sizeof matrix->curve);
        }
    }
}

// Frees `values`, one for each output.
static Status upload_vector(Gpu *gpu, const Matrix *matrix, float *values, float **vector,
                            Error *error) {
    size_t bytes = matrix->outputs * sizeof *values;
    Status status = gpu_allocate(gpu, bytes, (void **)vector, error);
    if (status == STATUS_OK) {
        gpu->backend.operations->upload(&gpu->backend, (View){(Buffer *)*vector, 0}, values, bytes);
        status = gpu_status(gpu, error);
    }
    free(values);
    return status;
}

static Status upload_bias(Gpu *gpu, const MatrixPart *parts, Matrix *matrix, Error *error) {
    float *values = NULL;
    for (int32_t row = 0; row < matrix->outputs; row++) {
        int32_t part_row = row;
        const HostTensor *bias = &find_source(matrix, parts, &part_row)->bias;
        if (bias->data != NULL) {
            values = values != NULL ? values : memory_allocate(matrix->outputs, sizeof *values);
            const char *source = (const char *)bias->data + format_bytes(bias->format, part_row);
            format_unpack(bias->format, source, 1, &values[row]);
        }
    }
    return values != NULL ? upload_vector(gpu, matrix, values, &matrix->bias, error) : STATUS_OK;
}

static Status upload_fp8(Gpu *gpu, const MatrixPart *parts, Matrix *matrix, Error *error) {
    matrix->is_packed = false;
    gpu->has_fp8_products = true;
    float *scales = memory_allocate(matrix->outputs, sizeof *scales);
    Transfer transfer = {.matrix = matrix, .parts = parts, .fp8_scales = scales};
    Status status = upload_segment(gpu, transfer, &matrix->segments[0], error);
    if (status != STATUS_OK) {
        free(scales);
        return status;
    }
    return upload_vector(gpu, matrix, scales, &matrix->fp8_scales, error);
}

static Status upload_matrix(Gpu *gpu, MatrixKind kind, const MatrixPart *parts, int32_t part_count,
                            Matrix *matrix, Error *error) {
    Format formats[MATRIX_MOST_SEGMENTS] = {0};
    divide(gpu, parts, part_count, matrix, formats);
    matrix->is_interleaved = kind == MATRIX_GATED && matrix->segment_count == 1;
    TRY(upload_bias(gpu, parts, matrix, error));
    if (suits_fp8(gpu, parts, part_count)) {
        return upload_fp8(gpu, parts, matrix, error);
    }
    for (int32_t i = 0; i < matrix->segment_count; i++) {
        Transfer transfer = {.matrix = matrix, .parts = parts, .format = formats[i]};
        TRY(upload_segment(gpu, transfer, &matrix->segments[i], error));
    }
    return STATUS_OK;
}

Status gpu_load_matrix(Backend *backend, MatrixKind kind, const MatrixPart *parts,
                       int32_t part_count, Matrix **matrix, Error *error) {
    Gpu *gpu = gpu_enter(backend);
    Uploader *uploader = gpu->uploader;
    *matrix = memory_allocate(1, sizeof **matrix);
    uploader->matrices = memory_grow(uploader->matrices, &uploader->matrix_capacity,
                                     uploader->matrix_count + 1, sizeof(Matrix *));
    uploader->matrices[uploader->matrix_count++] = *matrix;
    Status status = upload_matrix(gpu, kind, parts, part_count, *matrix, error);
    return error_wrap(error, status, "%s", parts[0].weights.name);
}
