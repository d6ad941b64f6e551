#include "kernels/lora.h"

#include <string.h>

#include "config/base/memory.h"

size_t lora_empty_bytes(const Instance *instance) {
    return instance->matrix_count * sizeof(LoraEntry);
}

size_t lora_matrix_bytes(const Instance *instance, const Matrix *matrix, int32_t rank) {
    size_t width = 0;
    for (int32_t i = 0; i < matrix->part_count; i++) {
        width += matrix->inputs + lora_stride(matrix->part_outputs[i]);
    }
    return format_bytes(instance->activation_format, width * ROUND_UP(rank, LORA_RANK_UNIT));
}

void lora_begin(const Instance *instance, Bytes *adapter) {
    for (int32_t i = 0; i < instance->matrix_count; i++) {
        bytes_append(adapter, &(LoraEntry){0}, sizeof(LoraEntry));
    }
}

// Pads both dimensions with zeros.
static void append_rows(Format format, const float *values, int32_t rank, int32_t width,
                        Bytes *adapter) {
    size_t row_bytes = format_bytes(format, lora_stride(width));
    size_t rows = ROUND_UP(rank, LORA_RANK_UNIT);
    AUTO_FREE char *packed = memory_allocate(rows, row_bytes);
    for (size_t row = 0; row < (size_t)rank; row++) {
        format_pack(format, values + row * width, width, packed + row * row_bytes);
    }
    bytes_append(adapter, packed, rows * row_bytes);
}

void lora_append(const Instance *instance, const Matrix *matrix, const LoraFactors *parts,
                 Bytes *adapter) {
    INVARIANT(matrix->inputs % BACKEND_WIDTH_UNIT == 0);
    Format format = instance->activation_format;
    LoraEntry entry = {.a = adapter->length};
    for (int32_t i = 0; i < matrix->part_count; i++) {
        int32_t rank = ROUND_UP(parts[i].rank, LORA_RANK_UNIT);
        if (rank > 0 && (i == 0 || parts[i].a != parts[i - 1].a)) {
            append_rows(format, parts[i].a, parts[i].rank, matrix->inputs, adapter);
            entry.rank += rank;
        }
        entry.parts[i] = (LoraPart){.first_rank = entry.rank - rank, .rank = rank};
    }
    for (int32_t i = 0; i < matrix->part_count; i++) {
        entry.parts[i].b = adapter->length;
        if (parts[i].rank > 0) {
            append_rows(format, parts[i].b, parts[i].rank, matrix->part_outputs[i], adapter);
        }
    }
    memcpy(adapter->data + matrix->index * sizeof entry, &entry, sizeof entry);
}
