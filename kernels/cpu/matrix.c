#include "kernels/cpu/matrix.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/fp8.h"

enum {
    SLAB_BYTES = 256 << 20, // What is never used is never backed by memory.
    STRETCH = 256,          // Inputs moved at a time: that much of a panel stays in the cache.
};

typedef struct {
    const CpuPart *part;
    const MatrixPart *source;
} Repacking;

static Status slab_take(Host *host, CpuSlab *slab, size_t bytes, void **memory, Error *error) {
    bytes = ROUND_UP(bytes, BACKEND_ALIGNMENT);
    size_t size = bytes > slab->left ? MAX(bytes, SLAB_BYTES) : 0;
    if (size > 0) {
        TRY(instance_reserve(&host->base, size, &slab->next, error));
        slab->left = size;
    }
    host->base.allocated_bytes += bytes - size;
    host->base.device->allocated_bytes += bytes - size;
    *memory = slab->next;
    slab->next += bytes;
    slab->left -= bytes;
    return STATUS_OK;
}

// Copies `count` weights of one output between a plain row and a panel. The strides count units of
// `interleave` weights.
static void copy_floats(const CpuPart *part, char *to, size_t to_stride, const char *from,
                        size_t from_stride, int32_t count) {
    size_t units = count / part->interleave;
    if (format_bytes(part->format, part->interleave) == sizeof(uint32_t)) {
        for (size_t i = 0; i < units; i++) {
            memcpy(to + 4 * i * to_stride, from + 4 * i * from_stride, 4);
        }
    } else {
        for (size_t i = 0; i < units; i++) {
            memcpy(to + 2 * i * to_stride, from + 2 * i * from_stride, 2);
        }
    }
}

// Of a float, or of the block that begins at `input`.
static char *weight_address(const CpuPart *part, int32_t output, int32_t input) {
    char *panel = part->weights + output / CPU_PANEL * part->panel_stride;
    if (part->blocks.layout != NULL) {
        return panel + (size_t)(input / part->blocks.layout->size) * part->blocks.block_bytes;
    }
    size_t index = (size_t)input * CPU_PANEL + (size_t)(output % CPU_PANEL) * part->interleave;
    return panel + format_bytes(part->format, index);
}

static void repack_floats(const CpuPart *part, Format format, const char *source, int32_t count,
                          char *stored) {
    float values[STRETCH];
    float converted[STRETCH];
    if (format != part->format) {
        format_unpack(format, source, count, values);
        format_pack(part->format, values, count, converted);
        source = (const char *)converted;
    }
    copy_floats(part, stored, CPU_PANEL, source, 1, count);
}

static void repack_blocks(const BlockPanel *panel, int32_t column, const char *source,
                          int32_t count, char *stored) {
    for (int32_t done = 0; done < count; done += panel->layout->size) {
        Block block;
        block_decode(panel->layout, source, &block);
        block_panel_write(panel, stored, column, &block);
        source += panel->layout->bytes;
        stored += panel->block_bytes;
    }
}

static void repack_outputs(const CpuPart *part, const MatrixPart *source, int32_t first,
                           int32_t columns) {
    for (int32_t input = 0; input < part->inputs; input += STRETCH) {
        int32_t count = MIN(STRETCH, part->inputs - input);
        for (int32_t output = first; output < first + columns; output++) {
            const char *row =
                tensor_address(&source->weights, (size_t)output * part->inputs + input);
            char *stored = weight_address(part, output, input);
            if (part->blocks.layout != NULL) {
                repack_blocks(&part->blocks, output - first, row, count, stored);
            } else {
                repack_floats(part, source->weights.format, row, count, stored);
            }
        }
    }
}

static void widen_outputs(const CpuPart *part, const MatrixPart *source, int32_t first,
                          int32_t columns) {
    float *weights = memory_allocate(part->inputs, sizeof *weights);
    for (int32_t output = first; output < first + columns; output++) {
        fp8_read_weights(source, output, weights);
        for (int32_t input = 0; input < part->inputs; input += STRETCH) {
            repack_floats(part, FORMAT_F32, (const char *)(weights + input),
                          MIN(STRETCH, part->inputs - input), weight_address(part, output, input));
        }
    }
    free(weights);
}

static void repack_panel(void *context, int32_t panel, int32_t thread) {
    const CpuPart *part = ((const Repacking *)context)->part;
    const MatrixPart *source = ((const Repacking *)context)->source;
    (void)thread;
    int32_t first = panel * CPU_PANEL;
    int32_t columns = MIN(CPU_PANEL, part->outputs - first);
    if (columns < CPU_PANEL) {
        memset(weight_address(part, first, 0), 0, part->panel_bytes);
    }
    if (fp8_is_used(source)) {
        widen_outputs(part, source, first, columns);
    } else {
        repack_outputs(part, source, first, columns);
    }
    memset(part->biases + first, 0, CPU_PANEL * sizeof(float));
    if (source->bias.data != NULL) {
        const char *biases = tensor_address(&source->bias, first);
        format_unpack(source->bias.format, biases, columns, part->biases + first);
    }
}

