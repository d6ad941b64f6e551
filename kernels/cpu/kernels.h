// What backend.c asks of an instruction set: six tasks for the thread pool, and the job of each.
// They are written once, in simd/, and compiled for each set.
#pragma once

#include "kernels/cpu/matrix.h"

enum {
    CPU_PROJECTION_ROWS = 128,  // That share one reading of a panel.
    CPU_ATTENTION_QUERIES = 48, // That share one reading of a head's keys and values.
    CPU_ITEM_ROWS = 4,          // In an item of the tasks that work row by row.
    CPU_SAMPLING_CHUNK = 256,   // The sampler pads the vocabulary to a multiple of this.
};

typedef enum {
    CPU_EPILOGUE_STORE, // float32 output = scale * product
    CPU_EPILOGUE_ADD,   // float32 output += scale * product
    CPU_EPILOGUE_GATE,  // activations output = silu(gate) * up
} CpuEpilogue;

// A slice of one row of activations, rounded to scale * level for a quantised matrix.
typedef struct {
    int8_t levels[CPU_SLICE];
    float scale;
    int32_t minus_sums[3]; // Of the levels: of each half, and of all.
} CpuRounded;

// sums += rows * one panel of a quantised part
typedef struct {
    const CpuPart *part;
    int32_t panel;
    const CpuRounded *rounded; // [slice][stride]
    int32_t stride;
    int32_t rows;
    float *sums; // [rows][CPU_PANEL]
} CpuBlockProduct;

typedef void CpuBlockKernel(const CpuBlockProduct *product);

// To round, an item is CPU_ITEM_ROWS rows. To project, it is one panel (one of each part, if gated)
// for CPU_PROJECTION_ROWS rows, and the next item is the next panel.
typedef struct {
    const Matrix *matrix;
    const char *input; // [rows][inputs] activations
    int32_t rows;
    CpuEpilogue epilogue;
    float scale;
    void *output; // [rows][outputs]

    CpuRounded *rounded; // [slice][rows]
    CpuBlockKernel *multiply_blocks;
} CpuProjection;

// Norms the residual, after filling it from `table` if there is one.
typedef struct {
    const Host *host;
    const ResidualUpdate *update;
    int32_t hidden;
    const Matrix *table;
} CpuNorming;

// Norms and rotates the heads, and stores them as queries or in the pool.
typedef struct {
    const Host *host;
    const Attention *attention;
    float *heads;     // [rows][query heads, key heads, value heads][head_size]
    float *turns;     // [rows][cosines, sines][head_size / 2]
    bool turns_known; // From an earlier layer of this step.
} CpuPlacing;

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

// An item is one sample.
typedef struct {
    const Host *host;
    int32_t first;
    const float *logits;
    int32_t padded_vocabulary;
    float *scratch; // [thread][2][padded_vocabulary]
} CpuSampling;

typedef struct {
    const char *name;
    Format activation_format;
    ThreadTask *round;
    ThreadTask *project;
    ThreadTask *norm;
    ThreadTask *place;
    ThreadTask *attend;
    ThreadTask *sample;
} CpuKernels;

// The product with quantised weights is chosen apart, since it needs other instructions.
extern const CpuKernels cpu_kernels_baseline;
CpuBlockKernel cpu_multiply_blocks_baseline;
// These exist on x86-64 alone.
extern const CpuKernels cpu_kernels_avx2;
extern const CpuKernels cpu_kernels_avx512;
extern const CpuKernels cpu_kernels_avx512_bf16;
CpuBlockKernel cpu_multiply_blocks_avx2;
CpuBlockKernel cpu_multiply_blocks_avx512_vnni;
