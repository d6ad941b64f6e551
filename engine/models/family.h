// The dense families. They share one forward pass, and differ only in what a row here says.
#pragma once

#include <stdint.h>

#include "config/base/status.h"

// What a family has, or lets its configuration ask for.
typedef enum {
    FAMILY_QKV_BIAS = 1 << 0,       // Always.
    FAMILY_ATTENTION_BIAS = 1 << 1, // attention_bias: on queries, keys, values and the output.
    FAMILY_MLP_BIAS = 1 << 2,       // mlp_bias
    FAMILY_QK_NORM = 1 << 3,        // Always.
    FAMILY_WINDOW = 1 << 4,         // sliding_window, layer_types
    FAMILY_WINDOW_SWITCH = 1 << 5,  // use_sliding_window, max_window_layers
    FAMILY_MULTIPLIERS = 1 << 6,    // Of the embedding, the scores, the residual and the logits.
} FamilyFeature;

typedef struct {
    const char *name; // model_type
    unsigned features;

    // transformers' values for the absent fields that differ between families.
    int32_t vocabulary;
    int32_t feed_forward;
    int32_t context;
    int32_t kv_heads;  // 0 is one for each query head.
    int32_t head_size; // 0 shares the hidden size among the query heads.
} Family;

Status family_find(const char *model_type, const Family **family, Error *error);
