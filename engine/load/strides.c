#include "engine/load/strides.h"

#include <string.h>

// With a constant `size`, each copy is one move.
static inline void gather(char *to, const char *from, size_t stride, size_t count, size_t size) {
    for (size_t i = 0; i < count; i++) {
        memcpy(to + i * size, from + i * stride * size, size);
    }
}

void strides_gather(const HostTensor *matrix, Strides strides, size_t row, size_t column,
                    size_t count, void *together) {
    const char *first = tensor_address(matrix, row * strides.row + column * strides.column);
    if (strides.column == 1) {
        memcpy(together, first, format_bytes(matrix->format, count));
    } else if (matrix->format == FORMAT_F32) {
        gather(together, first, strides.column, count, sizeof(float));
    } else {
        gather(together, first, strides.column, count, sizeof(uint16_t));
    }
}
