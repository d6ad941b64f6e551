// What a pooling model does to the vector that it has pooled, as its files describe it.
#pragma once

#include "engine/architecture/pooler.h"
#include "kernels/pooling.h"

enum {
    HEAD_MAX_LABEL_TOKENS = 16,
};

// A Dense module of sentence-transformers, and any LayerNorm module after it. It owns its numbers.
typedef struct {
    int32_t inputs;
    int32_t outputs;
    DenseActivation activation;
    float *weights;
    float *bias;        // Or NULL.
    float *norm_weight; // Or NULL.
    float *norm_bias;
} DenseModule;

typedef struct {
    // The family's own classifier, which only a model for sequence classification has.
    bool has_classifier;
    PoolingType classifier_pooling;        // An encoder's.
    DenseActivation classifier_activation; // Of ROLE_CLASSIFIER_DENSE.

    // Or else a decoder's logits for these tokens may be the labels.
    int32_t label_tokens[HEAD_MAX_LABEL_TOKENS];
    int32_t label_token_count;
    bool subtracts; // There are two, and the one label is the second's logit less the first's.

    // Or else these.
    DenseModule modules[POOLING_MAX_LAYERS];
    int32_t module_count;
} HeadShape;
