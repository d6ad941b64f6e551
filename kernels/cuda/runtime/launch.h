// The kernels, as plain C. Each call queues work for the rows of the step last planned.
#pragma once

#include "kernels/cuda/runtime/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    GEMM_PLAIN,  // [splits][rows][outputs] activations, to be summed over the splits.
    GEMM_GLU,    // [rows][outputs / 2] activations.
    GEMM_LOGITS, // [rows][outputs] float32.
} GemmKind;

// output = scale * (matrix * input + bias), for each row of the input.
typedef struct {
    GemmKind kind;
    const GpuMatrix *matrix;
    const void *input;
    void *output;
    int32_t rows;
    float scale;
    const float *input_scales; // If the input is in FP8 already, as an FP8 matrix needs it.
    const GroupedTiles *tiles; // For a grouped GEMM. `rows` is then the most that they can have.
    Glu glu;
    bool applies_gelu;    // On Hopper, to a GEMM_PLAIN of 16-bit weights, which is not split.
    bool follows_grouped; // An earlier grouped GEMM had the same tiles.
    // Only each tile's first row counts, and may be summed in an order of its own.
    bool has_one_row;
} Gemm;

// How one of our kernels cuts a product up.
typedef struct {
    int32_t rows;   // Of the input, in one tile.
    int32_t splits; // Split-K: of the sum over the inputs.
} GemmTiling;

enum {
    TILE_MOST_SPLITS = 8,
    TILE_FEWEST_PACKED_ROWS = 8, // In a grouped GEMM too.
    TILE_FEWEST_DENSE_ROWS = 16,
    TILE_MOST_ROWS = 256,
    TILE_MOST_GROUPED_ROWS = 128,
    // From this many rows up, two blocks work side by side and load the input once between them.
    TILE_PAIRED_ROWS = 64,
};

// On Hopper a block has this many teams, each with tiles of its own. Dequantizing leaves a warp
// waiting on its own results, so where the registers allow, a second team fills the gaps.
#define TILE_TEAMS(is_packed, rows) ((is_packed) && (rows) <= 64 ? 2 : 1)

// Each GemmTiling.rows that there is a kernel for: on Hopper, dense, packed, in blocks of
// FP8, grouped and with GELU; and elsewhere.
#define FOR_EACH_TILE_ROWS(X) X(16) X(32) X(64) X(96) X(128) X(160) X(192) X(224) X(256)
#define FOR_EACH_PACKED_TILE_ROWS(X)                                                               \
    X(TILE_FEWEST_PACKED_ROWS) X(16) X(32) X(64) X(128) X(192) X(256)
#define FOR_EACH_FP8_BLOCK_TILE_ROWS(X) X(16) X(64) X(128) X(192) X(256)
#define FOR_EACH_GROUPED_TILE_ROWS(X) X(16) X(64) X(TILE_MOST_GROUPED_ROWS)
#define FOR_EACH_GELU_TILE_ROWS(X) X(16) X(128) X(256)
#define FOR_EACH_PORTABLE_TILE_ROWS(X) X(TILE_FEWEST_PACKED_ROWS) X(32) X(64)
#define FOR_EACH_ADA_TILE_ROWS(X) FOR_EACH_PORTABLE_TILE_ROWS(X) X(128)

// gemm/. The first calls one of the others, for each run of segments that share a launch.
void launch_gemm(Gpu *gpu, const Gemm *gemm, GemmTiling tiling);
void launch_gemm_hopper(Gpu *gpu, const Gemm *gemm, GemmTiling tiling);
void launch_fp8_gemm_ada(Gpu *gpu, const Gemm *gemm, GemmTiling tiling);
void launch_quantized_gemm(Gpu *gpu, const Gemm *gemm, GemmTiling tiling);

// quant/repack.cu. Fills whole panels, from rows of packing_source(format).
void launch_repack(Gpu *gpu, Format format, const void *rows, int32_t outputs, int32_t inputs,
                   void *panels);

// quant/unpack.cu. Into the activations' format.
typedef struct {
    int32_t segment;
    int32_t first_output; // In the segment, at the start of a panel.
    int32_t outputs;
    void *weights; // [outputs][inputs]
    void *bias;    // [outputs], or NULL if the matrix has none.
} UnpackedRun;

