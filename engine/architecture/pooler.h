// How a pooling model makes one vector of an input's rows, and what that vector is.
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

typedef enum {
    POOLER_NONE, // The model generates.
    POOLER_EMBED,
    POOLER_CLASSIFY, // With one label, it scores: a reranker.
} PoolerTask;

typedef enum {
    POOLING_CLS,
    POOLING_MEAN,
    POOLING_MAX,
    POOLING_LAST,
} PoolingType;

// What is applied last, unless a request asks for the vector as it is.
typedef enum {
    POOLER_IDENTITY,
    POOLER_NORMALIZE,
    POOLER_SIGMOID,
    POOLER_SOFTMAX,
} PoolerActivation;

typedef struct {
    PoolerTask task;
    PoolingType type;
    int32_t width; // An embedding's dimensions, or a classifier's labels.
    PoolerActivation activation;
    bool uses_activation; // Unless a request says.
    int32_t dimensions;   // That an embedding is cut to unless a request says, or 0.
    double logit_mean;    // A classifier's activation takes (logit - mean) / sigma.
    double logit_sigma;

    // Each may be NULL.
    json_t *labels;                // An array of `width` strings.
    json_t *matryoshka_dimensions; // An array of integers: all that an embedding may be cut to.
    json_t *prompts;               // An object of strings: what goes before a text, by name.
    const char *default_prompt;    // One of those, for a request that names none.

    bool lowers_case;          // A text is put in lower case before it is tokenized.
    bool excludes_prompt;      // A prompt's tokens are seen, but are not pooled.
    bool pairs_by_template;    // The chat template joins a pair, as the roles query and document.
    const char *pair_template; // If not NULL, it is that template, in place of the model's own.
} Pooler;
