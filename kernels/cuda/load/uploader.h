// The two ways in which rows of weights reach the device: from the host, or from a random stock.
#pragma once

#include "kernels/cuda/load/staging.h"
#include "kernels/cuda/runtime/gpu.h"

enum {
    UPLOADER_STAGE_BYTES = 32 << 20,
};

// Writes one row as it is to cross the bus. Several threads call it at once.
typedef void RowWriter(const void *context, int32_t row, char *destination);

// It may be NULL. A device makes its uploader when it first needs one.
void uploader_destroy(Uploader *uploader);

// Room on the device for a stage's rows, before they become panels.
Status uploader_scratch(GpuDevice *device, void **scratch, Error *error);

// At most a stage of them.
void uploader_send(GpuDevice *device, RowWriter *write, const void *context, int32_t rows,
                   size_t row_bytes, void *destination);

// A random part's stock on the device, as staging.h writes a row.
typedef struct {
    Format source;
    float deviation;
    bool to_fp8;
    RowForm form;
    void *blocks;
    float fp8_scale;
} Stock;

Status uploader_stock(GpuDevice *device, const MatrixPart *part, RowForm form, Stock *stock,
                      Error *error);
