// The kinds of head. Each is described, and then has one pass that checks or loads its tensors.
#pragma once

#include "engine/spec_decode/draft.h"

typedef Status HeadPass(DraftModel *draft, WeightLoader *loader, Weights *weights);

// Makes the draft's model, of the target's.
Status mtp_describe(DraftModel *draft, Error *error);
HeadPass mtp_pass;

bool eagle3_is_config(const json_t *config);
// From the checkpoint of the draft's model.
Status eagle3_describe(DraftModel *draft, Error *error);
HeadPass eagle3_pass;