void launch_unpack(Gpu *gpu, const GpuMatrix *matrix, const UnpackedRun *run);

// quant/reorder.cu. Into gpu->reordered_rows, by the orders of the matrix's first segment.
void launch_reorder_inputs(Gpu *gpu, const Gemm *gemm, int32_t tile_rows);

// load/dummy_weights.cu. Fills rows with blocks from a stock, as kernels/random_weights.h
// describes.
typedef struct {
    const void *stock; // On the device.
    int32_t stock_blocks;
    int32_t block_bytes;
    int32_t row_blocks;
    int32_t rows;
    uint32_t seed;
    void *output;
    int32_t run; // After each run of this many rows, the output skips as many.
} DummyRows;

void launch_dummy_rows(Gpu *gpu, const DummyRows *dummy);

// The kernels that take `splits` finish the output of GEMM_PLAIN, in gpu->products.

// rowwise/embedding.cu
void launch_embed(Gpu *gpu, const GpuMatrix *table, const ResidualUpdate *update);
void launch_add_given(Gpu *gpu, int32_t offset, float *residual);

// rowwise/norm.cu
void launch_update_residual(Gpu *gpu, int32_t width, int32_t splits, const ResidualUpdate *update);
void launch_normalize(Gpu *gpu, const void *input, Format format, int32_t width, const Norm *norm,
                      void *output);

// moe/sum_experts.cu
void launch_sum_experts(Gpu *gpu, int32_t width, const void *outputs, void *sums);

// rowwise/clip.cu. The product is left in one split.
void launch_clip_input(Gpu *gpu, const Matrix *matrix, void *input);
void launch_clip_product(Gpu *gpu, const Matrix *matrix, int32_t splits);

// rowwise/layer_norm.cu. For an update whose only norm is a LayerNorm, with no gain, of rows of at
// most ENCODER_MAX_HIDDEN. With no splits, nothing is added.
void launch_add_layer_norm(Gpu *gpu, int32_t width, int32_t splits, const ResidualUpdate *update);
void launch_add_positions(Gpu *gpu, const float *table, float *residual);

// rowwise/activation.cu. A width that is no multiple of 8 comes from GEMM_LOGITS.
void launch_activation(Gpu *gpu, int32_t width, int32_t splits, Activation activation,
                       void *output);
void launch_grouped_activation(Gpu *gpu, const Gemm *product, Activation activation, void *output);
// For a matrix that GEMM_GLU does not suit. `product` is the plain one that was queued.
void launch_glu(Gpu *gpu, const Gemm *product, int32_t splits, Glu glu, void *output);
void launch_modulate(Gpu *gpu, int32_t width, int32_t splits, const LayerEmbedding *embedding,
                     void *output);
void launch_cap_logits(Gpu *gpu, float *logits, size_t count);

// sampling/gather.cu. Copies the samples' rows of `input` to gpu->products.
void launch_gather_samples(Gpu *gpu, const void *input, size_t row_bytes, int32_t first,
                           int32_t count);

// quant/quantize_fp8.cu. Rounds the input into gpu->fp8_rows and gpu->fp8_scales, unless a norm
// has.
void launch_quantize_fp8(Gpu *gpu, const Gemm *gemm);

// attention/rope.cu
void launch_rope_and_store_kv(Gpu *gpu, int32_t splits, const Attention *attention);

// attention/move_blocks.cu. In `rows` rows of the pool from that of `spec`, which describes them
// all.
void launch_move_blocks(Gpu *gpu, const AttentionSpec *spec, int32_t rows, const BlockMove *moves,
                        int32_t count);

// ssm/causal_conv1d.cu
void launch_causal_conv1d(Gpu *gpu, int32_t splits, const Convolution *convolution, void *output);

// Linear attention, whose inputs are in gpu->products and gpu->steps.
typedef struct {
    const LinearAttention *attention;
    int32_t width; // Of the product.
    void *output;
    // The keys of each head that it takes: at most LAYER_MAX_DELTA_SIZE.
    int32_t first_key;
    int32_t key_count;
} LinearPass;

