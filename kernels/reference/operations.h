// Those of the reference's operations that have files of their own.
#pragma once

#include "kernels/reference/rows.h"

// attention.c
void reference_apply_rope(const RotaryEmbedding *rope, StepPlace place, float *head);
void reference_rope_and_store(Instance *instance, const Attention *attention);
void reference_attend(Instance *instance, const Attention *attention, View output);
void reference_store_latents(Instance *instance, const Matrix *matrix, const Mla *attention);
void reference_attend_mla(Instance *instance, const Matrix *matrix, const Mla *attention,
                          View output);
void reference_move_blocks(Instance *instance, const BlockMove *moves, int32_t count);

// encoder.c
void reference_attend_encoder(Instance *instance, const EncoderAttention *attention, View output);
void reference_post_norm(Instance *instance, int32_t width, const ResidualUpdate *update);

// recurrence.c
void reference_convolve(Instance *instance, const Convolution *convolution, View output);
void reference_attend_linear(Instance *instance, const Matrix *matrix,
                             const LinearAttention *attention, View output);

// moe.c
void reference_run_moe(Instance *instance, View input, const Moe *experts,
                       const ResidualUpdate *update);
void reference_sum_experts(Instance *instance, View input, const Moe *experts, View output);

// sample.c
void reference_sample(Instance *instance, int32_t first, int32_t count, View logits);
