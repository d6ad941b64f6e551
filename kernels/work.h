// The least that each operation must do, for the profile and the benchmarks. Activations count only
// where an operation reads little else.
#pragma once

#include "kernels/instance.h"

typedef struct {
    double bytes;
    double operations;
} Work;

static inline Work work_add(Work left, Work right) {
    return (Work){left.bytes + right.bytes, left.operations + right.operations};
}

static inline Work work_of_bytes(size_t bytes) {
    return (Work){(double)bytes, 0};
}

Work work_of_upload(const StepLimits *limits, const StepBatch *batch, int32_t group_count);
// `block_bytes` is of one block in every row of the pool.
Work work_of_moves(const BlockMove *moves, int32_t count, size_t block_bytes);
Work work_of_embedding(const StepLimits *limits, const StepBatch *batch, const Matrix *table);
Work work_of_product(Matrix matrix, int32_t rows);

// The bytes are an estimate, since the routing is never read back. They count the different experts
// that the rows would reach if each chose at random. A router that favours some reads fewer.
Work work_of_moe(const StepLimits *limits, Matrix router, Matrix gate_up, Matrix down,
                 int32_t rows);

// Latent or not, without its projections.
Work work_of_attention(const StepLimits *limits, const StepBatch *batch, int32_t layer,
                       bool is_bidirectional);
Work work_of_encoder_attention(const StepBatch *batch, const EncoderAttention *attention);
// MLA, with its projections.
Work work_of_mla(const StepLimits *limits, const StepBatch *batch, int32_t layer, Matrix matrix,
                 Matrix key_map, Matrix value_map);

// A sequence's state counts as read, unless the sequence begins here, and as written.
Work work_of_convolution(const StepBatch *batch, const Convolution *convolution);
// With its convolution. The arithmetic is that of one token at a time.
Work work_of_linear(const StepBatch *batch, const LinearAttention *attention,
                    Format activation_format);
