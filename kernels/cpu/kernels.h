// What backend.c asks of an instruction set: tasks for the thread pool, and the job of each.
// They are written once, in simd/, and compiled for each set.
#pragma once

#include "config/base/numbers.h"
#include "kernels/cpu/matrix.h"

enum {
    CPU_PROJECTION_ROWS = 128,  // That share one reading of a panel.
    CPU_ATTENTION_QUERIES = 48, // That share one reading of a head's keys and values.
    CPU_LATENT_QUERIES = 16,    // That share one reading of MLA's latents.
    CPU_ITEM_CHANNELS = 64,     // Of a convolution.
    CPU_ITEM_ROWS = 4,          // In an item of the tasks that work row by row.
    CPU_SAMPLING_CHUNK = 256,   // The sampler pads the vocabulary to a multiple of this.
};

static inline int32_t cpu_item_end(const Host *host, int32_t item) {
    return MIN((item + 1) * CPU_ITEM_ROWS, host->row_count);
}

typedef enum {
    CPU_EPILOGUE_STORE,    // float32 output = scale * product, softly capped if there is a cap
    CPU_EPILOGUE_ADD,      // float32 output += scale * product
    CPU_EPILOGUE_ACTIVATE, // activations output = activation(product)
    CPU_EPILOGUE_GLU,      // activations output = glu(gate, up)
} CpuEpilogue;

// A slice of one row of activations, rounded to scale * level for a quantised matrix.
typedef struct {
    int8_t levels[CPU_SLICE];
    float scale;
    int32_t minus_sums[3]; // Of the levels: of each half, and of all.
} CpuQuantizedSlice;

// sums += rows * one panel of a quantised part
typedef struct {
    const CpuPart *part;
    int32_t panel;
    const CpuQuantizedSlice *quantized; // [slice][stride]
    int32_t stride;
    int32_t rows;
    float *sums; // [rows][CPU_PANEL]
} CpuQuantizedGemm;

typedef void CpuQuantizedKernel(const CpuQuantizedGemm *product);

// At most CPU_PROJECTION_ROWS rows, and the matrix that they take.
typedef struct {
    const Matrix *matrix;
    int32_t first_row;
    int32_t row_count;
} CpuPiece;

// To quantize, an item is CPU_ITEM_ROWS rows. To project, it is one panel (one of each part, if
// gated) for one piece, and the next item is the next panel.
typedef struct {
    const Matrix *matrix;
    const char *input; // [rows][inputs] activations
    int32_t rows;
    CpuEpilogue epilogue;
    float scale;
    Activation activation;
    Glu glu;
    float cap;
    void *output; // [rows][outputs]

    const CpuPiece *pieces; // Whose matrices are shaped as `matrix`. If NULL, every row takes that.
    CpuQuantizedSlice *quantized; // [slice][quantized_stride]
    int32_t quantized_stride;
    CpuQuantizedKernel *quantized_gemm;
} CpuProjection;

static inline int32_t cpu_item_panels(const CpuProjection *job) {
    return cpu_matrix(job->matrix)->panels / (job->epilogue == CPU_EPILOGUE_GLU ? 2 : 1);
}

// Each row's adapter, added to a product. An item is one of the `shares` of the ranks, or of the
// outputs, of CPU_ITEM_ROWS rows.
typedef struct {
    const Matrix *matrix;
    const char *input; // [rows][inputs] activations
    int32_t rows;
    float *output;
    float scale;
    float cap;                 // Of the sum, or 0.
    const StepSample *samples; // If not NULL, the rows are those of these.

    const Host *host;
    int32_t shares;
    float *shrunk; // [rows][lora_stacked_rank]
} CpuAdapting;

// An activation or a GLU that is not fused, on the host's product.
typedef struct {
    const Host *host;
    CpuEpilogue epilogue;
    int32_t width; // Of the output.
    void *output;
    Activation activation;
    Glu glu;
    const LayerEmbedding *embedding; // To modulate.
} CpuFinishing;

// One of a row's experts.
typedef struct {
    int32_t expert;
    float weight;
    int32_t place; // Among all the step's choices, in the order of their experts.
} CpuChoice;

// Norms the residual. To embed, first fills it; to add, first updates it with the host's product;
// to combine, with the experts' outputs, the host's product being the shared expert's.
typedef struct {
    const Host *host;
    const ResidualUpdate *update;
    int32_t hidden;
    const Matrix *table;
    const Moe *experts;
    const CpuChoice *choices;    // [rows][moe_row_members]
    const float *shared_weights; // [rows]
    float *outputs;              // [place][hidden]
} CpuUpdating;

