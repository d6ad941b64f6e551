#include "kernels/random_weights.h"

#include <math.h>
#include <stdlib.h>

#include "config/base/memory.h"

void *random_stock(Format format, float deviation) {
    float *values = memory_allocate(RANDOM_STOCK_NUMBERS, sizeof *values);
    // Each number has its opposite, since the stock's mean would add up along every row.
    for (uint32_t i = 0; i < RANDOM_STOCK_NUMBERS / 2; i++) {
        float uniform = (float)random_stock_pick(0, i, 1 << 24) / (1 << 23) - 1;
        values[i] = sqrtf(3) * deviation * uniform;
        values[RANDOM_STOCK_NUMBERS / 2 + i] = -values[i];
    }
    void *stock = memory_allocate(1, format_bytes(format, RANDOM_STOCK_NUMBERS));
    format_pack(format, values, RANDOM_STOCK_NUMBERS, stock);
    free(values);
    return stock;
}
