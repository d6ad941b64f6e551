#include "engine/quantize/packer.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/base/progress.h"
#include "kernels/thread_pool.h"

enum {
    WEIGHTS_PER_THREAD = 1 << 20, // In a batch of rows.
    STRETCH = 2048,               // Weights converted at a time: whole blocks of any format.
};

// Quantised formats keep their scales in float16.
static const float LARGEST_F16 = 65504;

// A batch of rows of one piece. A vector counts as a column, since its outputs are its numbers.
typedef struct {
    const PackedTensor *tensor;
    const HostTensor *piece;
    size_t width;
    int32_t first_row;
    char *packed;
    atomic_bool out_of_range;
} Batch;

typedef struct {
    ThreadPool *pool;
    int32_t threads;
    const Log *log;
    Output *output;
    double weights;
    double weights_done;
    double started;
    double shown_at;
} Packer;

static bool is_in_range(const float *values, size_t count, Format format) {
    float largest = format == FORMAT_F32 || format == FORMAT_BF16 ? FLT_MAX : LARGEST_F16;
    bool in_range = true;
    for (size_t i = 0; i < count; i++) {
        in_range &= fabsf(values[i]) <= largest;
    }
    return in_range;
}

// Where one of `count` rows or columns comes from.
static size_t untile(const HeadTiling *tiling, size_t index, size_t count) {
    const LinearShape *shape = tiling->shape;
    size_t first = count - (size_t)shape->heads * tiling->size;
    if (index < first) {
        return index;
    }
    size_t head = (index - first) / tiling->size;
    size_t source = head % shape->groups * linear_group_heads(shape) + head / shape->groups;
    return first + source * tiling->size + (index - first) % tiling->size;
}

// Copies `count` numbers of a row, from `column` on, in the piece's format.
static void gather(const Batch *batch, size_t row, size_t column, size_t count, char *numbers) {
    const PackedTensor *tensor = batch->tensor;
    const HostTensor *piece = batch->piece;
    const HeadTiling *tiling = &tensor->tiling;
    Strides strides = tensor->strides.row > 0 ? tensor->strides : (Strides){batch->width, 1};
    if (tensor->head_size > 0) {
        row = gguf_plain_row((int32_t)row, tensor->head_size);
    } else if (tiling->shape != NULL && !tiling->moves_columns) {
        row = untile(tiling, row, (size_t)piece->rows * piece->columns / batch->width);
    }
    for (size_t done = 0, run = count; done < count; done += run) {
        size_t source = column + done;
        if (tiling->moves_columns) {
            run = MIN(tiling->size - source % tiling->size, count - done);
            source = untile(tiling, source, batch->width);
        }
        strides_gather(piece, strides, row, source, run,
                       numbers + format_bytes(piece->format, done));
    }
}

static void pack_row(void *context, int32_t index, int32_t thread) {
    (void)thread;
    Batch *batch = context;
    const PackedTensor *tensor = batch->tensor;
    Format from = batch->piece->format;
    int32_t row = batch->first_row + index;
    for (size_t column = 0; column < batch->width; column += STRETCH) {
        size_t count = MIN(STRETCH, batch->width - column);
        float source[STRETCH]; // Room for any format.
        gather(batch, row, column, count, (char *)source);
        char *packed = batch->packed + format_bytes(tensor->format, index * batch->width + column);
        float values[STRETCH];
        format_unpack(from, source, count, values);
        if (!is_in_range(values, count, tensor->format)) {
            batch->out_of_range = true;
        } else if (from == tensor->format) {
            memcpy(packed, source, format_bytes(from, count));
        } else {
            format_pack(tensor->format, values, count, packed);
        }
    }
}

static void advance(Packer *packer, size_t weights) {
    packer->weights_done += (double)weights;
    double share = packer->weights_done / packer->weights;
    double now = clock_seconds();
    if (progress_is_due(packer->log, now - packer->shown_at, share == 1)) {
        char figures[64];
        snprintf(figures, sizeof figures, "of %.0f M weights, %.0f s to go", packer->weights / 1e6,
                 (now - packer->started) * (1 - share) / share);
        progress_show(packer->log, "quantising", share, figures);
        packer->shown_at = now;
    }
}

static Status pack_batch(Packer *packer, Batch *batch, int32_t rows, Error *error) {
    const PackedTensor *tensor = batch->tensor;
    thread_pool_run(packer->pool, rows, pack_row, batch);
    if (batch->out_of_range) {
        return error_set(error, STATUS_INVALID,
                         "tensor %s holds a number that is not finite, or too large for %s",
                         batch->piece->name, format_name(tensor->format));
    }
    size_t weights = rows * batch->width;
    advance(packer, weights);
    return output_append(packer->output, batch->packed, format_bytes(tensor->format, weights),
                         error);
}

static Status pack_piece(Packer *packer, const PackedTensor *tensor, const HostTensor *piece,
                         Error *error) {
    int32_t rows = piece->rows > 1 ? piece->rows : piece->columns;
    Batch batch = {.tensor = tensor, .piece = piece, .width = piece->rows > 1 ? piece->columns : 1};
    int32_t batch_rows = MIN(rows, packer->threads * (int32_t)(WEIGHTS_PER_THREAD / batch.width));
    batch.packed = memory_allocate(batch_rows, format_bytes(tensor->format, batch.width));
    Status status = STATUS_OK;
    for (; batch.first_row < rows && status == STATUS_OK; batch.first_row += batch_rows) {
        status = pack_batch(packer, &batch, MIN(batch_rows, rows - batch.first_row), error);
    }
    free(batch.packed);
    return status;
}

static Status pack_tensor(Packer *packer, const PackedTensor *tensor, Error *error) {
    for (size_t i = 0; i < tensor->piece_count; i++) {
        TRY(pack_piece(packer, tensor, &tensor->pieces[i], error));
    }
    return output_pad(packer->output, error);
}

HostTensor packed_listing(const PackedTensor *tensor) {
    int32_t rows = tensor->pieces[0].rows * (int32_t)tensor->piece_count;
    return (HostTensor){tensor->name.text, tensor->format, rows, tensor->pieces[0].columns, NULL};
}

Status pack_tensors(const PackedTensor *tensors, size_t count, int32_t threads, const Log *log,
                    Output *output, Error *error) {
    Packer packer = {thread_pool_create(threads), threads, log, output, .started = clock_seconds()};
    packer.shown_at = packer.started;
    for (size_t i = 0; i < count; i++) {
        HostTensor listing = packed_listing(&tensors[i]);
        packer.weights += (double)listing.rows * listing.columns;
    }
    Status status = STATUS_OK;
    for (size_t i = 0; i < count && status == STATUS_OK; i++) {
        status = pack_tensor(&packer, &tensors[i], error);
    }
    progress_clear(log);
    thread_pool_destroy(packer.pool);
    return status;
}
