// Reading a mapped file is the slow half of loading, since each page must be faulted in. So a team
// of threads fills one pinned buffer while the other crosses the bus.
#include "kernels/cuda/weights.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/cuda/launch.h"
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
        const MatrixPart *part = find_source(transfer->matrix, transfer->parts, &part_row);
        copy_row(&part->weights, part_row, transfer->format,
                 transfer->memory + (row - transfer->first) * transfer->row_bytes);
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
static size_t stored_bytes(const Matrix *matrix, const Segment *segment, size_t outputs) {
    if (!matrix->is_packed) {
        return outputs * matrix->inputs * sizeof(uint16_t);
    }
    return DIVIDE_UP(outputs, PANEL_OUTPUTS) * DIVIDE_UP(matrix->inputs, PANEL_INPUTS) *
           segment->packing.bytes;
}

static Status upload_segment(Gpu *gpu, const Matrix *matrix, const MatrixPart *parts, Format format,
                             Segment *segment, Error *error) {
    Transfer transfer = {.matrix = matrix, .parts = parts, .format = format};
    transfer.row_bytes = format_bytes(format, matrix->inputs);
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
    TRY(gpu_allocate(gpu, stored_bytes(matrix, segment, segment->outputs), &segment->weights,
                     error));
    for (int32_t done = 0; done < segment->outputs; done += stage_outputs) {
        int32_t outputs = MIN(segment->outputs - done, stage_outputs);
        transfer.first = segment->first_output + done;
        transfer.end = transfer.first + outputs;
        char *destination = (char *)segment->weights + stored_bytes(matrix, segment, done);
        send_rows(gpu, &transfer, matrix->is_packed ? *unpacked : destination);
        if (matrix->is_packed) {
            launch_pack(gpu, format, *unpacked, outputs, matrix->inputs, destination);
        }
    }
    return gpu_status(gpu, error);
}

// Neighbouring parts that are stored alike share a segment. Gives each segment's format.
static void divide(const Gpu *gpu, const MatrixPart *parts, int32_t part_count, Matrix *matrix,
                   Format *formats) {
    INVARIANT(part_count <= MATRIX_MOST_SEGMENTS);
    matrix->inputs = parts[0].weights.columns;
    // cuBLASLt orders its sums by the size of the batch, and our own kernel needs panels.
    matrix->is_packed = gpu->deterministic && !gpu->hopper;
    for (int32_t i = 0; i < part_count; i++) {
        bool is_quantized = format_is_quantized(parts[i].weights.format);
        Format format = is_quantized ? parts[i].weights.format : gpu->backend.activation_format;
        if (i == 0 || format != formats[matrix->segment_count - 1]) {
            formats[matrix->segment_count] = format;
            matrix->segments[matrix->segment_count++] =
                (Segment){.packing = packing_of(format), .first_output = matrix->outputs};
        }
        matrix->segments[matrix->segment_count - 1].outputs += parts[i].weights.rows;
        matrix->outputs += parts[i].weights.rows;
        matrix->is_packed = matrix->is_packed || is_quantized;
        if (is_quantized && block_layout(format)->is_curved) {
            matrix->has_curve = true;
            memcpy(matrix->curve, block_layout(format)->curve, sizeof matrix->curve);
        }
    }
}

static Status upload_bias(Gpu *gpu, const MatrixPart *parts, Matrix *matrix, Error *error) {
    size_t bytes = matrix->outputs * sizeof(float);
    TRY(gpu_allocate(gpu, bytes, (void **)&matrix->bias, error));
    float *values = memory_allocate(1, bytes);
    for (int32_t row = 0; row < matrix->outputs; row++) {
        int32_t part_row = row;
        const HostTensor *bias = &find_source(matrix, parts, &part_row)->bias;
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
    for (int32_t i = 0; i < part_count; i++) {
        if (parts[i].weights.format == FORMAT_FP8 || parts[i].to_fp8) {
            return error_set(error, STATUS_UNSUPPORTED, "%s: CUDA cannot run FP8 weights",
                             parts[i].weights.name);
        }
    }
    Gpu *gpu = gpu_enter(backend);
    Uploader *uploader = gpu->uploader;
    Matrix *loaded = memory_allocate(1, sizeof *loaded);
    uploader->matrices = memory_grow(uploader->matrices, &uploader->matrix_capacity,
                                     uploader->matrix_count + 1, sizeof(Matrix *));
    uploader->matrices[uploader->matrix_count++] = loaded;

    Format formats[MATRIX_MOST_SEGMENTS];
    divide(gpu, parts, part_count, loaded, formats);
    loaded->is_interleaved = kind == MATRIX_GATED && loaded->segment_count == 1;
    Status status = STATUS_OK;
    for (int32_t i = 0; i < loaded->segment_count && status == STATUS_OK; i++) {
        status = upload_segment(gpu, loaded, parts, formats[i], &loaded->segments[i], error);
    }
    for (int32_t i = 0; i < part_count && status == STATUS_OK; i++) {
        if (parts[i].bias.data != NULL && loaded->bias == NULL) {
            status = upload_bias(gpu, parts, loaded, error);
        }
    }
    *matrix = loaded;
    return error_wrap(error, status, "%s", parts[0].weights.name);
}
