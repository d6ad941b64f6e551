#include "engine/layers/dummy_weights.h"

#include <fnmatch.h>
#include <math.h>
#include <string.h>

#include "config/base/memory.h"
#include "kernels/random_weights.h"

// The deviation of attention's scores. At 1 a row would get the mean of its context, which is much
// the same for every row. At this it gets a few tokens, so the next token depends on more than the
// last.
#define SCORE_DEVIATION 4.0f

// The first that matches is taken. Whatever matches none is a bias, and 0.
static const struct {
    const char *pattern;
    float mean;
    float spread; // Each number is this much above or below the mean.
} SMALL_TENSORS[] = {
    {"*[Nn]orm.weight", 1, 0},
    {"*norm_?.weight", 1, 0},
    {"*scal*", 1, 0},
    {"*conv*.weight", 0, 0.5f},
    {"*_embeddings.weight", 0, 1},
    {"*@(dense|classifier|out_proj|score).weight", 0, 0.03125f},
    // A head's state forgets in a few tokens, or in tens.
    {"*.dt_bias", -2, 1},
};

// What all rows share grows from layer to layer, since attention passes it on whole. So each
// token's own embedding is as large as all that the layers add.
static float embedding_deviation(const Architecture *architecture) {
    return sqrtf((float)architecture->shape.layers) / (float)architecture->embedding_scale;
}

float dummy_deviation(const Architecture *architecture, TensorRole role, int32_t layer,
                      int32_t inputs) {
    if (role == ROLE_EMBEDDING) {
        return embedding_deviation(architecture);
    }
    bool sets_scores =
        (role == ROLE_QUERY || role == ROLE_MLA_QUERY || role == ROLE_MLA_QUERY_UP) &&
        !architecture->layers[layer].qk_norm;
    return (sets_scores ? SCORE_DEVIATION : 1) / sqrtf((float)inputs);
}

void dummy_fill(const Architecture *architecture, const char *name, int32_t layer, int32_t count,
                float *values) {
    float mean = 0;
    float spread = 0;
    if (layer < 0 && architecture->tied_embeddings && architecture->pooler.task == POOLER_NONE) {
        // The last norm. Were its signs all alike, every token's likeliest successor would be
        // itself.
        spread = 1 / (embedding_deviation(architecture) * sqrtf((float)count));
    }
    if (strcmp(name, "self_attn.q_norm.weight") == 0) {
        mean = SCORE_DEVIATION / (float)(architecture->layers[layer].scale * sqrt(count));
    }
    for (size_t i = 0; i < COUNT_OF(SMALL_TENSORS) && mean == 0 && spread == 0; i++) {
        if (fnmatch(SMALL_TENSORS[i].pattern, name, FNM_EXTMATCH) == 0) {
            mean = SMALL_TENSORS[i].mean;
            spread = SMALL_TENSORS[i].spread;
        }
    }
    for (int32_t i = 0; i < count; i++) {
        values[i] = random_stock_pick(layer + 1, i, 2) ? mean + spread : mean - spread;
    }
}
