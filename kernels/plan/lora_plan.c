#include "kernels/plan/lora_plan.h"

#include "config/base/memory.h"
#include "config/base/numbers.h"

typedef struct {
    LoraTile *tile;
    int32_t rows;
} OpenTile;

typedef struct {
    LoraTile *tiles;
    int32_t count;
    int32_t height;
    OpenTile *open; // By slot: its last tile.
} TileFiller;

int32_t lora_tile_capacity(int32_t rows, int32_t height, int32_t slots) {
    int32_t partial = MIN(rows, slots + 1);
    return partial + (rows - partial) / height;
}

void lora_clear_tile(LoraTile *tile) {
    tile->slot = STEP_NO_ADAPTER;
    for (size_t i = 0; i < COUNT_OF(tile->rows); i++) {
        tile->rows[i] = LORA_NO_ROW;
    }
}

static void add_row(TileFiller *filler, int32_t slot, int32_t row) {
    OpenTile *open = &filler->open[slot];
    if (open->tile == NULL || open->rows == filler->height) {
        *open = (OpenTile){.tile = &filler->tiles[filler->count++]};
        lora_clear_tile(open->tile);
        open->tile->slot = slot;
    }
    open->tile->rows[open->rows++] = row;
}

int32_t lora_plan_rows(const StepBatch *batch, int32_t height, int32_t slots, LoraTile *tiles) {
    AUTO_FREE OpenTile *open = memory_allocate(slots + 1, sizeof *open);
    TileFiller filler = {tiles, 0, height, open};
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const StepSequence *sequence = &batch->sequences[i];
        for (int32_t row = 0; row < sequence->row_count; row++) {
            add_row(&filler, sequence->adapter, sequence->first_row + row);
        }
    }
    return filler.count;
}

int32_t lora_plan_samples(const StepBatch *batch, int32_t height, int32_t slots, LoraTile *tiles) {
    AUTO_FREE OpenTile *open = memory_allocate(slots + 1, sizeof *open);
    TileFiller filler = {tiles, 0, height, open};
    const StepSequence *sequence = batch->sequences;
    for (int32_t i = 0; i < batch->sample_count; i++) {
        while (batch->samples[i].row >= sequence->first_row + sequence->row_count) {
            sequence++;
        }
        add_row(&filler, sequence->adapter, i);
    }
    return filler.count;
}
