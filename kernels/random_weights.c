#include "kernels/random_weights.h"

#include <math.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/device.h"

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

RandomStock random_stock_for(RandomStocks *stocks, const MatrixPart *part) {
    RandomStock stock = {part->weights.format, part->random_deviation, .seed = ++stocks->parts};
    for (size_t i = 0; i < stocks->count; i++) {
        const RandomStock *kept = &stocks->items[i];
        if (kept->format == stock.format && kept->deviation == stock.deviation) {
            stock.numbers = kept->numbers;
            return stock;
        }
    }
    stock.numbers = random_stock(stock.format, stock.deviation);
    ARRAY_APPEND(stocks, stock);
    return stock;
}

void random_stock_draw(const RandomStock *stock, size_t first, size_t count, char *weights) {
    int32_t unit = MAX(format_block_size(stock->format), BACKEND_WIDTH_UNIT);
    size_t bytes = format_bytes(stock->format, unit);
    for (size_t i = first / unit; i < DIVIDE_UP(first + count, unit); i++, weights += bytes) {
        uint32_t pick = random_stock_pick(stock->seed, i, RANDOM_STOCK_NUMBERS / unit);
        memcpy(weights, (const char *)stock->numbers + pick * bytes, bytes);
    }
}

void random_stocks_free(RandomStocks *stocks) {
    for (size_t i = 0; i < stocks->count; i++) {
        free(stocks->items[i].numbers);
    }
    free(stocks->items);
}
