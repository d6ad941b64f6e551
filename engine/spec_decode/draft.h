// What drafts a model's tokens on its device: a smaller model, an EAGLE-3 head, or the model's own
// MTP head. This is its description and its weights; executor/drafter.h runs it.
#pragma once

#include "engine/models/model.h"

enum {
    DRAFT_MAX_TAPS = 8,
};

// A head drafts the token after next from a token's hidden state and the next token's embedding:
//
//   MTP      layers(projection * [embedding_norm(embedding), hidden_norm(hidden)])
//   EAGLE-3  layers(hidden), whose first takes those two side by side in place of its normed input
//
// MTP's first hidden state is the model's last, after its norm. EAGLE-3's is projection * features,
// which are the model's residuals before some of its layers. Each further one is the head's own.
typedef struct {
    Norm embedding_norm;
    Norm hidden_norm;
    const Matrix *projection;
    bool passes_normed; // Its own hidden state is taken after its final norm.

    // The rest is EAGLE-3's.
    int32_t taps[DRAFT_MAX_TAPS]; // Those layers, in order. One may be the count of them.
    int32_t tap_count;
    bool norms_taps;
    Norm tap_norms[DRAFT_MAX_TAPS];
    bool norms_features;
    Norm features_norm;
    bool norms_residual; // The first layer's residual starts from hidden_norm(hidden).
    View ids;            // As op_draft takes them.
} DraftHead;

typedef struct {
    Speculation method;
    Model *model; // An MTP head's has no files, since it is in the target's.
    Model *target;
    int32_t first_layer; // Of the layers in the model's architecture, those that are its own.
    int32_t layer_count;
    int32_t vocabulary; // Of its logits.
    size_t weight_bytes;
    size_t active_bytes; // That drafting a token reads.
    DraftHead head;      // Unless it is a draft model.
} DraftModel;

// Gives the path of --spec-model, downloading it if need be. The caller frees it.
Status draft_fetch(const Settings *settings, char **path, Error *error);
// Finds, reads and checks what the settings name. It is STATUS_UNSUPPORTED if the target has no
// such head, or the drafter is of a kind that cannot be run. The caller closes it even if this
// fails.
Status draft_open(DraftModel *draft, Model *target, const Settings *settings, Error *error);
void draft_close(DraftModel *draft);

// After the target's own weights, `shared`. Fills `weights`, which is zeroed, and whose layers the
// caller frees. Their places in StepLimits.attention follow the target's.
Status draft_load(DraftModel *draft, Instance *instance, const Weights *shared, Weights *weights,
                  Error *error);

static inline bool draft_is_head(const DraftModel *draft) {
    return draft->method != SPECULATION_DRAFT_MODEL;
}
