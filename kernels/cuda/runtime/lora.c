#include "kernels/cuda/runtime/lora.h"

#include <assert.h>
#include <stdlib.h>

#include "config/base/memory.h"

static_assert((int)LAYER_MAX_LATENT_SIZE <= LORA_SPLIT_INPUTS, "a head's map has one split");

struct GpuLora {
    float *shrunk;
    LoraTile *tiles; // Those of the rows, and then those of the samples.
    LoraTile *staging[BACKEND_MAX_STEPS_IN_FLIGHT];

    // Of the step last planned.
    int32_t height;
    int32_t row_tiles;
    int32_t sample_tiles;
};

Status gpu_lora_create(Gpu *gpu, Error *error) {
    const StepLimits *limits = &gpu->base.limits;
    if (limits->adapters == 0) {
        return STATUS_OK;
    }
    GpuLora *lora = gpu->lora = memory_allocate(1, sizeof *lora);
    size_t capacity = lora_tile_capacity(limits->rows, LORA_DECODE_ROWS, limits->adapters);
    size_t bytes = 2 * capacity * sizeof(LoraTile);
    for (size_t i = 0; i < COUNT_OF(lora->staging); i++) {
        gpu_check(gpu->device, cudaMallocHost((void **)&lora->staging[i], bytes), "pin memory");
    }
    TRY(instance_reserve(&gpu->base, bytes, &lora->tiles, error));
    size_t heads = step_largest_mla(limits).query_heads;
    size_t rows = MAX(LORA_MOST_SPLITS, heads) * ROUND_UP(limits->rows, TILE_MOST_GROUPED_ROWS);
    size_t floats = rows * lora_stacked_rank(limits);
    return instance_reserve(&gpu->base, floats * sizeof(float), &lora->shrunk, error);
}

void gpu_lora_destroy(Gpu *gpu) {
    for (size_t i = 0; gpu->lora != NULL && i < COUNT_OF(gpu->lora->staging); i++) {
        cudaFreeHost(gpu->lora->staging[i]);
    }
    free(gpu->lora);
}

// A recording launches as many tiles as its rows could ever need, so the rest are made empty.
void gpu_lora_plan(Gpu *gpu, const StepBatch *batch) {
    GpuLora *lora = gpu->lora;
    int32_t slots = gpu->base.limits.adapters;
    LoraTile *tiles = lora->staging[gpu_staging(gpu) - gpu->staging];
    lora->height = gpu->step.only_decodes ? LORA_DECODE_ROWS : LORA_PREFILL_ROWS;
    int32_t count = lora_plan_rows(batch, lora->height, slots, tiles);
    int32_t recorded = lora_tile_capacity(gpu->step.row_count, lora->height, slots);
    while (gpu->step.only_decodes && count < recorded) {
        lora_clear_tile(&tiles[count++]);
    }
    lora->row_tiles = count;
    lora->sample_tiles = lora_plan_samples(batch, lora->height, slots, tiles + count);
    size_t bytes = (count + lora->sample_tiles) * sizeof *tiles;
    gpu_copy(&gpu->device->base, lora->tiles, tiles, bytes, false);
}

// Few tiles fill the card only if their sums are split. Only the splits change a sum, so in
// deterministic mode they follow from the matrix alone.
static int32_t choose_splits(const Gpu *gpu, const LoraProduct *product) {
    int32_t splits = MIN(DIVIDE_UP(product->matrix->inputs, LORA_SPLIT_INPUTS), LORA_MOST_SPLITS);
    int32_t tiles = DIVIDE_UP(product->gemm.rows, gpu->lora->height);
    int32_t wanted = DIVIDE_UP(2 * gpu->device->multiprocessors, tiles);
    return gpu->device->deterministic ? splits : MIN(splits, wanted);
}

void gpu_lora_add(Gpu *gpu, const LoraProduct *product) {
    const GpuLora *lora = gpu->lora;
    const StepLimits *limits = &gpu->base.limits;
    bool has_samples = product->has_samples || gpu->step.has_dropped_rows;
    int32_t members = MAX(product->members, 1);
    LoraPass pass = {
        .tiles = lora->tiles + (has_samples ? lora->row_tiles : 0),
        .tile_count = has_samples ? lora->sample_tiles : lora->row_tiles,
        .height = lora->height,
        .pool = gpu->base.adapter_pool,
        .slot_bytes = limits->adapter_bytes,
        .entry = product->matrix->index,
        .members = members,
        .first_row = product->first_sample,
        .rows = product->members > 0 ? gpu->step.row_count : product->gemm.rows,
        .member_rows = product->gemm.rows / members,
        .shrunk = lora->shrunk,
        .splits = choose_splits(gpu, product),
        .stacked_rank = lora_stacked_rank(limits),
    };
    if (pass.tile_count > 0) {
        launch_lora_shrink(gpu, &pass, product);
        launch_lora_expand(gpu, &pass, product);
    }
}
