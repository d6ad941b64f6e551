// The kernels, as plain C. Each call queues work for the rows of the step last planned.
#pragma once

#include "kernels/cuda/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    MATMUL_PLAIN,  // [splits][rows][outputs] activations, to be summed over the splits.
    MATMUL_GATED,  // [rows][outputs / 2] activations.
    MATMUL_LOGITS, // [rows][outputs] float32.
} MatmulKind;

// output = scale * (matrix * input + bias), for each row of the input.
typedef struct {
    MatmulKind kind;
    const Matrix *matrix;
    const void *input;
    void *output;
    int32_t rows;
    float scale;
    const float *input_scales; // For an FP8 matrix, whose input is FP8 too.
} Matmul;

// How one of our kernels cuts a product up.
typedef struct {
    int32_t rows;   // Of the input, in one tile.
    int32_t splits; // Of the sum.
} Tiling;

enum {
    TILE_MOST_SPLITS = 8,
    TILE_MOST_ROWS = 256,
    // From this many rows up, two blocks work side by side and load the input once between them.
    TILE_PAIRED_ROWS = 64,
};

// On Hopper a block has this many teams, each with tiles of its own. Unpacking leaves a warp
// waiting on its own results, so where the registers allow, a second team fills the gaps.
#define TILE_TEAMS(is_packed, rows) ((is_packed) && (rows) <= 64 ? 2 : 1)

// Each Tiling.rows that there is a kernel for: on Hopper, dense and packed, and elsewhere.
#define FOR_EACH_TILE_ROWS(X) X(16) X(32) X(64) X(96) X(128) X(160) X(192) X(224) X(256)
#define FOR_EACH_PACKED_TILE_ROWS(X) X(16) X(32) X(64) X(128) X(192) X(256)
#define FOR_EACH_PORTABLE_TILE_ROWS(X) X(16) X(64)

// matmul_*.cu
void launch_matmul_hopper(Gpu *gpu, const Matmul *matmul, Tiling tiling);
void launch_matmul_packed(Gpu *gpu, const Matmul *matmul, Tiling tiling);

// pack.cu. Fills whole panels, from rows of packing_source(format).
void launch_pack(Gpu *gpu, Format format, const void *rows, int32_t outputs, int32_t inputs,
                 void *panels);

// A product is the output of MATMUL_PLAIN, in gpu->products.

// embed.cu. Leaves the tokens' rows as a product of one split.
void launch_embed(Gpu *gpu, const Matrix *table);

// rowwise.cu
typedef enum {
    RESIDUAL_REPLACE,
    RESIDUAL_ADD,
} ResidualChange;

void launch_update_residual(Gpu *gpu, ResidualChange change, int32_t width, int32_t splits,
                            const ResidualUpdate *update);
void launch_gate_product(Gpu *gpu, const Matrix *matrix, int32_t splits, void *output);
// Gives each row of the output its scaled bias, for a product to be added to.
void launch_fill_bias(Gpu *gpu, const Matmul *matmul);
// Copies the samples' rows of `input` to gpu->products.
void launch_gather_samples(Gpu *gpu, const void *input, size_t row_bytes, int32_t first,
                           int32_t count);

// fp8.cu. Rounds the input into gpu->fp8_rows and gpu->fp8_scales, unless a norm has.
void launch_round_to_fp8(Gpu *gpu, const Matmul *matmul);

// rotate.cu
void launch_rotate_and_store(Gpu *gpu, int32_t splits, const Attention *attention);

// attention_*.cu
void launch_attend_decodes(Gpu *gpu, const Attention *attention, void *output);
void launch_attend_prompts(Gpu *gpu, const Attention *attention, void *output);
// For KV of 16 bits or 8, and heads of up to 128.
void launch_attend_prompts_hopper(Gpu *gpu, const Attention *attention, void *output);

// clock.cu
void launch_read_clock(Gpu *gpu, uint64_t *nanoseconds);

// sample.cu
void launch_sample(Gpu *gpu, int32_t first, int32_t count, float *logits);
void launch_set_history(Gpu *gpu, int32_t slot, const int32_t *tokens, int32_t prompt_count,
                        int32_t count);

#ifdef __cplusplus
}
#endif
