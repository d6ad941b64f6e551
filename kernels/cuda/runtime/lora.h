// Adapters on the GPU: their tiles for each step, and the two kernels that follow a GEMM.
#pragma once

#include "kernels/cuda/runtime/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/lora.h"
#include "kernels/plan/lora_plan.h"

enum {
    LORA_MOST_SPLITS = 4,
    LORA_SPLIT_INPUTS = 1024, // Fewer are not worth a block of the shrink.
};

Status gpu_lora_create(Gpu *gpu, Error *error);
void gpu_lora_destroy(Gpu *gpu);
// After the rest of gpu->step is planned.
void gpu_lora_plan(Gpu *gpu, const StepBatch *batch);

// The adapters' part of a GEMM that has been queued.
typedef struct {
    const Matrix *matrix;
    Gemm gemm; // It is not GEMM_GLU.
    int32_t product_splits;
    bool has_samples;     // Its rows are samples, as a head's are, from `first_sample` on.
    int32_t first_sample; // Otherwise 0.
    // If not NULL, the product is gates and ups. It is left as it is, and this gets gemm.glu of the
    // sum, in every row.
    void *gated;
    // If not 0, the matrix is the first of so many in a group, each of which has all the step's
    // rows in an equal run of the GEMM's.
    int32_t members;
} LoraProduct;

// Adds each row's B * (A * input) to the product's first split.
void gpu_lora_add(Gpu *gpu, const LoraProduct *product);

// What both kernels are given.
typedef struct {
    const LoraTile *tiles;
    int32_t tile_count;
    int32_t height; // Of a tile.
    const char *pool;
    size_t slot_bytes;
    int32_t entry; // That of the first member.
    int32_t members;
    int32_t first_row; // A tile's rows count from here, and only `rows` of them are wanted.
    int32_t rows;
    int32_t member_rows;
    float *shrunk; // [splits][members][member_rows][stacked_rank]
    int32_t splits;
    int32_t stacked_rank;
} LoraPass;

void launch_lora_shrink(Gpu *gpu, const LoraPass *pass, const LoraProduct *product);
void launch_lora_expand(Gpu *gpu, const LoraPass *pass, const LoraProduct *product);

#ifdef __cplusplus
}
#endif
