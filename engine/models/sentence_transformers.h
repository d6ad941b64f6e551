// The files that sentence-transformers keeps beside a model: modules.json, a folder for each
// module, and the configurations of the model as a whole and of its Transformer.
#pragma once

#include "engine/architecture/architecture.h"

// What they say besides what goes straight into an Architecture.
typedef struct {
    bool pools;      // It has a Pooling module.
    bool normalizes; // It ends with a Normalize module.
    bool scores;     // Its modules end in a CrossEncoder's scores.
    int32_t longest; // Input, in tokens, or 0.
    json_t *whole;   // config_sentence_transformers.json, or NULL. The caller releases it.
} SentenceModel;

// Fills the zeroed `model`, which stays so if the folder has no modules.json. Under a dummy recipe,
// no module's weights are read.
Status sentence_transformers_read(const char *folder, Architecture *architecture,
                                  SentenceModel *model, Error *error);

// What follows the last dot in the name of a Python class.
const char *python_class_name(const char *path);
