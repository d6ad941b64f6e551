// What a model tells a backend about itself: each attention layer, and the largest step.
#pragma once

#include "kernels/linear_attention.h"

// What an attention layer is, and where its KV lies.
//
// The KV pool is [row][block], in pages of one size. A sequence has a block table for each cache
// group. Layers of one group have different rows, or parts of one. Those of different groups may
// share one, since no block is in two groups at once.
typedef struct {
    int32_t query_heads;
    int32_t kv_heads; // Fewer than the query heads under GQA.
    int32_t head_size;
    // If not 0, the layer is MLA. It then has one KV head, of `head_size` numbers, whose first
    // `latent_size` are also the value.
    int32_t latent_size;
    int32_t window;       // A row sees this many tokens, its own among them; 0 for all.
    RotaryEmbedding rope; // May be absent.
    int32_t group;        // Below STEP_MAX_GROUPS.
    int32_t row;          // Of the KV pool.
    int32_t offset;       // In a page, as numbers a token. 0 in a model whose keys are ever turned.
} AttentionSpec;

// What the KV pool keeps of one token in the layer.
static inline size_t spec_token_numbers(const AttentionSpec *spec) {
    return (size_t)(spec->latent_size > 0 ? 1 : 2) * spec->kv_heads * spec->head_size;
}

// How far apart the queries' heads lie in the layer's product, in heads.
static inline int32_t attention_query_stride(const Attention *attention) {
    return attention->gates.buffer != NULL ? 2 : 1;
}

// All the heads in a row of the layer's product.
static inline int32_t attention_product_heads(const Attention *attention,
                                              const AttentionSpec *spec) {
    KvSource source = attention->kv_source;
    int32_t parts = source == KV_PROJECTED ? 2 : source == KV_KEYS_AS_VALUES ? 1 : 0;
    return attention_query_stride(attention) * spec->query_heads + parts * spec->kv_heads;
}

// The most that any step will ask.
typedef struct {
    int32_t rows;      // A multiple of BACKEND_WIDTH_UNIT: a backend may pad a batch to one.
    int32_t sequences; // Also the sampler's slots, and the rows of one project_logits.
    int32_t length;    // Of a sequence.
    int32_t bans;
    int32_t vocabulary;
    int32_t width;      // Inputs or outputs of any matrix, the vocabulary aside.
    int32_t block_size; // A power of two, from 16 to 256.
    int32_t state_size; // Floats in a slot of state; a multiple of BACKEND_WIDTH_UNIT.
    LinearShape linear; // Zeros if no layer has linear attention.
    LinearRule linear_rule;
    int32_t experts;           // In one MoE layer, or 0 if there is none.
    int32_t experts_per_token; // The router's top k, or 0.
    int32_t shared_members;    // 1 if any SharedExpert is a member. The two above leave it out.
    int32_t expert_width;      // Between an expert's two matrices, or 0.
    int32_t hidden;            // The residual's width.
    int32_t given_rows;        // In a StepBatch.
    int32_t encoder_head_size; // The largest of any EncoderAttention, or 0.
    int32_t pooled_width;      // Of op_pool's vectors, or 0.
    float logit_cap;           // If not 0, project_logits ends with cap * tanh(logit / cap).
    int32_t adapters;          // Slots for them, or 0. See lora.h.
    int32_t adapter_rank;      // Of one part of a matrix.
    size_t adapter_bytes;      // Of a slot; a multiple of BACKEND_ALIGNMENT.
    // FP8 keys, after RoPE, and values are rounded from float32 with no scale. A GPU
    // multiplies them as float16, by 16-bit queries and probabilities.
    Format kv_format;
    const AttentionSpec *attention; // [attention_count], which instance_prepare copies.
    int32_t attention_count;
    bool speculates; // A batch may have StepSpeculation. The backend must have those operations.
} StepLimits;

// A page holds a block of any layer. Smaller layers may share one.
size_t step_page_numbers(const StepLimits *limits);
// The most heads and the longest latent of any MLA layer, or zeros.
AttentionSpec step_largest_mla(const StepLimits *limits);
