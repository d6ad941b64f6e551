// Reading a mapped file is the slow half of loading, since each page must be faulted in. So a team
// of threads fills one pinned buffer while the other crosses the bus.
#include "kernels/cuda/weights.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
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
    Matrix **matrices;
    size_t matrix_count;
    size_t matrix_capacity;
};

// Rows of a matrix on their way to a stage.
typedef struct {
    MatrixKind kind;
    const MatrixPart *parts;
    Format format;
    size_t row_bytes;
    int32_t task_rows;
    int32_t first;
    int32_t end;
    char *memory;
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
static const MatrixPart *find_source(MatrixKind kind, const MatrixPart *parts, int32_t *row) {
    if (kind == MATRIX_GATED) {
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

static void copy_row(const HostTensor *tensor, int32_t row, Format format, char *destination) {
    size_t columns = (size_t)tensor->columns;
    const char *source = (const char *)tensor->data + format_bytes(tensor->format, row * columns);
    if (tensor->format == format) {
        memcpy(destination, source, format_bytes(format, columns));
        return;
    }
    float values[1024];
    for (size_t first = 0; first < columns; first += COUNT_OF(values)) {
        size_t count = MIN(COUNT_OF(values), columns - first);
        format_unpack(tensor->format, source + format_bytes(tensor->format, first), count, values);
        format_pack(format, values, count, destination + format_bytes(format, first));
    }
}

static void stage_rows(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const Transfer *transfer = context;
    int32_t first = transfer->first + index * transfer->task_rows;
    for (int32_t row = first; row < MIN(transfer->end, first + transfer->task_rows); row++) {
        int32_t part_row = row;
        const MatrixPart *part = find_source(transfer->kind, transfer->parts, &part_row);
        copy_row(&part->weights, part_row, transfer->format,
                 transfer->memory + (row - transfer->first) * transfer->row_bytes);
    }
}

static Status upload_weights(Gpu *gpu, MatrixKind kind, const MatrixPart *parts, Matrix *matrix,
                             Error *error) {
    Uploader *uploader = gpu->uploader;
    Transfer transfer = {.kind = kind, .parts = parts, .format = gpu->backend.activation_format};
    transfer.row_bytes = format_bytes(transfer.format, matrix->inputs);
    if (transfer.row_bytes > STAGE_BYTES) {
        return error_set(error, STATUS_TOO_LARGE, "a row is over %d bytes", STAGE_BYTES);
    }
    TRY(gpu_allocate(gpu, matrix->outputs * transfer.row_bytes, &matrix->weights, error));
    transfer.task_rows = (int32_t)DIVIDE_UP(TASK_BYTES, transfer.row_bytes);
    for (; transfer.first < matrix->outputs; transfer.first = transfer.end) {
        Stage *stage = &uploader->stages[uploader->stages_sent++ % COUNT_OF(uploader->stages)];
        gpu_check(gpu, cudaEventSynchronize(stage->sent), "upload weights");
        int32_t rows =
            MIN(matrix->outputs - transfer.first, (int32_t)(STAGE_BYTES / transfer.row_bytes));
        transfer.end = transfer.first + rows;
        transfer.memory = stage->memory;
        thread_pool_run(uploader->threads, DIVIDE_UP(rows, transfer.task_rows), stage_rows,
                        &transfer);
        char *destination = (char *)matrix->weights + transfer.first * transfer.row_bytes;
        gpu_check(gpu,
                  cudaMemcpyAsync(destination, stage->memory, rows * transfer.row_bytes,
                                  cudaMemcpyHostToDevice, gpu->stream),
                  "upload weights");
        gpu_check(gpu, cudaEventRecord(stage->sent, gpu->stream), "upload weights");
    }
    return gpu_status(gpu, error);
}

static Status upload_bias(Gpu *gpu, MatrixKind kind, const MatrixPart *parts, Matrix *matrix,
                          Error *error) {
    size_t bytes = matrix->outputs * sizeof(float);
    TRY(gpu_allocate(gpu, bytes, (void **)&matrix->bias, error));
    float *values = memory_allocate(1, bytes);
    for (int32_t row = 0; row < matrix->outputs; row++) {
        int32_t part_row = row;
        const HostTensor *bias = &find_source(kind, parts, &part_row)->bias;
        if (bias->data != NULL) {
            const char *source = (const char *)bias->data + format_bytes(bias->format, part_row);
            format_unpack(bias->format, source, 1, &values[row]);
        }
    }
    View view = {.buffer = (Buffer *)matrix->bias};
    gpu->backend.operations->upload(&gpu->backend, view, values, bytes);
    free(values);
    return gpu_status(gpu, error);
}

Status gpu_load_matrix(Backend *backend, MatrixKind kind, const MatrixPart *parts,
                       int32_t part_count, Matrix **matrix, Error *error) {
    for (const MatrixPart *part = parts; part < parts + part_count; part++) {
        if (format_is_quantized(part->weights.format)) {
            return error_set(error, STATUS_UNSUPPORTED, "%s: CUDA has no kernels for %s",
                             part->weights.name, format_name(part->weights.format));
        }
    }
    Gpu *gpu = gpu_enter(backend);
    Uploader *uploader = gpu->uploader;
    Matrix *loaded = memory_allocate(1, sizeof *loaded);
    uploader->matrices = memory_grow(uploader->matrices, &uploader->matrix_capacity,
                                     uploader->matrix_count + 1, sizeof(Matrix *));
    uploader->matrices[uploader->matrix_count++] = loaded;

    bool has_bias = false;
    loaded->inputs = parts[0].weights.columns;
    for (int32_t i = 0; i < part_count; i++) {
        loaded->outputs += parts[i].weights.rows;
        has_bias = has_bias || parts[i].bias.data != NULL;
    }
    Status status = upload_weights(gpu, kind, parts, loaded, error);
    if (status == STATUS_OK && has_bias) {
        status = upload_bias(gpu, kind, parts, loaded, error);
    }
    *matrix = loaded;
    return error_wrap(error, status, "%s", parts[0].weights.name);
}
