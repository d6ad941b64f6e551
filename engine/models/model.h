// A model's description, and its files until their weights have been loaded.
#pragma once

#include "engine/models/weights.h"

typedef struct {
    Architecture architecture;
    json_t *generation_config; // Or a GGUF file's defaults for sampling, in that form.
    Checkpoint checkpoint;     // Empty once the weights are loaded.
    UsedTensors tensors;       // They lie in the checkpoint.
    bool keeps_files;          // Until model_close_files, for a head that is in them.
} Model;

// Reads the configuration in a folder or a GGUF file, and checks each tensor against it. Touches no
// device.
Status model_open(const char *path, Model **model, Error *error);
// Likewise, under the settings' overrides of the configuration, and those for pooling. Unless
// `dummy_type` is NULL, the weights are dummies in its formats, such as BF16 or Q4_K_M.
Status model_open_with(const char *path, const char *dummy_type, const Settings *settings,
                       Model **model, Error *error);
void model_close_files(Model *model);
void model_free(Model *model);

static inline const ModelShape *model_shape(const Model *model) {
    return &model->architecture.shape;
}

// Has model_load round the layers' matrices to FP8. A model published in FP8 stays as it is.
Status model_choose_fp8(Model *model, Error *error);

// As weights_load. Runs are loaded in order, and the last lets go of the files, unless it
// `keeps_files`.
Status model_load(Model *model, Instance *instance, Weights *weights, Error *error);
