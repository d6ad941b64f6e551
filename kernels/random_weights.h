// Dummy weights, for timing a model without its files. Rounding billions of numbers to a quantised
// format would take minutes, so a matrix is picked, block by block, from a small stock.
#pragma once

#include "kernels/matrix.h"
#include "kernels/quant/block.h"

enum {
    RANDOM_STOCK_NUMBERS = 1 << 16,
};

// RANDOM_STOCK_NUMBERS numbers in `format`, always the same. The caller frees them.
void *random_stock(Format format, float deviation);

typedef struct {
    Format format;
    float deviation;
    void *numbers;
    uint32_t seed; // Of one part's weights.
} RandomStock;

// Kept from one matrix to the next, since quantising a stock takes longer than drawing an expert.
typedef struct {
    RandomStock *items;
    size_t count;
    size_t capacity;
    uint32_t parts;
} RandomStocks;

// For a backend that draws on the host: the stock of a part whose weights are to be random, with a
// seed of its own, and then `count` of its weights from `first` on, rounded up to whole blocks.
RandomStock random_stock_for(RandomStocks *stocks, const MatrixPart *part);
void random_stock_draw(const RandomStock *stock, size_t first, size_t count, char *weights);
void random_stocks_free(RandomStocks *stocks);

// Which of the stock's `count` blocks, a power of two, stands at `index` in the matrix of `seed`.
BLOCK_FUNCTION uint32_t random_stock_pick(uint32_t seed, uint64_t index, uint32_t count) {
    uint64_t bits = ((uint64_t)seed << 40 ^ index) * 0x9E3779B97F4A7C15u;
    return (uint32_t)((bits ^ bits >> 32) * 0x9E3779B97F4A7C15u >> 32) & (count - 1);
}
