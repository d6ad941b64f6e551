// Gathers a step's rows into tiles that each have one adapter, whose weights the tile then reads
// once. The rows stay where they are.
#pragma once

#include "kernels/batch.h"

enum {
    LORA_DECODE_ROWS = 8, // Of a tile, in a step of decodes alone.
    LORA_PREFILL_ROWS = 32,
    LORA_NO_ROW = -1,
};

typedef struct {
    int32_t slot; // As in StepSequence.adapter. Rows with no adapter have tiles too.
    int32_t rows[LORA_PREFILL_ROWS]; // The rest are LORA_NO_ROW.
} LoraTile;

// The most that so many rows can need, with tiles of `height` and so many `slots` of adapters.
int32_t lora_tile_capacity(int32_t rows, int32_t height, int32_t slots);

// Each returns how many tiles it has filled. In the second, sample i counts as row i.
int32_t lora_plan_rows(const StepBatch *batch, int32_t height, int32_t slots, LoraTile *tiles);
int32_t lora_plan_samples(const StepBatch *batch, int32_t height, int32_t slots, LoraTile *tiles);

void lora_clear_tile(LoraTile *tile);
