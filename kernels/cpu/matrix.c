#include "kernels/cpu/matrix.h"

#include <string.h>

#include "config/base/numbers.h"

enum {
    SLAB_BYTES = 256 << 20, // What is never used is never backed by memory.
    STRETCH = 256,          // Inputs moved at a time: that much of a panel stays in the cache.
};

typedef struct {
    Matrix *matrix;
    MatrixKind kind;
    const MatrixPart *parts;
} Repacking;

static Status slab_take(Host *host, CpuSlab *slab, size_t bytes, void **memory, Error *error) {
    if (bytes > slab->left) {
        size_t size = MAX(bytes, SLAB_BYTES);
        TRY(host_reserve(host, size, memory, error));
        host->allocated_bytes -= size;
        *slab = (CpuSlab){*memory, size};
    }
    host->allocated_bytes += bytes;
    *memory = slab->next;
    slab->next += bytes;
    slab->left -= bytes;
    return STATUS_OK;
}

// Copies `count` weights of one output between a plain row and a panel. The strides count units of
// `interleave` weights.
static void copy_weights(const Matrix *matrix, char *to, size_t to_stride, const char *from,
                         size_t from_stride, int32_t count) {
    size_t units = count / matrix->interleave;
    if (format_bytes(matrix->format, matrix->interleave) == sizeof(uint32_t)) {
        for (size_t i = 0; i < units; i++) {
            memcpy(to + 4 * i * to_stride, from + 4 * i * from_stride, 4);
        }
    } else {
        for (size_t i = 0; i < units; i++) {
            memcpy(to + 2 * i * to_stride, from + 2 * i * from_stride, 2);
        }
    }
}

static char *weight_address(const Matrix *matrix, int32_t panel, int32_t column, int32_t input) {
    size_t index = (size_t)input * CPU_PANEL + (size_t)column * matrix->interleave;
    return matrix->weights + panel * matrix->panel_bytes + format_bytes(matrix->format, index);
}

// The part and its row that fill a column of a panel; NULL for padding.
static const MatrixPart *find_source(const Repacking *job, int32_t panel, int32_t column,
                                     int32_t *row) {
    int32_t width = job->kind == MATRIX_GATED ? CPU_PANEL / 2 : CPU_PANEL;
    const MatrixPart *part = &job->parts[column / width];
    *row = panel * width + column % width;
    if (*row >= job->matrix->outputs) {
        return NULL;
    }
    for (; *row >= part->weights.rows; part++) {
        *row -= part->weights.rows;
    }
    return part;
}

static const char *element(const HostTensor *tensor, size_t index) {
    return (const char *)tensor->data + format_bytes(tensor->format, index);
}

static void repack_stretch(const Repacking *job, int32_t panel, int32_t column, int32_t input) {
    static const float zeros[STRETCH] = {0};
    const Matrix *matrix = job->matrix;
    int32_t count = MIN(STRETCH, matrix->inputs - input);
    int32_t row = 0;
    const MatrixPart *part = find_source(job, panel, column, &row);
    const void *source = zeros;
    float values[STRETCH];
    float converted[STRETCH];
    if (part != NULL) {
        source = element(&part->weights, (size_t)row * matrix->inputs + input);
    }
    if (part != NULL && part->weights.format != matrix->format) {
        format_unpack(part->weights.format, source, count, values);
        format_pack(matrix->format, values, count, converted);
        source = converted;
    }
    copy_weights(matrix, weight_address(matrix, panel, column, input), CPU_PANEL, source, 1, count);
}

static void repack_panel(void *context, int32_t panel, int32_t thread) {
    const Repacking *job = context;
    (void)thread;
    for (int32_t input = 0; input < job->matrix->inputs; input += STRETCH) {
        for (int32_t column = 0; column < CPU_PANEL; column++) {
            repack_stretch(job, panel, column, input);
        }
    }
    for (int32_t column = 0; column < CPU_PANEL; column++) {
        int32_t row = 0;
        const MatrixPart *part = find_source(job, panel, column, &row);
        float *bias = &job->matrix->biases[panel * CPU_PANEL + column];
        *bias = 0;
        if (part != NULL && part->bias.data != NULL) {
            format_unpack(part->bias.format, element(&part->bias, row), 1, bias);
        }
    }
}

static Matrix describe(Format activation_format, MatrixKind kind, const MatrixPart *parts,
                       int32_t part_count) {
    Matrix matrix = {
        .format = parts[0].weights.format,
        .interleave = 1,
        .inputs = parts[0].weights.columns,
    };
    int32_t columns = 0;
    for (int32_t i = 0; i < part_count; i++) {
        columns += parts[i].weights.rows;
        if (parts[i].weights.format != matrix.format || format_is_quantized(matrix.format)) {
            matrix.format = FORMAT_F32;
        }
    }
    if (activation_format == FORMAT_BF16) {
        matrix.format = FORMAT_BF16;
        matrix.interleave = 2;
    }
    matrix.outputs = kind == MATRIX_GATED ? columns / 2 : columns;
    matrix.panels = DIVIDE_UP(columns, CPU_PANEL);
    matrix.panel_bytes = format_bytes(matrix.format, (size_t)matrix.inputs * CPU_PANEL);
    return matrix;
}

Status cpu_matrix_load(Host *host, CpuSlab *slab, ThreadPool *threads, MatrixKind kind,
                       const MatrixPart *parts, int32_t part_count, Matrix **loaded, Error *error) {
    Matrix matrix = describe(host->backend.activation_format, kind, parts, part_count);
    INVARIANT(matrix.inputs % BACKEND_WIDTH_UNIT == 0);
    size_t header_bytes = ROUND_UP(sizeof matrix, BACKEND_ALIGNMENT);
    size_t bias_bytes = (size_t)matrix.panels * CPU_PANEL * sizeof(float);
    size_t bytes = header_bytes + bias_bytes + matrix.panels * matrix.panel_bytes;
    void *memory = NULL;
    Status status = slab_take(host, slab, bytes, &memory, error);
    if (status != STATUS_OK) {
        return error_wrap(error, status, "%s", parts[0].weights.name);
    }
    matrix.biases = (float *)((char *)memory + header_bytes);
    matrix.weights = (char *)memory + header_bytes + bias_bytes;
    *loaded = memcpy(memory, &matrix, sizeof matrix);
    thread_pool_run(threads, matrix.panels, repack_panel, &(Repacking){*loaded, kind, parts});
    return STATUS_OK;
}

void cpu_matrix_read(const Matrix *matrix, int32_t output, float *values) {
    for (int32_t input = 0; input < matrix->inputs; input += STRETCH) {
        int32_t count = MIN(STRETCH, matrix->inputs - input);
        const char *source = weight_address(matrix, output / CPU_PANEL, output % CPU_PANEL, input);
        char packed[STRETCH * sizeof(float)];
        copy_weights(matrix, packed, 1, source, CPU_PANEL, count);
        format_unpack(matrix->format, packed, count, values + input);
    }
}