enum {
    LINEAR_MOST_STEP_INPUTS = 5120, // For Gpu.step_input.
};

// ssm/linear_recurrent.cu. Takes decodes, or in deterministic mode every sequence. If it
// `finishes`, it applies a delta rule's norm and gate too.
void launch_linear_recurrent(Gpu *gpu, const LinearPass *pass, bool finishes);
// ssm/linear_chunked.cu. Takes prefills, from a product with one split.
void launch_linear_chunked(Gpu *gpu, const LinearPass *pass);
// ssm/gated_norm.cu
void launch_gated_norm(Gpu *gpu, const LinearPass *pass);

// moe/routing.cu. Each chooses the rows' experts, and sorts the input into grouped_rows[0]. The
// first reads gpu->router_logits. The second writes them too, for BACKEND_WIDTH_UNIT rows and a
// router that is not packed. For experts in FP8, they sort gpu->fp8_rows instead, with its scales.
void launch_route(Gpu *gpu, const Moe *experts, const void *input, int32_t tile_rows);
void launch_route_few_rows(Gpu *gpu, const Moe *experts, View input, int32_t tile_rows);
// moe/combine.cu. Any shared expert's output is in gpu->products, in so many splits.
void launch_combine_experts(Gpu *gpu, const Moe *experts, const void *outputs, int32_t splits,
                            const ResidualUpdate *update);

// attention/mla.cu. Each stage leaves [head][head_rows] in one of gpu->grouped_rows.
typedef struct {
    const Mla *attention;
    int32_t splits; // Of the product that holds the queries and latents.
    int32_t tile_rows;
    int32_t head_rows; // The step's, padded to whole tiles.
    int32_t width;     // Of the product.
} MlaPass;

// The primitive of that name.
void launch_store_latents(Gpu *gpu, const MlaPass *pass);
// Leaves the queries' own parts in grouped_rows[0], and stores the keys if the product has them.
void launch_split_heads(Gpu *gpu, const MlaPass *pass);
// Replaces the mapped queries in grouped_rows[1] with their means of the latents.
void launch_mla_attention(Gpu *gpu, const MlaPass *pass);
// From the values in grouped_rows[0].
void launch_join_heads(Gpu *gpu, const MlaPass *pass, void *output);

// attention/
// Leaves partial results, which the next merges with its own.
void launch_shared_prefix_attention(Gpu *gpu, const Attention *attention);
void launch_paged_attention_decode(Gpu *gpu, const Attention *attention, void *output);
void launch_flash_attention_prefill(Gpu *gpu, const Attention *attention, void *output);
// For KV of 16 bits, or of 8 unless the heads are halved.
void launch_flash_attention_prefill_hopper(Gpu *gpu, const Attention *attention, void *output);

enum {
    ENCODER_HOPPER_HEAD_SIZE = 64, // The most that Hopper's own kernel takes.
};

// attention/encoder_attention*.cu. From a product with one split, which RoPE turns where it lies.
void launch_encoder_rope(Gpu *gpu, const EncoderAttention *attention);
void launch_encoder_attention(Gpu *gpu, const EncoderAttention *attention, void *output);
void launch_encoder_attention_hopper(Gpu *gpu, const EncoderAttention *attention, void *output);

// sampling/speculation.cu. The first moves the rows that lag, or else all of them by one position.
void launch_move_rows(Gpu *gpu, bool by_accepted);
void launch_copy_rows(Gpu *gpu, const RowCopy *copy);
void launch_draft(Gpu *gpu, const float *logits, int32_t width, const int32_t *ids, int32_t index);
void launch_accept(Gpu *gpu, const DraftFeatures *features);

// sampling/pool.cu
void launch_pool(Gpu *gpu, const void *input, const PoolingHead *head);

// runtime/clock.cu
void launch_read_clock(Gpu *gpu, uint64_t *nanoseconds);

// sampling/sample.cu
void launch_sample(Gpu *gpu, int32_t first, int32_t count, float *logits);
void launch_set_history(Gpu *gpu, int32_t slot, const int32_t *tokens, int32_t prompt_count,
                        int32_t count);

#ifdef __cplusplus
}
#endif
