// Reading a mapped file is the slow half of loading, since each page must be faulted in. So a team
// of threads fills one pinned buffer while the other crosses the bus.
#include "kernels/cuda/load/uploader.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "kernels/random_weights.h"
#include "kernels/thread_pool.h"

enum {
    TASK_BYTES = 256 << 10,
    MOST_THREADS = 12, // These fill the bus.
};

typedef struct {
    char *memory;
    cudaEvent_t sent;
} StagingBuffer;

struct Uploader {
    ThreadPool *threads;
    StagingBuffer stages[2];
    size_t stages_sent;
    void *scratch;
    Stock *stocks;
    size_t stock_count;
    size_t stock_capacity;
};

typedef struct {
    RowWriter *write;
    const void *context;
    int32_t rows;
    int32_t task_rows;
    size_t row_bytes;
    char *memory;
} Filling;

static Uploader *uploader_of(GpuDevice *device) {
    if (device->uploader != NULL) {
        return device->uploader;
    }
    Uploader *uploader = device->uploader = memory_allocate(1, sizeof *uploader);
    int32_t threads = device->base.options.threads;
    uploader->threads = thread_pool_create(MAX(1, MIN(threads, MOST_THREADS)));
    for (size_t i = 0; i < COUNT_OF(uploader->stages); i++) {
        StagingBuffer *stage = &uploader->stages[i];
        gpu_check(device, cudaMallocHost((void **)&stage->memory, UPLOADER_STAGE_BYTES),
                  "pin memory");
        gpu_check(device, cudaEventCreateWithFlags(&stage->sent, cudaEventDisableTiming),
                  "create an event");
    }
    return uploader;
}

void uploader_destroy(Uploader *uploader) {
    if (uploader == NULL) {
        return;
    }
    for (size_t i = 0; i < COUNT_OF(uploader->stages); i++) {
        cudaFreeHost(uploader->stages[i].memory);
        if (uploader->stages[i].sent != NULL) {
            cudaEventDestroy(uploader->stages[i].sent);
        }
    }
    for (size_t i = 0; i < uploader->stock_count; i++) {
        cudaFree(uploader->stocks[i].blocks);
    }
    cudaFree(uploader->scratch);
    thread_pool_destroy(uploader->threads);
    free(uploader->stocks);
    free(uploader);
}

Status uploader_scratch(GpuDevice *device, void **scratch, Error *error) {
    Uploader *uploader = uploader_of(device);
    if (uploader->scratch == NULL) {
        TRY(gpu_allocate(&device->base, UPLOADER_STAGE_BYTES, &uploader->scratch, error));
    }
    *scratch = uploader->scratch;
    return STATUS_OK;
}

static void fill_rows(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const Filling *filling = context;
    int32_t first = index * filling->task_rows;
    for (int32_t row = first; row < MIN(filling->rows, first + filling->task_rows); row++) {
        filling->write(filling->context, row, filling->memory + row * filling->row_bytes);
    }
}

void uploader_send(GpuDevice *device, RowWriter *write, const void *context, int32_t rows,
                   size_t row_bytes, void *destination) {
    Uploader *uploader = uploader_of(device);
    StagingBuffer *stage = &uploader->stages[uploader->stages_sent++ % COUNT_OF(uploader->stages)];
    const char *action = "upload weights";
    gpu_check(device, cudaEventSynchronize(stage->sent), action);
    int32_t task_rows = (int32_t)DIVIDE_UP(TASK_BYTES, row_bytes);
    Filling filling = {write, context, rows, task_rows, row_bytes, stage->memory};
    thread_pool_run(uploader->threads, DIVIDE_UP(rows, task_rows), fill_rows, &filling);
    gpu_check(device,
              cudaMemcpyAsync(destination, stage->memory, rows * row_bytes, cudaMemcpyHostToDevice,
                              device->stream),
              action);
    gpu_check(device, cudaEventRecord(stage->sent, device->stream), action);
}

static Status make_stock(GpuDevice *device, Stock *stock, Error *error) {
    size_t bytes = staged_row_bytes(stock->form, RANDOM_STOCK_NUMBERS);
    TRY(gpu_allocate(&device->base, bytes, &stock->blocks, error));
    void *numbers = random_stock(stock->source, stock->deviation);
    MatrixPart row = {.weights = {"", stock->source, 1, RANDOM_STOCK_NUMBERS, numbers},
                      .to_fp8 = stock->to_fp8};
    char *staged = memory_allocate(1, bytes);
    stock->fp8_scale = stage_row(&row, 0, stock->form, staged);
    gpu_copy(&device->base, stock->blocks, staged, bytes, true);
    free(staged);
    free(numbers);
    return STATUS_OK;
}

Status uploader_stock(GpuDevice *device, const MatrixPart *part, RowForm form, Stock *stock,
                      Error *error) {
    Uploader *uploader = uploader_of(device);
    *stock = (Stock){part->weights.format, part->random_deviation, part->to_fp8, form, NULL, 1};
    for (size_t i = 0; i < uploader->stock_count; i++) {
        const Stock *known = &uploader->stocks[i];
        if (known->source == stock->source && known->deviation == stock->deviation &&
            known->to_fp8 == stock->to_fp8 && known->form.is_bare == form.is_bare &&
            known->form.format == form.format) {
            *stock = *known;
            return STATUS_OK;
        }
    }
    TRY(make_stock(device, stock, error));
    MEMORY_APPEND(uploader->stocks, uploader->stock_count, uploader->stock_capacity, *stock);
    return STATUS_OK;
}