static CpuPart describe(const Instance *instance, const MatrixPart *source) {
    const HostTensor *weights = &source->weights;
    CpuPart part = {
        // FP8 is widened to the model's own floats, as the KV is by default.
        .format = fp8_is_used(source) ? instance->default_kv_format : weights->format,
        .interleave = 1,
        .inputs = weights->columns,
        .outputs = weights->rows,
        .panels = DIVIDE_UP(weights->rows, CPU_PANEL),
    };
    INVARIANT(part.inputs % MAX(BACKEND_WIDTH_UNIT, format_block_size(part.format)) == 0);
    if (format_is_quantized(part.format)) {
        part.blocks = block_panel_of(part.format);
        part.panel_bytes =
            (size_t)(part.inputs / part.blocks.layout->size) * part.blocks.block_bytes;
        return part;
    }
    if (instance->activation_format == FORMAT_BF16) {
        part.format = FORMAT_BF16;
        part.interleave = 2;
    }
    part.panel_bytes = format_bytes(part.format, (size_t)part.inputs * CPU_PANEL);
    return part;
}

float cpu_matrix_growth(const Instance *instance, Format format) {
    MatrixPart source = {
        .weights = {.format = format, .rows = CPU_PANEL, .columns = BLOCK_MAX_SIZE}};
    return (float)describe(instance, &source).panel_bytes /
           (float)format_bytes(format, (size_t)CPU_PANEL * BLOCK_MAX_SIZE);
}

// Lays the panels out in the order in which a product reads them.
static Status place_parts(Host *host, CpuSlab *slab, MatrixKind kind, CpuPart *parts,
                          int32_t part_count, Error *error) {
    size_t bytes = 0;
    for (CpuPart *part = parts; part < parts + part_count; part++) {
        size_t bias_bytes = (size_t)part->panels * CPU_PANEL * sizeof(float);
        TRY(slab_take(host, slab, bias_bytes, (void **)&part->biases, error));
        bytes += part->panels * part->panel_bytes;
    }
    char *weights = NULL;
    TRY(slab_take(host, slab, bytes, (void **)&weights, error));
    for (CpuPart *part = parts; part < parts + part_count; part++) {
        part->weights = weights;
        part->panel_stride = kind == MATRIX_GATE_UP ? bytes / part->panels : part->panel_bytes;
        weights += kind == MATRIX_GATE_UP ? part->panel_bytes : part->panels * part->panel_bytes;
    }
    return STATUS_OK;
}

Status cpu_matrix_load(Host *host, CpuSlab *slab, ThreadPool *threads, MatrixKind kind,
                       const MatrixPart *parts, int32_t part_count, Matrix **loaded, Error *error) {
    size_t bytes = sizeof(CpuMatrix) + part_count * sizeof(CpuPart);
    TRY(slab_take(host, slab, bytes, (void **)loaded, error));
    CpuMatrix *matrix = (CpuMatrix *)*loaded;
    *matrix = (CpuMatrix){.shape = matrix_of_parts(parts, part_count)};
    for (int32_t i = 0; i < part_count; i++) {
        CpuPart *part = &matrix->parts[i];
        *part = describe(&host->base, &parts[i]);
        matrix->is_quantized |= format_is_quantized(part->format);
        matrix->panels += part->panels;
        if (parts[i].input_order != NULL && matrix->input_order == NULL) {
            size_t order_bytes = part->inputs * sizeof *matrix->input_order;
            TRY(slab_take(host, slab, order_bytes, (void **)&matrix->input_order, error));
            memcpy(matrix->input_order, parts[i].input_order, order_bytes);
        }
    }
    TRY(place_parts(host, slab, kind, matrix->parts, part_count, error));
    for (int32_t i = 0; i < part_count; i++) {
        MatrixPart source = parts[i];
        void *dummy = host_dummy_weights(host, &source);
        Repacking job = {&matrix->parts[i], &source};
        thread_pool_run(threads, job.part->panels, repack_panel, &job);
        free(dummy);
    }
    return STATUS_OK;
}

void cpu_matrix_read(const Matrix *matrix, int32_t output, float *values) {
    const CpuPart *part = &cpu_matrix(matrix)->parts[0];
    const BlockLayout *layout = part->blocks.layout;
    int32_t stretch = layout != NULL ? layout->size : STRETCH;
    for (int32_t input = 0; input < part->inputs; input += stretch) {
        const char *stored = weight_address(part, output, input);
        if (layout != NULL) {
            Block block;
            block_panel_read(&part->blocks, stored, output % CPU_PANEL, &block);
            block_dequantize(layout, &block, values + input);
        } else {
            int32_t count = MIN(stretch, part->inputs - input);
            char packed[STRETCH * sizeof(float)];
            copy_floats(part, packed, 1, stored, CPU_PANEL, count);
            format_unpack(part->format, packed, count, values + input);
        }
    }
}