// To rows of activations.
typedef struct {
    const Host *host;
    const Norm *norm;
    int32_t width;
    Format format; // Of the input.
    const char *input;
    char *output;
} CpuNorming;

// Norms and rotates the heads of the host's product, and stores them as queries or in the pool.
typedef struct {
    const Host *host;
    const Attention *attention;
    float *cos_sin;     // [rows][cosines, sines][pairs]
    bool cos_sin_known; // From an earlier layer of this step.
} CpuRope;

// Consecutive rows of one sequence.
typedef struct {
    int32_t first_row;
    int32_t row_count;
} CpuRun;

// An item is one run for one KV head.
typedef struct {
    const Host *host;
    const Attention *attention;
    const CpuRun *runs;
    int32_t run_count;
    char *output;
} CpuAttending;

// On the host's product. For RoPE an item is CPU_ITEM_ROWS rows, and to attend it is one head of
// one sequence.
typedef struct {
    const Host *host;
    const EncoderAttention *attention;
    float *scratch; // [thread][cpu_encoder_floats]
    char *output;
} CpuEncoding;

// An odd number of cache lines, so that the rows of a column do not all fall in the same sets.
static inline size_t cpu_encoder_stride(int32_t length) {
    return (size_t)(DIVIDE_UP(length, 16) | 1) * 16;
}

// For one head's keys and values, and the scores of some of its queries.
static inline size_t cpu_encoder_floats(const StepLimits *limits) {
    int32_t size = limits->encoder_head_size;
    return size > 0 ? (2 * size + CPU_ATTENTION_QUERIES) * cpu_encoder_stride(limits->length) : 0;
}

// To split, an item is CPU_ITEM_ROWS rows, whose latents go to the pool and whose queries' own
// parts go to `activations`. To attend, it is CPU_LATENT_QUERIES heads of one row, whose means go
// there.
typedef struct {
    const Host *host;
    const Mla *attention;
    const AttentionSpec *spec;
    float *projected; // [rows][projected_width]
    int32_t projected_width;
    int32_t own_size;
    const float *mapped; // [head][rows][latent_size] The own parts, after the key maps.
    char *activations;   // [head][rows][own_size, or latent_size]
} CpuMla;

// An item is one move in one row of the pool.
typedef struct {
    const Host *host;
    const BlockMove *moves;
} CpuMoving;

// An item is CPU_ITEM_CHANNELS channels of every sequence, so items are alike however ragged the
// batch is.
typedef struct {
    const Host *host;
    const Convolution *convolution;
    const float *projected; // [rows][b, c, x][width]
    char *output;
} CpuConvolving;

// The three passes of linear attention, over the host's product.
typedef struct {
    const Host *host;
    const LinearAttention *attention;
    int32_t width; // Of the product.
    char *output;
} CpuLinear;

// An item is one sample.
typedef struct {
    const Host *host;
    int32_t first;
    const float *logits;
    int32_t padded_vocabulary;
    float *scratch; // [thread][2][padded_vocabulary]
    int32_t round;  // Samples of another are passed over.
} CpuSampling;

typedef struct {
    const char *name;
    Format activation_format;
    ThreadTask *quantize;
    ThreadTask *project;
    ThreadTask *shrink;
    ThreadTask *expand;
    ThreadTask *finish;
    ThreadTask *modulate;
    ThreadTask *embed;
    ThreadTask *add;
    ThreadTask *combine;
    ThreadTask *norm_residual;
    ThreadTask *norm;
    ThreadTask *rope_and_store;
    ThreadTask *attend;
    ThreadTask *rope_encoder;
    ThreadTask *attend_encoder;
    ThreadTask *store_latents;
    ThreadTask *split_latents;
    ThreadTask *attend_mla;
    ThreadTask *move;
    ThreadTask *convolve;
    ThreadTask *convolve_linear;
    ThreadTask *attend_linear;
    ThreadTask *finish_linear;
    ThreadTask *sample;
} CpuKernels;

// The product with quantised weights is chosen apart, since it needs other instructions.
extern const CpuKernels cpu_kernels_baseline;
CpuQuantizedKernel cpu_quantized_gemm_baseline;
// On x86-64 alone.
extern const CpuKernels cpu_kernels_avx2;
extern const CpuKernels cpu_kernels_avx512;
extern const CpuKernels cpu_kernels_avx512_bf16;
CpuQuantizedKernel cpu_quantized_gemm_avx2;
CpuQuantizedKernel cpu_quantized_gemm_avx512_vnni;
