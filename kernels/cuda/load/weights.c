#include "kernels/cuda/load/weights.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "kernels/cuda/load/uploader.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/fp8.h"
#include "kernels/random_weights.h"

// Rows of a matrix on their way to the device.
typedef struct {
    const GpuMatrix *matrix;
    const MatrixPart *parts;
    RowForm form;
    size_t row_bytes;
    int32_t first;
    int32_t end;
    float *fp8_scales; // [outputs], if the rows are bare.
} Transfer;

// Turns a row of the device's matrix into a part, and a row of that part.
static const MatrixPart *find_source(const GpuMatrix *matrix, const MatrixPart *parts,
                                     int32_t *row) {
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

static void write_row(const void *context, int32_t index, char *destination) {
    const Transfer *transfer = context;
    int32_t row = transfer->first + index;
    const MatrixPart *part = find_source(transfer->matrix, transfer->parts, &row);
    float scale = stage_row(part, row, transfer->form, destination);
    if (transfer->form.is_bare) {
        transfer->fp8_scales[transfer->first + index] = scale;
    }
}

// One launch for each part that the rows belong to.
static Status fill_dummy_rows(Gpu *gpu, const Transfer *transfer, char *destination, Error *error) {
    const GpuMatrix *matrix = transfer->matrix;
    int32_t block_size = staged_block_size(transfer->form);
    int32_t all = transfer->end - transfer->first;
    int32_t end = matrix->is_interleaved ? 2 * GATE_INTERLEAVE : all;
    for (int32_t done = 0, run; done < end; done += run) {
        int32_t row = transfer->first + done;
        const MatrixPart *part = find_source(matrix, transfer->parts, &row);
        run = matrix->is_interleaved ? GATE_INTERLEAVE : MIN(part->weights.rows - row, end - done);
        Stock stock;
        TRY(uploader_stock(gpu->device, part, transfer->form, &stock, error));
        DummyRows dummy = {
            .stock = stock.blocks,
            .stock_blocks = RANDOM_STOCK_NUMBERS / block_size,
            .block_bytes = (int32_t)staged_row_bytes(transfer->form, block_size),
            .row_blocks = DIVIDE_UP(matrix->inputs, block_size),
            .rows = matrix->is_interleaved ? all / 2 : run,
            .seed = ++gpu->dummy_seeds,
            .output = destination + done * transfer->row_bytes,
            .run = run,
        };
        launch_dummy_rows(gpu, &dummy);
        for (int32_t i = 0; i < dummy.rows && transfer->form.is_bare; i++) {
            transfer->fp8_scales[transfer->first + done + i + i / run * run] = stock.fp8_scale;
        }
    }
    return STATUS_OK;
}

// Of the first `outputs` of a segment, on the device.
static size_t stored_bytes(const Transfer *transfer, const Segment *segment, size_t outputs) {
    const GpuMatrix *matrix = transfer->matrix;
    if (!matrix->is_packed) {
        return outputs * transfer->row_bytes;
    }
    return DIVIDE_UP(outputs, PANEL_OUTPUTS) * DIVIDE_UP(matrix->inputs, PANEL_INPUTS) *
           segment->packing.bytes;
}

// A stage at a time.
static Status upload_member(Gpu *gpu, Transfer transfer, const Segment *segment, char *weights,
                            Error *error) {
    const GpuMatrix *matrix = transfer.matrix;
    int32_t stage_outputs =
        UPLOADER_STAGE_BYTES / PANEL_OUTPUTS / transfer.row_bytes * PANEL_OUTPUTS;
    if (stage_outputs == 0) {
        return error_set(error, STATUS_TOO_LARGE, "a row is over %d bytes",
                         UPLOADER_STAGE_BYTES / PANEL_OUTPUTS);
    }
    for (int32_t done = 0; done < segment->outputs; done += stage_outputs) {
        int32_t outputs = MIN(segment->outputs - done, stage_outputs);
        transfer.first = segment->first_output + done;
        transfer.end = transfer.first + outputs;
        char *destination = weights + stored_bytes(&transfer, segment, done);
        void *rows = destination;
        if (matrix->is_packed) {
            TRY(uploader_scratch(gpu->device, &rows, error));
        }
        if (transfer.parts->random_deviation > 0) {
            TRY(fill_dummy_rows(gpu, &transfer, rows, error));
        } else {
            uploader_send(gpu->device, write_row, &transfer, outputs, transfer.row_bytes, rows);
        }
        if (matrix->is_packed) {
            launch_repack(gpu, transfer.form.format, rows, outputs, matrix->inputs, destination);
        }
    }
    return gpu_status(gpu->device, error);
}

static Status upload_segment(Gpu *gpu, Transfer transfer, int32_t part_count, Segment *segment,
                             Error *error) {
    const GpuMatrix *matrix = transfer.matrix;
    transfer.row_bytes = staged_row_bytes(transfer.form, matrix->inputs);
    size_t bytes = stored_bytes(&transfer, segment, segment->outputs);
    TRY(instance_reserve(&gpu->base, matrix->members * bytes, &segment->weights, error));
    for (int32_t member = 0; member < matrix->members; member++, transfer.parts += part_count) {
        TRY(upload_member(gpu, transfer, segment, (char *)segment->weights + member * bytes,
                          error));
    }
    return STATUS_OK;
}

static Format stored_format(const Gpu *gpu, const MatrixPart *part) {
    Format format = part->to_fp8 ? FORMAT_FP8 : part->weights.format;
    return format == FORMAT_FP8 || format_is_quantized(format) ? format
                                                               : gpu->base.activation_format;
}

static bool has_blocks(const MatrixPart *part) {
    return part->scales.inputs > 0 && part->scales.inputs < part->weights.columns;
}

// Whether the product can be all in FP8, as device.h describes.
static bool suits_fp8(const Gpu *gpu, const MatrixPart *parts, int32_t count, bool is_grouped) {
    bool suits = gpu->base.device->rounds_inputs_to_fp8 && parts->weights.columns % 16 == 0 &&
                 (has_blocks(parts) || !is_grouped);
    for (const MatrixPart *part = parts; part < parts + count; part++) {
        suits = suits && stored_format(gpu, part) == FORMAT_FP8 &&
                part->weights.rows % BACKEND_WIDTH_UNIT == 0 &&
                has_blocks(part) == has_blocks(parts) &&
                (!has_blocks(part) || part->scales.outputs % GATE_INTERLEAVE == 0);
    }
    return suits;
}

// Neighbouring parts that are stored alike share a segment. Gives each segment's format.
static void divide(const Gpu *gpu, const MatrixPart *parts, int32_t part_count, GpuMatrix *matrix,
                   Format *formats) {
    INVARIANT(part_count <= MATRIX_MOST_SEGMENTS);
    matrix->inputs = parts[0].weights.columns;
    for (int32_t i = 0; i < part_count; i++) {
        Format format = stored_format(gpu, &parts[i]);
        if (i == 0 || format != formats[matrix->segment_count - 1]) {
            formats[matrix->segment_count] = format;
            matrix->segments[matrix->segment_count++] =
                (Segment){.packing = packing_of(format), .first_output = matrix->outputs};
        }
        matrix->segments[matrix->segment_count - 1].outputs += parts[i].weights.rows;
        matrix->outputs += parts[i].weights.rows;
    }
}

// `pointer` is as for instance_reserve.
static Status upload_copy(Gpu *gpu, const void *values, size_t bytes, void *pointer, Error *error) {
    TRY(instance_reserve(&gpu->base, bytes, pointer, error));
    gpu_copy(gpu->base.device, *(void **)pointer, values, bytes, true);
    return gpu_status(gpu->device, error);
}

// One value for each output of each member.
static Status upload_vector(Gpu *gpu, const GpuMatrix *matrix, const float *values, float **vector,
                            Error *error) {
    size_t bytes = (size_t)matrix->members * matrix->outputs * sizeof *values;
    return upload_copy(gpu, values, bytes, vector, error);
}

static Status upload_points(Gpu *gpu, Format format, Error *error) {
    const BlockLayout *layout = block_layout(format);
    const Lattice *lattice = &layout->lattice;
    int32_t size = lattice->point_size;
    int32_t count = 1 << (lattice->low_indices.width + lattice->high_indices.width);
    uint16_t *points = memory_allocate((size_t)count * size, sizeof *points);
    for (int32_t index = 0; index < count; index++) {
        uint8_t codes[BLOCK_MAX_POINT_SIZE];
        lattice_point(lattice, index, codes);
        for (int32_t i = 0; i < size; i++) {
            float magnitude = lattice->unit * (float)block_level(layout, codes[i]);
            format_pack(gpu->base.activation_format, &magnitude, 1, &points[index * size + i]);
        }
    }
    size_t bytes = (size_t)count * size * sizeof *points;
    Status status = upload_copy(gpu, points, bytes, &gpu->lattice_points[format], error);
    free(points);
    return status;
}

// `part` is the first member's.
static Status upload_orders(Gpu *gpu, const GpuMatrix *matrix, const MatrixPart *part,
                            int32_t part_count, Segment *segment, Error *error) {
    gpu->has_input_orders = true;
    size_t bytes = matrix->inputs * sizeof *part->input_order;
    TRY(instance_reserve(&gpu->base, matrix->members * bytes, &segment->input_orders, error));
    for (int32_t member = 0; member < matrix->members; member++, part += part_count) {
        gpu_copy(gpu->base.device, segment->input_orders + (size_t)member * matrix->inputs,
                 part->input_order, bytes, true);
    }
    return gpu_status(gpu->device, error);
}

// What a segment needs beside its panels.
static Status upload_tables(Gpu *gpu, const Transfer *transfer, int32_t part_count,
                            Segment *segment, Error *error) {
    Format format = transfer->form.format;
    if (segment->packing.levels == LEVELS_LATTICE && gpu->lattice_points[format] == NULL) {
        TRY(upload_points(gpu, format, error));
    }
    segment->packing.points = gpu->lattice_points[format];
    int32_t row = segment->first_output;
    const MatrixPart *part = find_source(transfer->matrix, transfer->parts, &row);
    return part->input_order != NULL
               ? upload_orders(gpu, transfer->matrix, part, part_count, segment, error)
               : STATUS_OK;
}

// The members are alike, so the first shows whether there is a bias.
static Status upload_bias(Gpu *gpu, const MatrixPart *parts, int32_t part_count, GpuMatrix *matrix,
                          Error *error) {
    int32_t count = matrix->members * matrix->outputs;
    float *values = NULL;
    for (int32_t i = 0; i < (values != NULL ? count : matrix->outputs); i++) {
        int32_t row = i % matrix->outputs;
        const MatrixPart *member = parts + (size_t)(i / matrix->outputs) * part_count;
        const HostTensor *bias = &find_source(matrix, member, &row)->bias;
        if (bias->data != NULL) {
            values = values != NULL ? values : memory_allocate(count, sizeof *values);
            format_unpack(bias->format, tensor_address(bias, row), 1, &values[i]);
        }
    }
    Status status =
        values != NULL ? upload_vector(gpu, matrix, values, &matrix->bias, error) : STATUS_OK;
    free(values);
    return status;
}

// The kernel divides by them, so one that is negligible beside its output's largest is raised.
static void read_block_scales(const MatrixPart *part, int32_t row, size_t steps, float *scales) {
    float least = 0x1p-100f;
    for (size_t step = 0; step < steps; step++) {
        scales[step * TILE_SCALES] = fp8_stored_scale(part, row, (int32_t)step * PANEL_INPUTS);
        least = fmaxf(least, 0x1p-40f * scales[step * TILE_SCALES]);
    }
    for (size_t step = 0; step < steps; step++) {
        scales[step * TILE_SCALES] = fmaxf(scales[step * TILE_SCALES], least);
    }
}

// The last tile is filled up with the last output's.
static Status upload_block_scales(Gpu *gpu, const MatrixPart *parts, int32_t part_count,
                                  GpuMatrix *matrix, Error *error) {
    size_t steps = DIVIDE_UP(matrix->inputs, PANEL_INPUTS);
    size_t member_runs = (size_t)DIVIDE_UP(matrix->outputs, TILE_OUTPUTS) * TILE_SCALES;
    size_t runs = matrix->members * member_runs;
    float *scales = memory_allocate(runs * steps, sizeof *scales);
    for (size_t run = 0; run < runs; run++) {
        int32_t row = MIN((int32_t)(run % member_runs) * GATE_INTERLEAVE, matrix->outputs - 1);
        const MatrixPart *part = find_source(matrix, parts + run / member_runs * part_count, &row);
        size_t place = run % TILE_SCALES;
        read_block_scales(part, row, steps, scales + (run - place) * steps + place);
    }
    Status status =
        upload_copy(gpu, scales, runs * steps * sizeof *scales, &matrix->fp8_scales, error);
    free(scales);
    return status;
}

static Status upload_bare_fp8(Gpu *gpu, const MatrixPart *parts, int32_t part_count,
                              GpuMatrix *matrix, Error *error) {
    gpu->has_fp8_products = true;
    matrix->has_fp8_blocks = has_blocks(parts);
    float *scales = memory_allocate(matrix->outputs, sizeof *scales);
    Transfer transfer = {
        .matrix = matrix, .parts = parts, .form = {FORMAT_FP8, true}, .fp8_scales = scales};
    Status status = upload_segment(gpu, transfer, part_count, &matrix->segments[0], error);
    if (status == STATUS_OK) {
        status = matrix->has_fp8_blocks
                     ? upload_block_scales(gpu, parts, part_count, matrix, error)
                     : upload_vector(gpu, matrix, scales, &matrix->fp8_scales, error);
    }
    free(scales);
    return status;
}

static Status upload_matrix(Gpu *gpu, MatrixKind kind, const MatrixPart *parts, int32_t part_count,
                            bool is_grouped, GpuMatrix *matrix, Error *error) {
    Format formats[MATRIX_MOST_SEGMENTS] = {0};
    divide(gpu, parts, part_count, matrix, formats);
    matrix->is_interleaved = kind == MATRIX_GATE_UP && matrix->segment_count == 1;
    TRY(upload_bias(gpu, parts, part_count, matrix, error));
    if (suits_fp8(gpu, parts, matrix->members * part_count, is_grouped)) {
        return upload_bare_fp8(gpu, parts, part_count, matrix, error);
    }
    // Off Hopper, our own kernel needs panels. cuBLASLt has no grouped GEMM, rounds a bias to 16
    // bits, and orders its sums by the size of the batch.
    bool is_plain = matrix->segment_count == 1 && formats[0] == gpu->base.activation_format;
    bool suits_cublas = !is_grouped && matrix->bias == NULL && !gpu->device->deterministic;
    matrix->is_packed = !is_plain || !(gpu->device->hopper || suits_cublas);
    for (int32_t i = 0; i < matrix->segment_count; i++) {
        Transfer transfer = {.matrix = matrix, .parts = parts, .form = {formats[i], false}};
        TRY(upload_segment(gpu, transfer, part_count, &matrix->segments[i], error));
        TRY(upload_tables(gpu, &transfer, part_count, &matrix->segments[i], error));
    }
    return STATUS_OK;
}

static LoadedMatrix *add_matrix(Gpu *gpu, const MatrixPart *parts, int32_t part_count,
                                int32_t members) {
    LoadedMatrix *matrix = memory_allocate(1, sizeof *matrix);
    matrix->shape = (MatrixGroup){matrix_of_parts(parts, part_count), members};
    matrix->own.members = members;
    gpu->matrices = memory_grow(gpu->matrices, &gpu->matrix_capacity, gpu->matrix_count + 1,
                                sizeof(LoadedMatrix *));
    return gpu->matrices[gpu->matrix_count++] = matrix;
}

Status gpu_load_matrix(Instance *instance, MatrixKind kind, const MatrixPart *parts,
                       int32_t part_count, Matrix **loaded, Error *error) {
    Gpu *gpu = gpu_enter(instance);
    LoadedMatrix *matrix = add_matrix(gpu, parts, part_count, 1);
    *loaded = &matrix->shape.member;
    return upload_matrix(gpu, kind, parts, part_count, false, &matrix->own, error);
}

Status gpu_load_matrix_group(Instance *instance, MatrixKind kind, const MatrixPart *parts,
                             int32_t part_count, int32_t count, MatrixGroup **group, Error *error) {
    Gpu *gpu = gpu_enter(instance);
    LoadedMatrix *matrix = add_matrix(gpu, parts, part_count, count);
    *group = &matrix->shape;
    return upload_matrix(gpu, kind, parts, part_count, true, &matrix->own, error);
}

void gpu_free_matrices(Gpu *gpu) {
    for (size_t i = 0; i < gpu->matrix_count; i++) {
        free(gpu->matrices[i]);
    }
    free(gpu->matrices);
}
